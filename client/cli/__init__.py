"""The command line. Exit 0 is success, 1 a negative result, and 2 that the command could not run."""

import importlib
import os
import signal
import sys
from typing import Annotated

import typer

from pinfold.protocols.version import VERSION

#: Each command's module, the function or group in it, and its line in the help. Only the one in use is imported.
_COMMANDS = {
    "run": ("runs.run", "run", "Run a command in a fresh sandbox."),
    "runs": ("runs.runs", "app", "List, show and cancel runs."),
    "sandbox": ("sandboxes.sandbox", "app", "Keep a sandbox, and work in it."),
    "mcp": ("sandboxes.mcp", "mcp", "Be an MCP server on stdio that runs code in a sandbox."),
    "verifier": ("contracts.verifier", "app", "Write, test and upload checkers, and submit to them."),
    "receipt": ("contracts.receipt", "app", "Check a signed verdict offline."),
    "harness": ("harnesses.harness", "app", "Test, register and build ACP harnesses."),
    "agent": ("harnesses.agent", "app", "Bind a harness to a model, a size and tools."),
    "session": ("sessions.session", "app", "Talk to an agent."),
    "acp": ("sessions.acp", "acp", "Be an ACP agent on stdio, for editors."),
    "gate": ("gates.gate", "app", "Run a Launchpad project's round checks."),
    "image": ("images.image", "app", "Import, pull, list and export images."),
    "secret": ("secret", "app", "Keep passwords and keys for work to use."),
    "webhook": ("webhook", "app", "Be told when work finishes."),
    "serve": ("admin.daemon", "serve", "Run the daemon."),
    "restart": ("admin.restart", "restart", "Replace the running daemon. Its guests go on."),
    "doctor": ("admin.daemon", "doctor", "Check that this host can run sandboxes."),
    "status": ("admin.status", "status", "Show the host's capacity and queue."),
    "top": ("admin.top", "top", "Watch leases and the queue."),
    "worker": ("admin.workers", "worker_app", "Add, run, drain and remove workers on other hosts."),
    "fleet": ("admin.workers", "fleet_app", "Write the files of a cluster of NATS servers."),
    "tenant": ("admin.tenants", "tenant_app", "Manage tenants."),
    "token": ("admin.tenants", "token_app", "Manage tokens."),
    "audit": ("admin.tenants", "audit", "List what operators did."),
    "backup": ("admin.backup", "backup", "Save a running daemon's data to a file."),
    "restore": ("admin.backup", "restore", "Fill a new state directory from a backup."),
    "reset": ("admin.daemon", "reset", "Delete a stopped daemon's cache and scratch."),
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pinfold {VERSION}")
        raise typer.Exit


def _pinfold(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run untrusted code in rootless containers.

    The daemon is found by PINFOLD_URL and PINFOLD_TOKEN, or else on this host.
    """


def _application(wanted: list[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_pinfold)
    for name, (module, attribute, summary) in _COMMANDS.items():
        target = (
            getattr(importlib.import_module(f"pinfold.cli.{module}"), attribute) if name in wanted else None
        )
        if isinstance(target, typer.Typer):
            app.add_typer(target, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary)(target or (lambda: None))
    return app


def main() -> int:
    completing = "_PINFOLD_COMPLETE" in os.environ
    words = [word for word in sys.argv[1:] if not word.startswith("-")]
    try:
        _application(list(_COMMANDS) if completing else words[:1])(prog_name="pinfold")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        from pinfold.cli.terminal import report_failure

        report_failure(error)
        return 2
    return 0
