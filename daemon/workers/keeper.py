"""`pinfold worker run`: keeps one worker process alive on a host that has no daemon."""

import logging
import os
import signal
import subprocess
import time
from contextlib import suppress

import msgspec

from pinfold.daemon.workers.process import (
    MAX_MISSED_PINGS,
    PING_SECONDS,
    REFUSED,
    START_SECONDS,
    RemoteOptions,
    WorkerProcess,
)
from pinfold.protocols.fleet.join import JoinToken
from pinfold.protocols.proxies import Proxy

log = logging.getLogger(__name__)

#: The pause before a new process doubles from the first to the second while each lives less than `SETTLED_SECONDS`.
RETRY_SECONDS, MAX_RETRY_SECONDS = 0.05, 10
SETTLED_SECONDS = 10

_STOPS = {signal.SIGTERM, signal.SIGINT}
_AWAITED = {*_STOPS, signal.SIGCHLD}


def keep_worker(
    process: WorkerProcess, options: RemoteOptions, token: JoinToken, proxy: Proxy | None
) -> bool:
    """Keep a worker alive until SIGTERM or SIGINT, which end its guests. Return False if it is refused.

    A worker that is refused has already printed why. `proxy` is this host's own, which takes the place of the daemon's.
    """
    pause = RETRY_SECONDS
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    # If the last `worker run` was killed, its process may still be stopping.
    process.stop()
    try:
        while True:
            started, child = time.monotonic(), _start(process, options, token, proxy)
            if not _outlive(child):
                return True
            if child.returncode == REFUSED:
                return False
            log.warning("the worker's process ended with status %d; starting another", child.returncode)
            is_settled = time.monotonic() > started + SETTLED_SECONDS
            pause = RETRY_SECONDS if is_settled else min(2 * pause, MAX_RETRY_SECONDS)
            process.stop()
            if signal.sigtimedwait(_STOPS, pause):
                return True
    finally:
        process.stop()


def _outlive(child: subprocess.Popen[bytes]) -> bool:
    """Wait for the worker's process to end, and kill it if it hangs. Return False if told to stop first."""
    assert child.stdin is not None
    assert child.stdout is not None
    os.set_blocking(child.stdout.fileno(), False)
    pings_left = round(START_SECONDS / PING_SECONDS)
    while child.poll() is None:
        if caught := signal.sigtimedwait(_AWAITED, PING_SECONDS):
            if caught.si_signo in _STOPS:
                return False
            continue
        pings_left = MAX_MISSED_PINGS if child.stdout.read(4096) else pings_left - 1
        if pings_left == 0:
            log.error("the worker's process has stopped answering; killing it")
            child.kill()
        elif pings_left > 0:
            with suppress(BrokenPipeError):
                child.stdin.write(b".")
    return True


def _start(
    process: WorkerProcess, options: RemoteOptions, token: JoinToken, proxy: Proxy | None
) -> subprocess.Popen[bytes]:
    child = process.start_remote(options)
    assert child.stdin is not None
    # These secrets are not passed as arguments, which every account could read.
    with suppress(BrokenPipeError):
        child.stdin.write(b"%s %s\n" % (token.encode().encode(), msgspec.json.encode(proxy)))
    return child
