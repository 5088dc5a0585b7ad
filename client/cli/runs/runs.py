"""`pinfold runs`."""

import re
import shlex
import sys
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import labels, terminal
from pinfold.cli.labels import Label
from pinfold.cli.terminal import Json, Limit, moment, size
from pinfold.client import Client
from pinfold.link import Unreachable
from pinfold.protocols.api.runs import Result, Run, RunState
from pinfold.protocols.api.steps import StepResult
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import Kind
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.text import Unreadable, parse_json
from pinfold.wire import RESUME_PAUSE_SECONDS, RESUME_SECONDS

app = typer.Typer()

#: Each wait is this short so that the progress line stays true.
WAIT_SECONDS = 2
#: A list shows this much of a command.
COMMAND_CHARACTERS = 40
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_TIME_HELP = "A date or a time, in UTC unless it has a zone, or an age such as 90s, 15m, 2h or 7d."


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


def _labels(run: Run) -> str | None:
    return " ".join(shlex.quote(f"{key}={value}") for key, value in run.labels.items()) or None


def _what(run: Run) -> str | None:
    """Describe a run for a list: its shortened command, or else the job that it is part of."""
    text = shlex.join(run.command or ())
    return text[: COMMAND_CHARACTERS - 1] + "…" if len(text) > COMMAND_CHARACTERS else text or run.job


def _time(text: str | None) -> datetime | str | None:
    if age := re.fullmatch(r"([0-9]{1,5})([smhd])", text or ""):
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
    return text


def _show(run: Run, as_json: bool) -> None:
    outcome, verdict, given = run.outcome, run.verdict, run.resources
    used = outcome and outcome.usage
    terminal.show(
        run,
        as_json,
        id=run.id,
        kind=run.kind,
        state=run.state,
        image=run.image,
        command=run.command and shlex.join(run.command),
        job=run.job,
        step=run.step,
        sandbox=run.sandbox,
        labels=_labels(run),
        shape=f"{run.shape}: {given.vcpu:g} vCPU, {given.memory_mb} MB of memory, {given.disk_mb} MB of disk",
        created=moment(run.created_at),
        result=summary(run),
        score=verdict and verdict.score,
        reason=(verdict and verdict.reason) or (outcome and outcome.detail),
        usage=used
        and f"{used.wall_ms} ms, {used.cpu_ms} ms of CPU, {size(used.peak_memory_bytes)} at the peak",
        evidence=", ".join(item.path for item in run.evidence) or None,
        missing=", ".join(f"{item.path} ({item.code})" for item in run.missing_outputs) or None,
    )
    if run.steps and not as_json:
        print()
        terminal.print_table(
            ("step", "name", "result", "matched", "wall", "cpu", "memory"),
            ((index, *_step_row(step)) for index, step in enumerate(run.steps)),
        )


def _step_row(step: StepResult) -> tuple[object, ...]:
    result = step.ending if step.exit_code is None else f"exit {step.exit_code}"
    matched, used = {True: "yes", False: "no", None: None}[step.matched], step.usage
    return step.name, result, matched, f"{used.wall_ms} ms", f"{used.cpu_ms} ms", size(used.peak_memory_bytes)


def _look_again(client: Client, run_id: str) -> Run:
    """Poll a run once. Runs are stored, so this retries through a rate limit or a restart of the daemon."""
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
    kind: Kind | None = None,
    state: RunState | None = None,
    ending: Ending | None = None,
    result: Annotated[str | None, typer.Option(help="passed, failed, or a verdict such as refuted.")] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Part of a command, label, image or id.")
    ] = None,
    label: Label = None,
    person: labels.Person = None,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="Show only the runs of this verification, gate or build.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=_TIME_HELP)] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Show only runs created before this time, written as for --since."),
    ] = None,
    limit: Limit = 20,
    as_json: Json = False,
) -> None:
    """List runs, newest first. A run must match every filter."""
    with Client() as client:
        terminal.print_list(
            partial(
                client.runs.list,
                kind=kind,
                state=state,
                ending=ending,
                result=result,
                search=search,
                labels=labels.parse(label),
                person=person,
                job=job,
                since=_time(since),
                until=_time(until),
            ),
            limit,
            as_json,
            id=lambda run: run.id,
            kind=lambda run: run.kind,
            state=lambda run: run.state,
            shape=lambda run: run.shape,
            created=lambda run: moment(run.created_at),
            result=summary,
            what=_what,
            labels=_labels,
        )


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="JSON: a body of POST /v1/runs, or an array of them.")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and exit 1 unless every run succeeds.")] = False,
    as_json: Json = False,
) -> None:
    """Submit the runs in a file. If one is refused, none is submitted."""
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
def cancel(
    run: Annotated[str | None, typer.Argument()] = None, label: Label = None, as_json: Json = False
) -> None:
    """Cancel a run, or every unfinished run that has all the labels given."""
    if (run is None) == (not label):
        raise invalid("run", "give either a run's id or --label KEY=VALUE")
    with Client() as client:
        if run is not None:
            return _show(client.runs.cancel(run), as_json)
        with terminal.progress("Cancelling"):
            done = client.runs.cancel_labelled(labels.parse(label))
        terminal.show(done, as_json, cancelled=done.count)
