"""`pinfold run`."""

import base64
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pinfold.cli import labels, private, terminal
from pinfold.cli.labels import Label
from pinfold.cli.runs import files
from pinfold.cli.terminal import Json
from pinfold.client import Client
from pinfold.protocols.api.runs import Outcome, Run
from pinfold.protocols.api.steps import MAX_STREAM_MB, StepResult
from pinfold.protocols.endings import Ending, StepEnding
from pinfold.protocols.problems import Problem, invalid

if TYPE_CHECKING:
    from pinfold.protocols.api.sandboxes import ProcessEnd

#: The exit status for each ending, as `timeout` or a shell reports it. Any other ending means that the command could
#: not run.
_STATUSES: dict[str, int] = {
    StepEnding.CPU_LIMIT: 128 + signal.SIGXCPU,
    StepEnding.OUTPUT_LIMIT: 128 + signal.SIGXFSZ,
    Ending.TIMEOUT: 124,
    Ending.OUT_OF_MEMORY: 128 + signal.SIGKILL,
    Ending.OUT_OF_DISK: 128 + signal.SIGKILL,
    Ending.CANCELLED: 128 + signal.SIGINT,
}
#: A run that is still queued after this long says what it waits for.
QUIET_SECONDS = 1


def run(
    image: Annotated[
        str, typer.Argument(help="builtin:python, builtin:node, NAME:TAG or NAME@sha256:DIGEST.")
    ],
    command: Annotated[
        list[str] | None, typer.Argument(help="The command, after --. By default, the image's own.")
    ] = None,
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="Copy a file into /workspace.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable.")
    ] = None,
    stdin: Annotated[
        bool, typer.Option("--stdin", "-i", help="Read all of standard input, and pass it on.")
    ] = False,
    vcpu: float | None = None,
    memory_mb: int | None = None,
    disk_mb: int | None = None,
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Use exactly these limits, not the smallest shape that covers them."),
    ] = False,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS")] = None,
    cpu_seconds: Annotated[
        float | None, typer.Option(help="A limit on CPU time. It implies --separate-stderr.")
    ] = None,
    separate_stderr: Annotated[
        bool,
        typer.Option("--separate-stderr", help="Keep stdout and stderr apart, and print them at the end."),
    ] = False,
    workspace: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", exists=True, file_okay=False, help="Copy this folder's contents into /workspace."
        ),
    ] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Keep the files in /workspace that match this pattern."),
    ] = None,
    output_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="Download the --output files into this folder."),
    ] = None,
    label: Label = None,
    as_json: Json = False,
) -> None:
    """Run a command in a fresh sandbox, print its output, and exit with its status."""
    limits = {"vcpu": vcpu, "memory_mb": memory_mb, "disk_mb": disk_mb, "timeout_seconds": timeout}
    limits["exact"] = exact or None
    request: dict[str, Any] = {
        "kind": "command",
        "image": image,
        "command": command or None,
        "env": dict(map(variable, env or ())),
        "limits": {name: value for name, value in limits.items() if value is not None},
        "files": [],
    }
    if label:
        request["labels"] = labels.parse(label)
    if output:
        request["outputs"] = output
    elif output_dir:
        raise invalid("--output-dir", "needs --output, to say which files go there")
    reader = request
    if separate_stderr or cpu_seconds is not None:
        if not request.pop("command"):
            raise invalid("COMMAND", "is needed with --separate-stderr and --cpu-seconds; give it after --")
        reader = {"command": command, "cpu_seconds": cpu_seconds, "output_mb": MAX_STREAM_MB / 2}
        request["steps"] = [reader]
    with private.connect() as client:
        if not image.startswith("builtin:"):
            from pinfold.cli.images.image import obtain

            request["image"] = obtain(client, image)
        for path in file or ():
            with path.open("rb") as content:
                request["files"].append({"filename": path.name, "blob": client.blobs.upload(content).blob})
        if stdin:
            reader["stdin"] = {"blob": client.blobs.upload(sys.stdin.buffer).blob}
        if workspace:
            request["workspace"] = {"blob": files.upload(client, workspace)}
        run_id = client.runs.submit(request).id
        with _cancelled_on_exit(client, run_id):
            _follow(client, run_id, echo=not as_json)
        finished = client.runs.get(run_id)
        if as_json:
            log = client.runs.log(run_id).decode(errors="replace")
            terminal.print_json(finished.model_dump(mode="json") | {"log": log})
        elif finished.steps:
            sys.stdout.buffer.write(client.runs.stdout(run_id, 0))
            sys.stdout.buffer.flush()
            sys.stderr.buffer.write(client.runs.stderr(run_id, 0))
        files.deliver(client, finished, output_dir)
    raise typer.Exit(_status(finished))


def variable(entry: str) -> tuple[str, str]:
    name, given, value = entry.partition("=")
    return name, value if given else os.environ.get(name, "")


@contextmanager
def _cancelled_on_exit(client: Client, run_id: str) -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError):
        with suppress(Problem):
            client.runs.cancel(run_id)
        raise


def _follow(client: Client, run_id: str, *, echo: bool) -> None:
    started = threading.Event()
    threading.Thread(target=_explain_wait, args=(client, run_id, started), daemon=True).start()
    said = None
    for event in client.runs.events(run_id):
        if event.type != "queued":
            started.set()
        elif (why := event.data.get("detail")) and why != said:  # The host failed, and it waits again.
            terminal.note(f"pinfold: queued. {(said := why)}")
        if event.type == "output" and echo:
            data = event.data
            sys.stdout.buffer.write(
                base64.b64decode(data["base64"]) if "base64" in data else data["text"].encode()
            )
            sys.stdout.buffer.flush()


def _explain_wait(client: Client, run_id: str, started: threading.Event) -> None:
    said = None
    with suppress(Problem):
        while not started.wait(QUIET_SECONDS):
            if (wait := client.runs.get(run_id).waiting_for) and wait.detail != said:
                terminal.note(f"pinfold: queued. {(said := wait.detail)}")


def _status(run: Run) -> int:
    assert run.outcome is not None
    if run.outcome.log_truncated:
        terminal.note("pinfold: the output was cut at 256 KB. With --separate-stderr it is not.")
    ran = [step for step in run.steps if step.ending is not StepEnding.SKIPPED]
    return status_of(ran[0] if ran else run.outcome)


def status_of(end: "Outcome | StepResult | ProcessEnd") -> int:
    """Return the exit status for an ending. Unless the program simply exited, also print why it ended."""
    if end.ending == "exited":
        if end.detail:
            terminal.note(f"pinfold: {end.detail}")
        return end.exit_code or 0
    terminal.note(f"pinfold: {end.ending}. {end.detail or ''}".strip())
    return 128 + (end.signal or 0) if end.ending == "signaled" else _STATUSES.get(end.ending, 2)
