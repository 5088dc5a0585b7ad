"""The commands that act on this host itself, and so import the daemon."""

import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.terminal import Json
from pinfold.protocols.places import default_state_dir
from pinfold.protocols.problems import Problem

#: Allocations between the daemon's garbage collections. At the default 700, its start, a burst of events or a long
#: queue spends much of its time collecting.
GC_ALLOCATIONS = 10_000

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The daemon's TOML config file. Optional.")
]
StateFolder = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        metavar="DIR",
        help="The daemon's state directory. By default ~/.local/state/pinfold, or for root /var/lib/pinfold.",
    ),
]


def state_folder(given: Path | None) -> Path:
    return (given or default_state_dir(os.environ, os.geteuid())).resolve()


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from pinfold.daemon.config import BadConfig
        from pinfold.daemon.state import CannotStart
        from pinfold.isolation.linux.errors import UnsupportedHost

        if isinstance(error, BadConfig | CannotStart | UnsupportedHost):
            raise Problem(503, "cannot_start", str(error)) from None
        raise


def serve(
    config: ConfigFile = None,
    state_dir: StateFolder = None,
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT|unix:PATH",
            help="Where to listen. By default, 127.0.0.1:7420 and a socket in the state directory.",
        ),
    ] = None,
    while_locked: Annotated[Path | None, typer.Option(hidden=True)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Log JSON lines.")] = False,
) -> None:
    """Run the daemon. SIGTERM drains it, SIGHUP reloads the config, and SIGUSR2 restarts it."""
    # Block SIGHUP until the daemon has started. Its default action would kill the process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    gc.set_threshold(GC_ALLOCATIONS)
    from pinfold.daemon import supervisor
    from pinfold.isolation.linux import hierarchy

    if os.environ.get("NOTIFY_SOCKET") and while_locked is None:
        with refusals():
            hierarchy.take_over()
        supervisor.become()

    from pinfold.daemon.config.host import check_address
    from pinfold.daemon.serve import Options, serve

    try:
        addresses = [check_address(address) for address in listen or ()]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--listen") from None
    with refusals():
        hierarchy.take_over()
        serve(Options(config, state_folder(state_dir), addresses, while_locked, as_json))


def doctor(config: ConfigFile = None, state_dir: StateFolder = None, as_json: Json = False) -> None:
    """Check that this host and account can run sandboxes, by running one. Each fault comes with its fix.

    With an operator's token, it also asks the daemon about its fleet.
    """
    from pinfold.cli.admin.fleet_doctor import diagnose_fleet
    from pinfold.daemon.config import load
    from pinfold.daemon.state import StateDir
    from pinfold.isolation.linux.doctor import Status
    from pinfold.isolation.linux.hierarchy import delegate
    from pinfold.isolation.worker.trial import diagnose

    delegate()
    with refusals():
        settings = load(config)
    sandbox = settings.sandbox
    state = StateDir(state_folder(state_dir), sandbox.scratch_dir)
    # The fleet comes first, since the trial of a sandbox changes this process's user namespace.
    fleet = list(diagnose_fleet(settings.fleet, state))
    findings = [*diagnose(state.root, state.scratch, sandbox.runtime, sandbox.min_free_mb), *fleet]
    fit = all(finding.status is not Status.FAILED for finding in findings)
    if as_json:
        terminal.print_json({"ok": fit, "findings": [asdict(finding) for finding in findings]})
    else:
        rows = (
            row
            for f in findings
            for row in [(f.status, f.topic, f.detail), ("", "", f.fix and f"Fix: {f.fix}")]
        )
        terminal.print_table((), [row for row in rows if row[2]])
    raise typer.Exit(0 if fit else 1)


def reset(
    config: ConfigFile = None,
    state_dir: StateFolder = None,
    private: Annotated[
        bool, typer.Option("--private", help="Reset the private daemon's state directory.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Delete a stopped daemon's cache and scratch files, which subordinate user ids own. Its data stays.

    A worker that the daemon left running is stopped first, with its guests.
    """
    from pinfold.cli.private import state_dir as private_state_dir
    from pinfold.daemon.config import load
    from pinfold.daemon.state import StateDir
    from pinfold.daemon.workers.process import WorkerProcess
    from pinfold.isolation.linux import bootstrap

    with refusals():
        state = StateDir(
            private_state_dir() if private else state_folder(state_dir), load(config).sandbox.scratch_dir
        )
        if not state.data.is_dir():
            raise Problem(
                404, "not_found", f"{state.root} is not a state directory. Give one with --state-dir."
            )
        state.lock()
        WorkerProcess(state.root).stop()
        bootstrap.reset(state.cache, state.scratch)
    if as_json:
        terminal.print_json({"emptied": [state.cache, state.scratch]})
    else:
        terminal.note(f"Emptied {state.cache} and {state.scratch}.")
