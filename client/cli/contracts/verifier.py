"""The commands of `pinfold verifier` that create, check and register a package."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from pinfold import packages
from pinfold.cli import private, terminal
from pinfold.cli.contracts import submissions
from pinfold.cli.contracts.build import verifier_build
from pinfold.cli.contracts.submissions import ContractName, result_text
from pinfold.cli.images.image import settled
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
from pinfold.protocols.api.contracts import Conformance, ConformanceState, Implementation, ImplementationState
from pinfold.protocols.api.pages import MAX_PAGE, MAX_WAIT_SECONDS
from pinfold.protocols.problems import Problem
from pinfold.protocols.tfp.contract import FILENAME

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The package's folder.")]
ImplementationId = Annotated[
    str, typer.Argument(metavar="IMPLEMENTATION", help="The Implementation's id, from `status`.")
]
_WAITING = (ImplementationState.PROVISIONING, ImplementationState.PENDING)
_FAILED = (ImplementationState.PROVISIONING_FAILED, ImplementationState.FAILED)


def _read(folder: Path, as_json: bool) -> packages.LocalPackage:
    """Read and lint a package. If it has mistakes, print them and exit 1."""
    try:
        return packages.read_package(folder)
    except Problem as problem:
        if not problem.errors:
            raise
        if as_json:
            terminal.print_json({"findings": problem.errors})
        for finding in () if as_json else problem.errors:
            print(terminal.one_line(f"{finding.field or FILENAME}: {finding.message}"))
        raise typer.Exit(1) from None


def _print_fixtures(records: Iterable[Conformance]) -> None:
    rows = [
        (
            "ok" if each.agreed else "WRONG",
            each.stage_key,
            each.name,
            result_text(each.expected.result, each.expected.score),
            result_text(each.result, each.score),
            each.run_id,
            each.reason,
        )
        for record in records
        for each in record.fixtures
    ]
    if rows:
        terminal.print_table(("", "stage", "fixture", "expected", "actual", "run", "reason"), rows)


def _print_implementations(found: list[Implementation]) -> None:
    def standing(each: Implementation) -> str | None:
        return "yanked" if each.yanked_at else "current" if each.current else None

    terminal.print_table(
        ("id", "contract", "stage", "version", "implementation", "state", "standing", "reason"),
        [
            (
                i.id,
                i.contract_name,
                i.stage_key,
                i.version,
                i.implementation,
                i.state,
                standing(i),
                i.state_reason,
            )
            for i in found
        ],
    )


def _newest(found: list[Implementation]) -> list[Implementation]:
    """Return each stage's newest Implementation that is not yanked. `found` must be sorted newest first."""
    newest: dict[tuple[str, str], Implementation] = {}
    for each in found:
        if not each.yanked_at:
            newest.setdefault((each.contract_id, each.stage_key), each)
    return list(newest.values())


def _finished(client: Client, record: Conformance) -> Conformance:
    with terminal.progress("Running the fixtures"):
        while record.state is ConformanceState.PENDING:
            record = client.contracts.conformance(record.id, wait=MAX_WAIT_SECONDS)
    if record.state is ConformanceState.FAILED and not record.fixtures:
        raise Problem(422, "could_not_run", f"The fixtures could not run. {record.state_reason}")
    return record


def _conclude(record: Conformance, as_json: bool) -> None:
    if as_json:
        terminal.print_json(record)
    else:
        _print_fixtures([record])
        print(terminal.safe(record.state_reason or "Every fixture agrees."))
    raise typer.Exit(0 if record.state is ConformanceState.PASSED else 1)


@app.command()
def init(folder: Folder, as_json: Json = False) -> None:
    """Write a working package to start from."""
    written = packages.write_starter(folder)
    if as_json:
        return terminal.print_json({"files": written})
    terminal.print_table((), [("wrote", path) for path in written])


@app.command()
def lint(folder: Folder = Path(), as_json: Json = False) -> None:
    """List every mistake in a package, each with its place and its fix. Needs no daemon."""
    package = _read(folder, as_json)
    if as_json:
        return terminal.print_json({"findings": [], "contract_hash": package.contract_hash})
    print(f"No findings. The contract's hash is {package.contract_hash}.")


