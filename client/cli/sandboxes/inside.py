"""The commands that work in a running sandbox or session: `exec`, `shell`, `cp` and `forward`."""

import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pinfold.cli import terminal
from pinfold.cli.runs.run import status_of
from pinfold.cli.sandboxes import attach, options
from pinfold.cli.sandboxes.options import Env, User
from pinfold.cli.terminal import Json
from pinfold.client import Client
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem, invalid
from pinfold.resources.inside import Inside
from pinfold.wire import SyncWire

Id = Annotated[str, typer.Argument(metavar="ID")]
Cwd = Annotated[
    str, typer.Option(metavar="DIR", help="The working directory: absolute, or relative to /workspace.")
]
Seconds = Annotated[float | None, typer.Option(metavar="SECONDS")]

DEFAULT_COPY_MB = 4096
_SHELL = ["sh", "-c", "if command -v bash >/dev/null; then exec bash; else exec sh; fi"]


def _attach(inside: Inside[SyncWire], sandbox_id: str, request: dict[str, Any]) -> int:
    """Run a process attached, and return its exit status.

    The client of `inside` must stay open afterwards, since a thread may still be sending input.
    """
    attached = attach.Attached(inside, sandbox_id)
    try:
        end = attached.run(request)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    status = status_of(end)
    if attached.dropped:
        lost = f"{attached.dropped:,} bytes of output were lost, since nothing read them in time"
        terminal.note(f"pinfold: {lost}. Write them to a file, and copy that.")
    return status or (2 if attached.dropped else 0)


def add_commands(
    app: typer.Typer,
    reach: Callable[[Client], Inside[SyncWire]],
    idle_seconds: Callable[[Client, str], float],
) -> None:
    @app.command("exec")
    def execute(
        sandbox_id: Id,
        command: Annotated[list[str], typer.Argument(help="The command, after --.")],
        stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")] = False,
        detach: Annotated[
            bool, typer.Option("--detach", "-d", help="Leave the command running, and print its process id.")
        ] = False,
        env: Env = None,
        cwd: Cwd = ".",
        user: User = None,
        timeout: Seconds = None,
        as_json: Annotated[
            bool, typer.Option("--json", help="Print the result as JSON once the command has ended.")
        ] = False,
    ) -> None:
        """Run a command, print its output as it comes, and exit with its status. Ctrl-C is passed on to it."""
        request: dict[str, Any] = {"command": command, "env": options.environment(env), "cwd": cwd}
        request |= {"user": user, "timeout_seconds": timeout}
        if detach and stdin:
            raise invalid("--stdin", "cannot go with --detach; leave one out")
        if not (detach or as_json):
            raise typer.Exit(_attach(reach(Client()), sandbox_id, request | {"stdin": stdin}))
        with Client() as client:
            if detach:
                process = reach(client).start(sandbox_id, request)
                terminal.show(process, as_json, process=process.id, pid=process.pid)
                raise typer.Exit(status_of(process.outcome) if process.outcome else 0)
            if stdin:
                request["stdin"] = {"blob": client.blobs.upload(sys.stdin.buffer).blob}
            terminal.print_json(result := reach(client).exec(sandbox_id, request))
        raise typer.Exit(status_of(result))

    @app.command()
    def shell(
        sandbox_id: Id,
        command: Annotated[
            list[str] | None, typer.Argument(help="The command, after --. By default bash, or else sh.")
        ] = None,
        env: Env = None,
        cwd: Cwd = ".",
        user: User = None,
        as_json: Annotated[bool, typer.Option("--json", help="Report a failure as JSON.")] = False,
    ) -> None:
        """Open a terminal."""
        if not sys.stdin.isatty():
            raise Problem(400, "no_terminal", "Standard input is no terminal. Use `exec -i`.")
        request = {"command": command or _SHELL, "env": options.environment(env), "cwd": cwd, "user": user}
        raise typer.Exit(_attach(reach(Client()), sandbox_id, request | {"terminal": attach.terminal_size()}))

    @app.command()
    def cp(
        source: Annotated[
            str, typer.Argument(metavar="FROM", help="PATH, ID:PATH, or - for standard input.")
        ],
        to: Annotated[str, typer.Argument(metavar="TO", help="PATH, ID:PATH, or - for standard output.")],
        user: User = None,
        max_mb: Annotated[
            int, typer.Option(min=1, help="The most megabytes that a copy may write to this host.")
        ] = DEFAULT_COPY_MB,
        as_json: Json = False,
    ) -> None:
        """Copy a file or a folder in or out. `FOLDER/.` copies only the folder's contents."""
        from pinfold.cli.sandboxes.copying import STREAM, Copier, inside

        outgoing, incoming = inside(to), inside(source)
        if (there := outgoing or incoming) is None or (outgoing and incoming):
            raise invalid("FROM and TO", "must be one local path and one ID:PATH, such as ID:main.py")
        with Client() as client:
            copier = Copier(reach(client), there[0], user)
            made = copier.send(source, there[1]) if outgoing else copier.fetch(there[1], to, max_mb * MB)
        if as_json and to != STREAM:
            terminal.print_json({"path": made})

    @app.command()
    def forward(
        sandbox_id: Id,
        port: Annotated[int, typer.Argument(min=1, max=65535, help="The port on the sandbox's loopback.")],
        local_port: Annotated[
            int | None,
            typer.Option(
                min=0,
                max=65535,
                help="The port on this host. By default, the same number. 0 picks a free port.",
            ),
        ] = None,
        as_json: Json = False,
    ) -> None:
        """Listen on 127.0.0.1, and forward each connection to a port inside, until Ctrl-C."""
        from pinfold.cli.sandboxes.forwarding import HOST, Forwarder

        with Client() as client:
            reach(client).processes(sandbox_id)  # This fails if the sandbox is not running.
            with Forwarder(
                reach(client), sandbox_id, port, port if local_port is None else local_port
            ) as server:
                address = f"{HOST}:{server.server_address[1]}"
                terminal.show({"listening": address}, as_json, listening=address)
                server.run(idle_seconds(client, sandbox_id))
