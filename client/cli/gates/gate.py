"""`pinfold gate run` and `pinfold gate prove`."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from pinfold.cli import private, terminal
from pinfold.cli.gates import gate_kit
from pinfold.cli.terminal import Json
from pinfold.client import Client
from pinfold.protocols.api.gates import MAX_ROUND, Gate, GateCheck, GateOutcome
from pinfold.protocols.gate import javascript, proof
from pinfold.protocols.gate.reports import Status
from pinfold.protocols.gate.transcript import LAUNCHPAD_IMAGE
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.text import field_errors, refusal
from pinfold.protocols.tolerance import read_reply
from pinfold.repository import Entry

app = typer.Typer()

Repo = Annotated[Path, typer.Option(metavar="DIR", help="The git repository.")]
Image = Annotated[
    str | None, typer.Option(help="A pinned image with node and sh. By default, the daemon's choice.")
]
Container = Annotated[str | None, typer.Option(metavar="ENGINE", help="Use Launchpad's own runner image.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", help="Show progress, and the output of checks that do not pass.")
]


def chosen_image(image: str | None, container: str | None) -> str | None:
    return image or (LAUNCHPAD_IMAGE if container else None)


def _image(client: Client, image: str | None, container: str | None) -> str | None:
    """Choose the gate's image. A pinned one is pulled now, so that the user sees the progress."""
    chosen = chosen_image(image, container)
    if chosen and "@" in chosen and not chosen.startswith("builtin:"):
        from pinfold.cli.images.image import settled

        settled(client, client.images.pull(chosen))
    return chosen


@contextmanager
def _cancelled_on_exit(client: Client) -> Iterator[list[Gate]]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gates: list[Gate] = []
    try:
        yield gates
    except BaseException:
        for gate in gates:
            with suppress(Problem):
                client.gates.cancel(gate.id)
        raise


def _tell(client: Client, check: GateCheck, verbose: bool) -> None:
    passed = check.status is Status.PASSED
    if verbose or not passed:
        line = f"round {check.round} ({check.name}): {check.status}, {check.tests} tests"
        terminal.note(f"{line}: {check.reason}" if check.reason else line)
    if verbose and not passed and check.run:
        terminal.note(client.runs.log(check.run).decode(errors="replace").rstrip())


def _follow(client: Client, gate: Gate, verbose: bool, quiet: bool = False) -> tuple[GateOutcome, bytes]:
    """Print a gate's progress until it ends, and return its outcome and transcript."""
    for event in client.gates.events(gate.id):
        if event.type == "install" and verbose:
            terminal.note("installing dependencies")
        elif event.type == "check" and (verbose or not quiet):
            _tell(client, read_reply(GateCheck, json.dumps(event.data)), verbose)
    gate = client.gates.get(gate.id)
    if gate.outcome is None:
        assert gate.error is not None
        raise Problem(503, gate.error.code, gate.error.detail)
    return gate.outcome, client.gates.transcript(gate.id)


@contextmanager
def _errors_as_the_platforms() -> Iterator[None]:
    try:
        yield
    except (Problem, OSError, ValidationError) as error:
        detail = str(refusal(field_errors(error)) if isinstance(error, ValidationError) else error)
        sys.stderr.buffer.write(javascript.stringify({"ok": False, "error": detail}) + b"\n")
        raise typer.Exit(2) from None