@app.command("test")
def run_fixtures(
    folder: Folder = Path(),
    reveal: Annotated[
        bool, typer.Option("--reveal", help="Show sealed stages' reasons and logs, to the whole tenant.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a package's fixtures, and compare each result with the expected one. Registers no contract."""
    package = _read(folder, as_json)
    with private.connect() as client:
        for image in package.images:
            settled(client, client.images.pull(image))
        request = packages.package_request(package, client.blobs.upload) | {"reveal": reveal}
        record = _finished(client, client.contracts.test(request))
        for fixture in record.fixtures:
            if fixture.agreed or as_json:
                continue
            if client.runs.get(fixture.run_id).sealed:
                terminal.note(f"--- {fixture.name}: its stage is sealed, so add --reveal to see why")
            elif log := client.runs.log(fixture.run_id):
                terminal.note(f"--- the log of {fixture.name}\n{log.decode(errors='replace').rstrip()}")
    _conclude(record, as_json)


@app.command()
def upload(
    folder: Folder = Path(),
    wait: Annotated[bool, typer.Option(help="Wait for conformance.")] = True,
    as_json: Json = False,
) -> None:
    """Register a package and its images. It judges submissions once every fixture has got its expected result."""
    package = _read(folder, as_json)
    with Client() as client:
        view = client.contracts.upload(packages.package_request(package, client.blobs.upload))
        while wait and (waiting := [each for each in view.implementations if each.state in _WAITING]):
            if waiting[0].state is ImplementationState.PROVISIONING:
                settled(client, client.images.get(waiting[0].runtime_digest))
            with terminal.progress("Running the fixtures"):
                view = client.contracts.get(view.id, wait=MAX_WAIT_SECONDS)
    newest = _newest(view.implementations)
    if as_json:
        terminal.print_json(view)
    else:
        terminal.print_facts(contract=view.name, id=view.id, revision=view.revision, hash=view.contract_hash)
        print()
        _print_fixtures(each.conformance[0] for each in newest if each.state in _FAILED)
        _print_implementations(newest)
    raise typer.Exit(1 if any(each.state in _FAILED for each in newest) else 0)


@app.command()
def status(
    what: Annotated[
        str, typer.Argument(metavar="REF-OR-DIGEST", help="An image, or a contract's name or id.")
    ],
    as_json: Json = False,
) -> None:
    """Show the state of an image or a contract, with each Implementation and its conformance."""
    with Client() as client:
        # An image's name has one of these characters, and a contract's name has neither.
        image = client.images.get(what) if ":" in what or "/" in what else None
        which = {"image": what} if image else {"contract": what}
        page = client.contracts.implementations(**which, limit=MAX_PAGE)
    newest = _newest(page.items)
    if as_json:
        terminal.print_json({**(dict(image) if image else {}), "implementations": page.items})
    else:
        if image:
            terminal.print_facts(
                image=image.image,
                runtime_digest=image.runtime_digest,
                state=image.state,
                reason=image.state_reason,
            )
            print()
        _print_fixtures(each.conformance[0] for each in newest if each.state in _FAILED)
        _print_implementations(page.items)
    raise typer.Exit(1 if (image and image.state_reason) or any(i.state in _FAILED for i in newest) else 0)


@app.command("list")
def list_contracts(limit: Limit = 50, as_json: Json = False) -> None:
    """List contracts."""
    with Client() as client:
        terminal.print_list(
            client.contracts.list,
            limit,
            as_json,
            name=lambda c: c.name,
            id=lambda c: c.id,
            revision=lambda c: c.revision,
            stages=lambda c: ", ".join(stage.key for stage in c.stages),
            labels_released=lambda c: terminal.moment(c.labels_released_at),
        )


@app.command()
def yank(implementation: ImplementationId, as_json: Json = False) -> None:
    """Stop an Implementation from judging. The next highest version that passed takes over."""
    with Client() as client:
        yanked = client.contracts.yank(implementation)
    terminal.print_json(yanked) if as_json else _print_implementations([yanked])


@app.command()
def rerun(implementation: ImplementationId, as_json: Json = False) -> None:
    """Run a failed Implementation's fixtures again."""
    with Client() as client:
        _conclude(_finished(client, client.contracts.rerun(implementation)), as_json)


@app.command()
def release_labels(contract: ContractName, as_json: Json = False) -> None:
    """Reveal what sealed stages have withheld, to managers and participants. This cannot be undone."""
    with Client() as client:
        released = client.contracts.release_labels(contract)
    terminal.print_json(released) if as_json else print(f"The labels of {released.name} are released.")


@app.command()
def delete(contract: ContractName, as_json: Json = False) -> None:
    """Delete a contract, with its scores and participants."""
    with Client() as client:
        deleted = client.contracts.delete(contract)
    terminal.print_json(deleted) if as_json else print(f"Deleted {deleted.name}.")


app.command("build")(verifier_build)
app.add_typer(submissions.app)
