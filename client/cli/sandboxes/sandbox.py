"""`pinfold sandbox`. It starts no private daemon, since a sandbox's processes would end with each command."""

import signal
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import labels, terminal
from pinfold.cli.labels import Label
from pinfold.cli.runs import files
from pinfold.cli.runs.run import QUIET_SECONDS
from pinfold.cli.sandboxes import inside, options
from pinfold.cli.sandboxes.inside import Id
from pinfold.cli.sandboxes.options import Env, Secret
from pinfold.cli.terminal import Json, Limit, moment
from pinfold.client import Client
from pinfold.protocols.api.runs import DEFAULT_IMAGE
from pinfold.protocols.api.sandboxes import Sandbox as View
from pinfold.protocols.api.sandboxes import SandboxState
from pinfold.protocols.endings import duration
from pinfold.protocols.problems import Problem
from pinfold.sandbox import Sandbox

app = typer.Typer()


def _show(view: View, as_json: bool) -> None:
    size, why = view.resources, view.reason or view.waiting_for
    terminal.show(
        view,
        as_json,
        id=view.id,
        state=view.state,
        reason=why and why.detail,
        image=view.image,
        size=f"{size.vcpu:g} vCPU, {size.memory_mb} MB of memory, {size.disk_mb} MB of disk",
        user=view.user,
        opened_by=view.opened_by and view.opened_by.person,
        labels=" ".join(map("=".join, view.labels.items())) or None,
        secrets=" ".join(map("=".join, view.secrets.items())) or None,
        when_idle=f"{view.on_idle} after {duration(view.idle_seconds)}",
        saved=terminal.size(view.saved_bytes) if view.saved_bytes else None,
        created=moment(view.created_at),
        expires=moment(view.expires_at),
    )


def _open(box: Sandbox) -> View:
    """Open the sandbox. If it has to wait in the queue, print why."""

    def explain() -> None:
        with suppress(Problem, RuntimeError):
            if why := box.info().waiting_for:
                terminal.note(f"pinfold: queued. {why.detail}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    (timer := threading.Timer(QUIET_SECONDS, explain)).start()
    try:
        return box.open()
    finally:
        timer.cancel()


@app.command()
def create(
    image: Annotated[str, typer.Argument(help=options.IMAGE_HELP)] = DEFAULT_IMAGE,
    env: Env = None,
    secret: Secret = None,
    user: Annotated[
        str | None,
        typer.Option("--user", "-u", help="The sandbox's user, which is created if the image lacks it."),
    ] = None,
    vcpu: float | None = None,
    memory_mb: int | None = None,
    disk_mb: int | None = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The sandbox expires after this long.")
    ] = None,
    idle_seconds: Annotated[
        float | None, typer.Option(help="Pause the sandbox after this long without a call.")
    ] = None,
    remove_when_idle: Annotated[
        bool, typer.Option("--remove-when-idle", help="Remove an idle sandbox instead of pausing it.")
    ] = False,
    no_egress: Annotated[bool, typer.Option("--no-egress", help="Block all outgoing connections.")] = False,
    workspace: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", exists=True, file_okay=False, help="Copy this folder's contents into /workspace."
        ),
    ] = None,
    pool: str | None = None,
    label: Label = None,
    as_json: Json = False,
) -> None:
    """Make a sandbox, and print its id once it runs."""
    with Client() as client:
        wanted = options.described(
            *(client, image, env, secret),
            user=user,
            vcpu=vcpu,
            memory_mb=memory_mb,
            disk_mb=disk_mb,
            timeout_seconds=timeout,
            idle_seconds=idle_seconds,
            on_idle="remove" if remove_when_idle else None,
            egress=[] if no_egress else None,
            pool=pool,
            labels=labels.parse(label),
            workspace=workspace and {"blob": files.upload(client, workspace)},
        )
        view = _open(Sandbox(client, **wanted))
    if as_json:
        return terminal.print_json(view)
    print(terminal.one_line(view.id))


@app.command("list")
def list_sandboxes(
    state: SandboxState | None = None,
    label: Label = None,
    person: labels.Person = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List sandboxes, newest first."""
    with Client() as client:
        terminal.print_list(
            partial(client.sandboxes.list, state=state, labels=labels.parse(label), person=person),
            limit,
            as_json,
            id=lambda s: s.id,
            state=lambda s: s.state,
            reason=lambda s: s.reason and s.reason.code,
            person=lambda s: s.opened_by and s.opened_by.person,
            created=lambda s: moment(s.created_at),
            image=lambda s: s.image,
        )


@app.command()
def show(sandbox_id: Id, as_json: Json = False) -> None:
    """Show a sandbox."""
    with Client() as client:
        _show(client.sandboxes.get(sandbox_id), as_json)


inside.add_commands(
    app, lambda client: client.sandboxes, lambda client, box: client.sandboxes.get(box).idle_seconds
)


@app.command()
def pause(sandbox_id: Id, as_json: Json = False) -> None:
    """End a sandbox's processes, save its files and free its lease."""
    with Client() as client:
        _show(view := client.sandboxes.pause(sandbox_id), as_json)
    raise typer.Exit(0 if view.state is SandboxState.PAUSED else 1)


@app.command()
def resume(sandbox_id: Id, as_json: Json = False) -> None:
    """Start a paused sandbox again, with its files."""
    with Client() as client:
        _show(_open(Sandbox(client, id=sandbox_id)), as_json)


@app.command()
def snapshot(
    sandbox_id: Id,
    name: Annotated[str, typer.Argument(help="The new image's NAME or NAME:TAG.")],
    as_json: Json = False,
) -> None:
    """Make an image of a sandbox's files."""
    with Client() as client:
        made = client.sandboxes.snapshot(sandbox_id, name)
    terminal.show(made, as_json, image=made.image)


@app.command()
def remove(sandbox_id: Id, as_json: Json = False) -> None:
    """End a sandbox, and delete its files."""
    with Client() as client:
        gone = client.sandboxes.remove(sandbox_id)
    terminal.show(gone, as_json, removed=gone.id)