@app.command()
def run(
    base: Annotated[
        str | None, typer.Option(metavar="REV", help="The commit that holds the checks. Required.")
    ] = None,
    project: Annotated[str | None, typer.Option(metavar="NAME", help="The project's name. Required.")] = None,
    round: Annotated[str | None, typer.Option(metavar="N", help="The round's number. Required.")] = None,
    repo: Repo = Path(),
    out: Annotated[str, typer.Option(metavar="FILE")] = "gate-transcript.json",
    image: Image = None,
    container: Container = None,
    verbose: Verbose = False,
    runner: Annotated[str, typer.Option(hidden=True)] = "docker",
    work: Annotated[str | None, typer.Option(help="Ignored. It is accepted for compatibility.")] = None,
    keep: Annotated[bool, typer.Option("--keep", hidden=True)] = False,
    as_json: Json = False,
) -> None:
    """Run the round's checks on HEAD, and write Launchpad's transcript. Stdout is always JSON."""
    with _errors_as_the_platforms():
        if not (base and project and round):
            raise Problem(400, "usage", "--base, --project and --round are all required")
        if not (round.isascii() and round.isdigit() and len(round) <= len(str(MAX_ROUND))):
            raise invalid("--round", "must be a whole number")
        if runner != "docker":
            raise invalid("--runner", "Pinfold never runs checks outside a sandbox; leave this out")
        if Path(out).is_dir() or not Path(out).parent.is_dir():
            raise invalid("--out", f"{out} must be a file in a folder that exists")
        entry = Entry(repo, base)
        with private.connect() as client, _cancelled_on_exit(client) as gates:
            request = entry.request(
                client.blobs.upload, project, int(round), _image(client, image, container)
            )
            gates.append(gate := client.gates.submit(request))
            outcome, transcript = _follow(client, gate, verbose)
        Path(out).write_bytes(transcript)
    if gate.checks_touched:
        terminal.note("The entry changes .launchpad/checks, which alone fails it.")
    if not outcome.checks:
        terminal.note(f"The base has no check.json for round {round} or an earlier one.")
    if gate.image != LAUNCHPAD_IMAGE:
        terminal.note(
            f"This ran on Node {outcome.node_version} in {gate.image}. The platform's hash will differ, "
            "because the transcript names the image; --container uses Launchpad's own."
        )
    data = {
        "result": outcome.result,
        "transcriptHash": outcome.transcript.removeprefix("sha256:"),
        "file": out,
        "checks": [f"{check['name']}: {check['status']}" for check in json.loads(transcript)["checks"]],
    }
    sys.stdout.buffer.write(javascript.stringify({"ok": True, "data": data}) + b"\n")
    raise typer.Exit(0 if outcome.result == "pass" else 1)


@app.command()
def prove(
    base: Annotated[
        str, typer.Option(metavar="REV", help="The commit that holds the checks. It must fail them.")
    ],
    reference: Annotated[str, typer.Option(metavar="REV", help="A commit that must pass the checks.")],
    broken: Annotated[
        list[str] | None, typer.Option(metavar="REV…", help="Commits that must each fail the checks.")
    ] = None,
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="[REV]…")] = None,
    round: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_ROUND, help="The round to prove. By default, the newest in the base."),
    ] = None,
    project: str = "proof",
    repo: Repo = Path(),
    image: Image = None,
    container: Container = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Prove a round's checks: the base must fail them, a reference must pass, and each broken entry must fail."""
    if more and not broken:
        raise invalid(more[0], "belongs to no flag; broken entries follow --broken")
    names = [base, reference, *(broken or ()), *(more or ())]
    entries = [Entry(repo, base, name) for name in names]
    number, trials = entries[0].newest_round if round is None else round, []
    with private.connect() as client, _cancelled_on_exit(client) as gates:
        chosen = _image(client, image, container)
        for entry in entries:
            gates.append(client.gates.submit(entry.request(client.blobs.upload, project, number, chosen)))
        for name, gate in zip(names, gates, strict=True):
            terminal.note(f"Checking {name}")
            # The others are meant to fail, so only the reference's failures need explaining.
            _, transcript = _follow(client, gate, verbose, quiet=gate is not gates[1])
            trials.append(proof.Trial(name, json.loads(transcript)))
    found = proof.prove(trials[0], trials[1], trials[2:])
    if as_json:
        terminal.print_json({"proven": not found.flaws, **asdict(found)})
    else:
        rows = [
            (f"round {row.round}" if row.test is None else f"  {row.test}", *row.statuses)
            for row in found.rows
        ]
        print(
            "\n".join(terminal.table_lines(("", *found.entries), [*rows, ("result", *found.results)])),
            end="\n\n",
        )
        for line in (*(f"note: {note}" for note in found.notes), *(f"FLAW: {flaw}" for flaw in found.flaws)):
            print(terminal.one_line(line))
        print("The checks are not proven." if found.flaws else "The checks are proven.")
    raise typer.Exit(1 if found.flaws else 0)


app.command()(gate_kit.kit)
