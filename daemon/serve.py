"""The daemon's life, from its config file to its last commit.

The lock comes first, so that a second daemon disturbs nothing. It ends in one of three ways. Told to stop, it
drains and stops the worker. Told to restart, it becomes a new daemon in the same process, with the same
listeners. If it fails, it exits. After the last two the worker and its guests go on.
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
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NoReturn

import trio

from pinfold.daemon import listeners, logs, signals, systemd
from pinfold.daemon.app import App, open_app, worker_settings
from pinfold.daemon.config import BadConfig, Config, load_to_serve
from pinfold.daemon.http.server import Server
from pinfold.daemon.state import CannotStart, StateDir
from pinfold.daemon.workers.local import WorkerUnavailable, open_local_worker
from pinfold.daemon.workers.process import WorkerOptions, WorkerProcess
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.model import timestamp
from pinfold.protocols.places import DEFAULT_ADDRESS
from pinfold.protocols.problems import Problem
from pinfold.store import leases
from pinfold.store.schema import DatabaseOpenError, migrate
from pinfold.store.store import open_store

log = logging.getLogger(__name__)

#: SQLite gives up the GIL at each step. At the default 5 ms, a busy event loop would stall every commit.
GIL_SWITCH_SECONDS = 0.0002
#: Signals are not handled while the config is read, so a file on a dead mount must not block for ever.
READ_CONFIG_SECONDS = 10
#: Not 2, which says that the daemon cannot start, and so tells systemd not to try again.
ESSENTIAL_TASK_DIED = os.EX_SOFTWARE


class _End(Enum):
    STOP = auto()
    RESTART = auto()
    FAIL = auto()


@dataclass(frozen=True, slots=True)
class Options:
    config: Path | None
    state_dir: Path
    listen: list[str]
    #: Stop once no process holds a shared lock on this file.
    while_locked: Path | None = None
    json_logs: bool = False


def serve(options: Options) -> None:
    """Run the daemon, and return after a clean stop. Raises CannotStart with the cause and the fix.

    Exits with `ESSENTIAL_TASK_DIED` if the daemon stopped because it could no longer work.
    """
    refusal = None
    try:
        sockets = systemd.listen_fds()
        config = load_to_serve(options.config)
        logs.configure(config.server.log_level, options.json_logs)
        os.umask(0o022)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        state = StateDir(options.state_dir.resolve(), config.sandbox.scratch_dir)
        state.lock()
        migrate(state.database)
        addresses = options.listen or config.server.listen or [f"unix:{state.socket}", DEFAULT_ADDRESS]
        sockets = sockets or [listeners.bind(address) for address in addresses]
        e2b = [listeners.bind(config.e2b.listen, "e2b.listen")] if config.e2b.listen else []
        tls = listeners.tls_context(config.server, sockets + e2b)
        state.make_temporary()
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        end = trio.run(_live, options, config, state, sockets, e2b, tls)
    except* (BadConfig, DatabaseOpenError, CannotStart, Problem, WorkerUnavailable) as group:
        refusal = CannotStart(str(first_error(group)))
    if refusal:
        raise refusal  # Raised out here, or some versions of Python would wrap it in a group.
    if end is _End.RESTART:
        _become_new_daemon(sockets)
    if end is _End.FAIL:
        sys.exit(ESSENTIAL_TASK_DIED)


async def _live(
    options: Options,
    config: Config,
    state: StateDir,
    sockets: list[socket.socket],
    e2b: list[socket.socket],
    tls: ssl.SSLContext | None,
) -> _End:
    sandbox, process = config.sandbox, WorkerProcess(state.root)
    wanted = WorkerOptions(
        state.blobs, state.images, state.cache, state.scratch, sandbox.runtime, sandbox.min_free_mb
    )
    fail = partial(signal.raise_signal, signals.FAILURE)
    with signals.open_receiver() as received:
        async with (
            open_store(state.database) as store,
            open_local_worker(
                process, wanted, epoch := await store.write(leases.begin_epoch), worker_settings(config)
            ) as local,
        ):
            async with (
                open_app(
                    config, state, store, local, epoch, fail, partial(_prepare_restart, options.config)
                ) as app,
                trio.open_nursery() as nursery,
            ):
                server, e2b_server = Server(app.http, tls), Server(app.e2b, tls)
                gc.freeze()  # Modules and schemas live for ever, so no collection need walk them again.
                nursery.start_soon(server.serve, sockets)
                for listener in e2b:
                    nursery.start_soon(e2b_server.serve, [listener])
                    log.info("serving E2B's SDKs", extra={"fields": {"e2b_url": listeners.url(listener)}})
                nursery.start_soon(systemd.watchdog)
                if options.while_locked is not None:
                    nursery.start_soon(_stop_when_unused, options.while_locked)
                if not local.info.rootless:
                    log.warning("started by root, so not rootless; guests still never get the host's root")
                urls = " ".join(map(listeners.url, sockets))
                log.info(
                    "ready",
                    extra={"fields": {"urls": urls, "state_dir": state.root, "token": state.admin_token}},
                )
                systemd.notify(f"READY=1\n{_status('Serving since')}")

                end = await _await_end(received, app, options.config)
                if end is _End.STOP:
                    systemd.notify("STOPPING=1")
                    log.info("draining", extra={"fields": {"seconds": app.config.server.drain_seconds}})
                    await app.drain()
                async with trio.open_nursery() as stopping:
                    stopping.start_soon(server.stop, app.http.end_waits)
                    stopping.start_soon(e2b_server.stop, app.e2b.end_waits)
                if end is not _End.STOP:
                    await app.hand_over()
                nursery.cancel_scope.cancel()
            if end is _End.STOP:
                await local.stop()
    log.info("restarting" if end is _End.RESTART else "stopped")
    return end


def _status(words: str) -> str:
    """Format a line for `systemctl status`. scripts/install reads the words, and tells events apart by the time."""
    return f"STATUS={words} {timestamp(datetime.now(UTC))}"


async def _await_end(received: AsyncIterator[int], app: App, config: Path | None) -> _End:
    while True:
        number = await anext(received)
        if number == signal.SIGHUP:
            await _reload(app, config)
        elif number == signals.RESTART:
            try:
                await _prepare_restart(config)
                systemd.notify("RELOADING=1")
                return _End.RESTART
            except Problem as problem:
                log.error("the daemon was not restarted", extra={"fields": {"cause": problem}})
                systemd.notify(_status("Serving, but refused to restart at"))
        else:
            return _End.FAIL if number == signals.FAILURE else _End.STOP


async def _prepare_restart(config: Path | None) -> Callable[[], object]:
    """Return the function that begins a restart. First refuse a config that would stop the next daemon."""
    try:
        await _read_config(config)
    except BadConfig as error:
        raise Problem(409, "bad_config", f"{error} The daemon goes on as it is.") from None
    return partial(signal.raise_signal, signals.RESTART)


def _become_new_daemon(sockets: list[socket.socket]) -> NoReturn:
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | systemd.pass_on(sockets))


async def _read_config(path: Path | None) -> Config:
    """Read the config while the daemon is serving. This raises only BadConfig, and never hangs."""
    try:
        with trio.fail_after(READ_CONFIG_SECONDS):
            return await trio.to_thread.run_sync(load_to_serve, path, abandon_on_cancel=True)
    except trio.TooSlowError:
        raise BadConfig(
            f"{path}, or a file that it names, was not read in {READ_CONFIG_SECONDS} seconds."
        ) from None
    except BadConfig:
        raise
    except Exception as error:
        raise BadConfig(f"{path} cannot be used: {error!r}.") from None


async def _reload(app: App, path: Path | None) -> None:
    try:
        _apply(app, await _read_config(path), path)
    except Exception as error:
        log.error(
            "the config was not reloaded, and the old one stays",
            exc_info=None if isinstance(error, BadConfig) else error,
            extra={"fields": {"cause": error}},
        )


def _apply(app: App, config: Config, path: Path | None) -> None:
    old = app.config
    fixed = {"listen", "tls_certificate", "tls_key"}
    if config.sandbox != old.sandbox or config.server.model_dump(include=fixed) != old.server.model_dump(
        include=fixed
    ):
        log.warning("changes to [sandbox] and to TLS take a restart, and to listeners a stop and a start")
    if config.e2b.listen != old.e2b.listen:
        log.warning("a change to [e2b] listen takes a restart")
    if config.fleet != old.fleet:
        log.warning("a change to [fleet] takes a restart")
    if config.builds.buildah != old.builds.buildah:
        log.warning("a change to [builds] buildah takes a restart")
    app.reload(config.model_copy(update={"sandbox": old.sandbox, "fleet": old.fleet}), path)
    logs.set_level(config.server.log_level)
    log.info("reloaded")


async def _stop_when_unused(path: Path) -> None:
    # The lock is kept until the exit, so a command that comes now waits and then starts a new daemon.
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    await trio.to_thread.run_sync(fcntl.flock, fd, fcntl.LOCK_EX, abandon_on_cancel=True)
    signal.raise_signal(signal.SIGTERM)
