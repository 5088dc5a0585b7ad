"""`pinfold run`."""

import base64
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.cli import labels, private, terminal
from pinfold.cli.labels import Label
from pinfold.cli.terminal import Json
from pinfold.client import Client
from pinfold.protocols.api.runs import Outcome
from pinfold.protocols.endings import Ending
from pinfold.protocols.problems import Problem

#: As `timeout` and a shell report these. An ending that is not here means that the command could not run.
_STATUSES = {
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
        list[str] | None, typer.Argument(help="After --. By default, the image's own.")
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
        bool, typer.Option("--exact", help="Get this very size, and not the smallest shape that covers it.")
    ] = False,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS")] = None,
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
        "env": dict(map(_variable, env or ())),
        "limits": {name: value for name, value in limits.items() if value is not None},
        "files": [],
    }
    if label:
        request["labels"] = labels.parse(label)
    with private.connect() as client:
        if not image.startswith("builtin:"):
            from pinfold.cli.images.image import obtain

            request["image"] = obtain(client, image)
        for path in file or ():
            with path.open("rb") as content:
                request["files"].append({"filename": path.name, "blob": client.blobs.upload(content).blob})
        if stdin:
            request["stdin"] = {"blob": client.blobs.upload(sys.stdin.buffer).blob}
        run_id = client.runs.submit(request).id
        with _cancelled_on_exit(client, run_id):
            _follow(client, run_id, echo=not as_json)
        finished = client.runs.get(run_id)
        if as_json:
            log = client.runs.log(run_id).decode(errors="replace")
            terminal.print_json(finished.model_dump(mode="json") | {"log": log})
    assert finished.outcome is not None
    raise typer.Exit(_status(finished.outcome))


def _variable(entry: str) -> tuple[str, str]:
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
    for event in client.runs.events(run_id):
        if event.type != "queued":
            started.set()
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


def _status(outcome: Outcome) -> int:
    if outcome.log_truncated:
        terminal.note("pinfold: the output was cut at 256 KB")
    if outcome.ending is Ending.EXITED:
        if outcome.detail:
            terminal.note(f"pinfold: {outcome.detail}")
        return outcome.exit_code or 0
    terminal.note(f"pinfold: {outcome.ending}. {outcome.detail or ''}".strip())
    return (
        128 + (outcome.signal or 0) if outcome.ending is Ending.SIGNALED else _STATUSES.get(outcome.ending, 2)
    )
