"""The commands of `pinfold verifier` that deal with submissions and participants."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pinfold import packages
from pinfold.cli import terminal
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
from pinfold.protocols.api.contracts import Verification
from pinfold.protocols.api.runs import Result
from pinfold.protocols.problems import invalid
from pinfold.protocols.text import Unreadable, decode_text

app = typer.Typer()

ContractName = Annotated[str, typer.Argument(metavar="CONTRACT", help="The contract's name or id.")]
VerificationId = Annotated[
    str, typer.Argument(metavar="VERIFICATION", help="The verification's id, from `submit` or `scores`.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the result.")]
_STATUSES = {Result.VERIFIED: 0, Result.REFUTED: 1, Result.INCONCLUSIVE: 1}


def result_text(result: str | None, score: float | None) -> str | None:
    return result if score is None else f"{result} {score:.12g}"


def _print(view: Verification, as_json: bool) -> None:
    if as_json:
        return terminal.print_json(view)
    terminal.print_facts(verification=view.id, state=view.state, result=view.result, score=view.score)
    if view.stages:
        print()
        terminal.print_table(
            ("stage", "result", "run", "reason"),
            [
                (
                    s.stage_key,
                    result_text(s.result, s.score),
                    s.run_id,
                    s.reason or ("(sealed)" if s.sealed else None),
                )
                for s in view.stages
            ],
        )


def _report(client: Client, view: Verification, wait: bool, as_json: bool) -> None:
    if wait and not view.state.ended:
        with terminal.progress(f"Waiting for {view.id}") as say:
            for event in client.verifications.events(view.id):
                if event.type == "awaiting_result":
                    say(f"Stage {event.data['stage_key']} waits for its {event.data['kind']} result")
        view = client.verifications.get(view.id)
    _print(view, as_json)
    raise typer.Exit(_STATUSES.get(view.result or Result.ERROR, 2) if view.state.ended else 0)


@app.command()
def submit(
    contract: ContractName,
    artifact: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE=FILE", help="A file to submit. Give one for each of the contract's roles."
        ),
    ] = None,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The solver's text, in Markdown.")
    ] = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Submit to a contract. With --wait: exit 0 if verified, 1 if refuted or inconclusive, 2 on an error."""
    files: dict[str, Path] = {}
    for entry in artifact or ():
        role, _, path = entry.partition("=")
        if not (role and path) or role in files:
            raise invalid("--artifact", f"{entry!r} must be ROLE=FILE, and each role is given once")
        files[role] = Path(path).expanduser()
    try:
        text = summary and decode_text(summary.read_bytes())
    except Unreadable as fault:
        raise invalid("--summary", f"{summary} {fault}") from None
    with Client() as client:
        given = packages.contents(files, partial(client.contracts.upload_artifact, contract))
        artifacts = [
            {"role": role, "filename": files[role].name, **content} for role, content in given.items()
        ]
        request = {"contract": contract, "artifacts": artifacts, "summary_md": text}
        _report(client, client.verifications.submit(request), wait, as_json)


@app.command()
def show(verification: VerificationId, wait: Wait = False, as_json: Json = False) -> None:
    """Show a verification and its stages. Exits as `submit` does."""
    with Client() as client:
        _report(client, client.verifications.get(verification), wait, as_json)


@app.command()
def log(
    verification: Annotated[str, typer.Argument(help="A verification's id, or a log's tfp:// URI.")],
    stage: Annotated[str | None, typer.Argument()] = None,
    as_json: Json = False,
) -> None:
    """Print a stage's log."""
    match verification.split("/"):
        case ["tfp:", "", "verifications", named, "stages", key, "log"]:
            verification, stage = named, key
    if stage is None:
        raise invalid("STAGE", "name the stage, or give tfp://verifications/ID/stages/KEY/log")
    with Client() as client:
        content = client.verifications.log(verification, stage)
    if as_json:
        terminal.print_json({"log": content.decode(errors="replace")})
    elif sys.stdout.isatty():
        print(terminal.safe(content.decode(errors="replace")), end="")
    else:
        sys.stdout.buffer.write(content)


@app.command()
def decide(
    verification: VerificationId,
    stage: str,
    result: Annotated[str, typer.Argument(help="verified, refuted or inconclusive.")],
    reason: str | None = None,
    score: float | None = None,
    as_json: Json = False,
) -> None:
    """Post the result of a review or external stage."""
    with Client() as client:
        body = {"result": result, "reason": reason, "score": score}
        _print(client.verifications.post_result(verification, stage, body), as_json)


@app.command()
def scores(contract: ContractName, limit: Limit = 1000, as_json: Json = False) -> None:
    """List a contract's results and scores, newest first. A participant sees only their own."""
    with Client() as client:
        terminal.print_list(
            partial(client.verifications.list, contract=contract),
            limit,
            as_json,
            verification=lambda s: s.id,
            participant=lambda s: s.participant,
            result=lambda s: s.result or s.state,
            score=lambda s: s.score,
            submitted=lambda s: (
                f"{terminal.moment(s.created_at)}{' (after label release)' * s.after_label_release}"
            ),
        )


@app.command()
def invite(
    contract: ContractName,
    name: str,
    max_submissions: int = 10,
    expires_in: Annotated[float | None, typer.Option(metavar="SECONDS")] = None,
    as_json: Json = False,
) -> None:
    """Add a participant, and print their token. It is shown only this once."""
    with Client() as client:
        request = {"name": name, "max_submissions": max_submissions, "expires_in_seconds": expires_in}
        added = client.contracts.add_participant(contract, request)
    terminal.print_json(added) if as_json else print(added.token)


@app.command()
def participants(contract: ContractName, limit: Limit = 1000, as_json: Json = False) -> None:
    """List a contract's participants."""
    with Client() as client:
        terminal.print_list(
            partial(client.contracts.participants, contract),
            limit,
            as_json,
            name=lambda p: p.name,
            submissions=lambda p: f"{p.submissions} of {p.max_submissions}",
            revoked=lambda p: terminal.moment(p.revoked_at),
        )


@app.command()
def revoke(contract: ContractName, name: str, as_json: Json = False) -> None:
    """Revoke a participant's token. Their scores stay."""
    with Client() as client:
        revoked = client.contracts.revoke_participant(contract, name)
    terminal.print_json(revoked) if as_json else print(f"Revoked {revoked.name}.")
