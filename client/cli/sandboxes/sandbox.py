"""`pinfold sandbox`. It starts no private daemon, since a sandbox's processes would end with each command."""

import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.cli import labels, terminal
from pinfold.cli.labels import Label
from pinfold.cli.runs import files
from pinfold.cli.runs.run import QUIET_SECONDS, status_of
from pinfold.cli.sandboxes import attach, options
from pinfold.cli.sandboxes.options import Env, Secret, User
from pinfold.cli.terminal import Json, Limit, moment
from pinfold.client import Client
from pinfold.protocols.api.runs import DEFAULT_IMAGE
from pinfold.protocols.api.sandboxes import Sandbox as View
from pinfold.protocols.api.sandboxes import SandboxState
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem, invalid
from pinfold.sandbox import Sandbox

app = typer.Typer()

Id = Annotated[str, typer.Argument(metavar="ID")]
Cwd = Annotated[str, typer.Option(metavar="DIR", help="Absolute, or from /workspace.")]
Seconds = Annotated[float | None, typer.Option(metavar="SECONDS")]

_SHELL = ["sh", "-c", "if command -v bash >/dev/null; then exec bash; else exec sh; fi"]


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
        labels=" ".join(map("=".join, view.labels.items())) or None,
        secrets=" ".join(map("=".join, view.secrets.items())) or None,
        when_idle=f"{view.on_idle} after {view.idle_seconds:g} seconds",
        saved=terminal.size(view.saved_bytes) if view.saved_bytes else None,
        created=moment(view.created_at),
        expires=moment(view.expires_at),
    )


def _open(box: Sandbox) -> View:
    """Says why, if it has to wait."""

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
    user: Annotated[str | None, typer.Option("--user", "-u", help="Made if the image lacks it.")] = None,
    vcpu: float | None = None,
    memory_mb: int | None = None,
    disk_mb: int | None = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="It then expires.")] = None,
    idle_seconds: Annotated[float | None, typer.Option(help="With no call for this long, it pauses.")] = None,
    remove_when_idle: Annotated[bool, typer.Option("--remove-when-idle", help="Instead of pausing.")] = False,
    no_egress: Annotated[bool, typer.Option("--no-egress", help="Reach nothing outside.")] = False,
    workspace: Annotated[
        Path | None,
        typer.Option(metavar="DIR", exists=True, file_okay=False, help="Copy all of it into /workspace."),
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
    state: SandboxState | None = None, label: Label = None, limit: Limit = 50, as_json: Json = False
) -> None:
    """List sandboxes, newest first."""
    with Client() as client:
        terminal.print_list(
            partial(client.sandboxes.list, state=state, labels=labels.parse(label)),
            limit,
            as_json,
            id=lambda s: s.id,
            state=lambda s: s.state,
            reason=lambda s: s.reason and s.reason.code,
            created=lambda s: moment(s.created_at),
            image=lambda s: s.image,
        )


@app.command()
def show(sandbox_id: Id, as_json: Json = False) -> None:
    """Show a sandbox."""
    with Client() as client:
        _show(client.sandboxes.get(sandbox_id), as_json)


def _attach(sandbox_id: str, request: dict[str, Any]) -> int:
    # The client stays open: a thread may still be sending input.
    attached = attach.Attached(Client().sandboxes, sandbox_id)
    try:
        end = attached.run(request)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    status = status_of(end)
    if attached.dropped:
        lost = f"{attached.dropped:,} bytes of output were lost, since nothing read them in time"
        terminal.note(f"pinfold: {lost}. Write them to a file, and copy that.")
    return status or (2 if attached.dropped else 0)


