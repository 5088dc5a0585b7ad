"""`pinfold runs`."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.terminal import Json, Limit, moment, size
from pinfold.client import Client
from pinfold.link import Unreachable
from pinfold.protocols.api.runs import Result, Run, RunState
from pinfold.protocols.limits import Kind
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, parse_json
from pinfold.wire import RESUME_PAUSE_SECONDS, RESUME_SECONDS

app = typer.Typer()

#: Each wait is this short so that the progress line stays true.
WAIT_SECONDS = 2


def summary(run: Run) -> str | None:
    if run.verdict is not None:
        return run.verdict.result
    if run.outcome is not None:
        return (
            f"exit {code}"
            if (code := run.outcome.exit_code) is not None and run.outcome.ending == "exited"
            else run.outcome.ending
        )
    return run.waiting_for.detail if run.waiting_for else None


def _show(run: Run, as_json: bool) -> None:
    outcome, verdict = run.outcome, run.verdict
    used = outcome and outcome.usage
    terminal.show(
        run,
        as_json,
        id=run.id,
        kind=run.kind,
        state=run.state,
        image=run.image,
        shape=run.shape,
        created=moment(run.created_at),
        result=summary(run),
        score=verdict and verdict.score,
        reason=(verdict and verdict.reason) or (outcome and outcome.detail),
        usage=used
        and f"{used.wall_ms} ms, {used.cpu_ms} ms of CPU, {size(used.peak_memory_bytes)} at the peak",
        evidence=", ".join(item.path for item in run.evidence) or None,
    )


def _look_again(client: Client, run_id: str) -> Run:
    """The runs are stored, so neither a rate limit nor a restart of the daemon should end the wait."""
    give_up_at = time.monotonic() + RESUME_SECONDS
    while True:
        try:
            return client.runs.get(run_id, wait=WAIT_SECONDS)
        except Problem as problem:
            restarting = isinstance(problem, Unreachable) and time.monotonic() < give_up_at
            if not (restarting or problem.retry_after):
                raise
            time.sleep(problem.retry_after or RESUME_PAUSE_SECONDS)


@app.command("list")
def list_runs(
    kind: Kind | None = None, state: RunState | None = None, limit: Limit = 20, as_json: Json = False
) -> None:
    """List runs, newest first."""
    with Client() as client:
        terminal.print_list(
            partial(client.runs.list, kind=kind, state=state),
            limit,
            as_json,
            id=lambda run: run.id,
            kind=lambda run: run.kind,
            state=lambda run: run.state,
            shape=lambda run: run.shape,
            created=lambda run: moment(run.created_at),
            result=summary,
        )


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="JSON: a body of POST /v1/runs, or an array of them.")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and exit 1 unless every run succeeds.")] = False,
    as_json: Json = False,
) -> None:
    """Submit runs from a file: all of them, or none."""
    try:
        document = parse_json(file.read_bytes())
    except Unreadable as error:
        raise Problem(400, "malformed_json", f"{file} {error}.") from None
    with Client() as client:
        runs = client.runs.submit_batch(document if isinstance(document, list) else [document]).runs
        if wait:
            with terminal.progress(f"Waiting for {len(runs)} to finish") as say:
                for index in range(len(runs)):
                    while runs[index].state is not RunState.FINISHED:
                        runs[index] = _look_again(client, runs[index].id)
                    say(f"{index + 1} of {len(runs)} finished")
    if as_json:
        terminal.print_json({"runs": runs})
    else:
        terminal.print_table(("id", "state", "result"), [(run.id, run.state, summary(run)) for run in runs])
    raise typer.Exit(int(wait and any(summary(run) not in (Result.VERIFIED, "exit 0") for run in runs)))


@app.command()
def show(run: str, as_json: Json = False) -> None:
    """Show a run."""
    with Client() as client:
        _show(client.runs.get(run), as_json)


@app.command()
def log(run: str, as_json: Json = False) -> None:
    """Print a run's log. A terminal gets it with control characters escaped."""
    with Client() as client:
        content = client.runs.log(run)
    if as_json:
        terminal.print_json({"log": content.decode(errors="replace")})
    elif sys.stdout.isatty():
        print(terminal.safe(content.decode(errors="backslashreplace")), end="")
    else:
        sys.stdout.buffer.write(content)


@app.command()
def cancel(run: str, as_json: Json = False) -> None:
    """Cancel a run."""
    with Client() as client:
        _show(client.runs.cancel(run), as_json)
