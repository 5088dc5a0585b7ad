"""The daemon's life, from its config file to its last commit.

The order of the start matters. The lock comes first, so that a second daemon disturbs nothing. Sockets
and keys are opened with the account's own rights. The namespace is entered while there is one thread.
"""

import fcntl
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from dataclasses import dataclass
from pathlib import Path

import trio

from pinfold.daemon import listeners, logs, systemd
from pinfold.daemon.app import App, open_app
from pinfold.daemon.config import BadConfig, Config, load
from pinfold.daemon.http.server import Server
from pinfold.daemon.state import CannotStart, StateDir
from pinfold.isolation.linux import bootstrap
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.places import DEFAULT_ADDRESS
from pinfold.protocols.problems import Problem
from pinfold.store.schema import DatabaseOpenError, migrate

log = logging.getLogger(__name__)

#: SQLite gives up the GIL at each step. At the default 5 ms, a busy event loop would stall every commit.
GIL_SWITCH_SECONDS = 0.0002
#: Between collections. At the default 700, a burst of events or a long queue spends much of its time in them.
GC_ALLOCATIONS = 10_000
#: Not 2, which says that the daemon cannot start, and so tells systemd not to try again.
ESSENTIAL_TASK_DIED = os.EX_SOFTWARE


@dataclass(frozen=True, slots=True)
class Options:
    config: Path | None
    state_dir: Path
    listen: list[str]
    #: Stop once no process holds a shared lock on this file.
    while_locked: Path | None = None
    json_logs: bool = False


def serve(options: Options) -> None:
    """Returns after a clean stop. Raises CannotStart with the cause and the fix.

    Exits with `ESSENTIAL_TASK_DIED` if the daemon stopped because it could no longer work.
    """
    try:
        sockets = systemd.listen_fds()
        config = load(options.config)
        logs.configure(config.server.log_level, options.json_logs)
        bootstrap.delegate()
        os.umask(0o022)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        state = StateDir(options.state_dir.resolve(), config.sandbox.scratch_dir)
        state.lock()
        migrate(state.database)
        addresses = options.listen or config.server.listen or [f"unix:{state.socket}", DEFAULT_ADDRESS]
        sockets = sockets or [listeners.bind(address) for address in addresses]
        tls = listeners.tls_context(config.server, sockets)
        ground = bootstrap.enter(state.cache, state.scratch)
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        status = trio.run(_live, options, config, state, ground, sockets, tls)
    except* (BadConfig, DatabaseOpenError, CannotStart, Problem, bootstrap.UnsupportedHost) as group:
        raise CannotStart(str(first_error(group))) from None
    if status != os.EX_OK:
        sys.exit(status)


async def _live(
    options: Options,
    config: Config,
    state: StateDir,
    ground: bootstrap.HostEnvironment,
    sockets: list[socket.socket],
    tls: ssl.SSLContext | None,
) -> int:
    """Gives the exit status."""
    status = os.EX_OK

    def stop_as_failed() -> None:
        nonlocal status
        status = ESSENTIAL_TASK_DIED
        signal.raise_signal(signal.SIGTERM)

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with open_app(config, state, ground, stop_as_failed) as app, trio.open_nursery() as nursery:
            server = Server(app.http, tls)
            gc.freeze()  # Modules and schemas live for ever, so no collection need walk them again.
            gc.set_threshold(GC_ALLOCATIONS)
            gc.enable()
            urls = " ".join(map(listeners.url, sockets))
            nursery.start_soon(server.serve, sockets)
            nursery.start_soon(systemd.watchdog)
            if options.while_locked is not None:
                nursery.start_soon(_stop_when_unused, options.while_locked)
            if not ground.rootless:
                log.warning("started by root, so not rootless; guests still never get the host's root")
            log.info(
                "ready", extra={"fields": {"urls": urls, "state_dir": state.root, "token": state.admin_token}}
            )
            systemd.notify("READY=1")

            async for number in signals:
                if number != signal.SIGHUP:
                    break
                await _reload(app, options.config)
            systemd.notify("STOPPING=1")
            log.info("draining", extra={"fields": {"seconds": app.config.server.drain_seconds}})
            await app.drain()
            await server.stop()
            nursery.cancel_scope.cancel()
    log.info("stopped")
    return status


async def _reload(app: App, path: Path | None) -> None:
    try:
        config = await trio.to_thread.run_sync(load, path)
    except BadConfig as error:
        log.error("the config was not reloaded, and the old one stays", extra={"fields": {"cause": error}})
        return
    old = app.config
    fixed = {"listen", "tls_certificate", "tls_key"}
    if config.sandbox != old.sandbox or config.server.model_dump(include=fixed) != old.server.model_dump(
        include=fixed
    ):
        log.warning("changes to [sandbox], to listeners and to TLS take a restart")
    logs.set_level(config.server.log_level)
    app.reload(config.model_copy(update={"sandbox": old.sandbox}), path)
    log.info("reloaded")


async def _stop_when_unused(path: Path) -> None:
    # The lock is kept until the exit, so a command that comes now waits and then starts a new daemon.
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    await trio.to_thread.run_sync(fcntl.flock, fd, fcntl.LOCK_EX, abandon_on_cancel=True)
    signal.raise_signal(signal.SIGTERM)