@app.command("exec")
def execute(
    sandbox_id: Id,
    command: Annotated[list[str], typer.Argument(help="After --.")],
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")] = False,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it running, and print the process's id.")
    ] = False,
    env: Env = None,
    cwd: Cwd = ".",
    user: User = None,
    timeout: Seconds = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, once it has ended.")] = False,
) -> None:
    """Run a command, print its output as it comes, and exit with its status. Ctrl-C reaches it."""
    request: dict[str, Any] = {"command": command, "env": options.environment(env), "cwd": cwd}
    request |= {"user": user, "timeout_seconds": timeout}
    if detach and stdin:
        raise invalid("--stdin", "cannot go with --detach; leave one out")
    if not (detach or as_json):
        raise typer.Exit(_attach(sandbox_id, request | {"stdin": stdin}))
    with Client() as client:
        if detach:
            process = client.sandboxes.start(sandbox_id, request)
            terminal.show(process, as_json, process=process.id, pid=process.pid)
            raise typer.Exit(status_of(process.outcome) if process.outcome else 0)
        if stdin:
            request["stdin"] = {"blob": client.blobs.upload(sys.stdin.buffer).blob}
        terminal.print_json(result := client.sandboxes.exec(sandbox_id, request))
    raise typer.Exit(status_of(result))


@app.command()
def shell(
    sandbox_id: Id,
    command: Annotated[
        list[str] | None, typer.Argument(help="After --. By default bash, or else sh.")
    ] = None,
    env: Env = None,
    cwd: Cwd = ".",
    user: User = None,
    as_json: Annotated[bool, typer.Option("--json", help="Report a failure as JSON.")] = False,
) -> None:
    """Open a terminal in a sandbox."""
    if not sys.stdin.isatty():
        raise Problem(400, "no_terminal", "Standard input is no terminal. Use `pinfold sandbox exec -i`.")
    request = {"command": command or _SHELL, "env": options.environment(env), "cwd": cwd, "user": user}
    raise typer.Exit(_attach(sandbox_id, request | {"terminal": attach.terminal_size()}))


@app.command()
def cp(
    source: Annotated[str, typer.Argument(metavar="FROM", help="PATH, ID:PATH, or - for standard input.")],
    to: Annotated[str, typer.Argument(metavar="TO", help="PATH, ID:PATH, or - for standard output.")],
    user: User = None,
    max_mb: Annotated[int, typer.Option(min=1, help="The most that a sandbox may put on this disk.")] = 4096,
    as_json: Json = False,
) -> None:
    """Copy a file or a folder into a sandbox or out of it. `FOLDER/.` copies what it holds."""
    from pinfold.cli.sandboxes.copying import STREAM, Copier, inside

    outgoing, incoming = inside(to), inside(source)
    if (there := outgoing or incoming) is None or (outgoing and incoming):
        raise invalid("FROM and TO", "must be one local path and one ID:PATH, such as sbx_…:main.py")
    with Client() as client:
        copier = Copier(client.sandboxes, there[0], user)
        made = copier.send(source, there[1]) if outgoing else copier.fetch(there[1], to, max_mb * MB)
    if as_json and to != STREAM:
        terminal.print_json({"path": made})


@app.command()
def forward(
    sandbox_id: Id,
    port: Annotated[int, typer.Argument(min=1, max=65535, help="On the sandbox's loopback.")],
    local_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default the same. 0 takes any that is free.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Listen on 127.0.0.1, and lead each connection to a port in a sandbox, until Ctrl-C."""
    from pinfold.cli.sandboxes.forwarding import HOST, Forwarder

    with Client() as client:
        client.sandboxes.processes(sandbox_id)  # Refuses one that does not run.
        with Forwarder(
            client.sandboxes, sandbox_id, port, port if local_port is None else local_port
        ) as server:
            address = f"{HOST}:{server.server_address[1]}"
            terminal.show({"listening": address}, as_json, listening=address)
            server.run(client.sandboxes.get(sandbox_id).idle_seconds)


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
    sandbox_id: Id, name: Annotated[str, typer.Argument(help="NAME or NAME:TAG.")], as_json: Json = False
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
