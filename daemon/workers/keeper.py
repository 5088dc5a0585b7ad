"""`pinfold worker run`: keeps one worker process alive on a host that has no daemon."""

import logging
import signal
import subprocess
import time
from contextlib import suppress

import msgspec

from pinfold.daemon.workers.process import REFUSED, RemoteOptions, WorkerProcess
from pinfold.protocols.fleet.join import JoinToken
from pinfold.protocols.proxies import Proxy

log = logging.getLogger(__name__)

#: The pause before a new process doubles from the first to the second while each lives less than `SETTLED_SECONDS`.
RETRY_SECONDS, MAX_RETRY_SECONDS = 0.05, 10
SETTLED_SECONDS = 10

_STOPS = {signal.SIGTERM, signal.SIGINT}


def keep_worker(
    process: WorkerProcess, options: RemoteOptions, token: JoinToken, proxy: Proxy | None
) -> bool:
    """Keep a worker alive until SIGTERM or SIGINT, which end its guests. Return False if it is refused.

    A worker that is refused has already printed why. `proxy` is this host's own, which takes the place of the daemon's.
    """
    awaited, pause = {*_STOPS, signal.SIGCHLD}, RETRY_SECONDS
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # If the last `worker run` was killed, its process may still be stopping.
    process.stop()
    try:
        while True:
            started, child = time.monotonic(), _start(process, options, token, proxy)
            while child.poll() is None:
                if signal.sigwait(awaited) in _STOPS:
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


def _start(
    process: WorkerProcess, options: RemoteOptions, token: JoinToken, proxy: Proxy | None
) -> subprocess.Popen[bytes]:
    child = process.start_remote(options)
    assert child.stdin is not None
    # These secrets are not passed as arguments, which every account could read.
    with suppress(BrokenPipeError):
        child.stdin.write(b"%s %s\n" % (token.encode().encode(), msgspec.json.encode(proxy)))
    return child
