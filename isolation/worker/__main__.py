"""The worker's process. `pinfold serve` starts it, and hands it its lock and its listening socket.

Its standard error gets only what it cannot tell a daemon: why it refused to start, or why it crashed.
"""

import argparse
import gc
import os
import signal
import socket
import sys
from pathlib import Path

import trio

from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux import bootstrap
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.server import Server
from pinfold.isolation.worker.worker import open_worker
from pinfold.protocols.exception_groups import first_error

#: The host is unfit, so another try would not help.
REFUSED = 2
#: Threads create and remove sandboxes. At the default 5 ms, one would hold up the replies for a short run.
GIL_SWITCH_SECONDS = 0.0002


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("pinfold-worker")
    for name in ("--lock-fd", "--socket-fd", "--min-free-mb"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--blobs", "--images", "--cache", "--scratch"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--runtime", "--stamp"):
        parser.add_argument(name, required=True)
    return parser.parse_args()


async def _serve(
    options: argparse.Namespace, host: bootstrap.HostEnvironment, listener: socket.socket
) -> None:
    blobs, floor = LocalBlobs(options.blobs, options.images), DiskFloor(options.min_free_mb)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            open_worker(host, options.runtime, blobs, floor, options.stamp) as worker,
            trio.open_nursery() as nursery,
        ):

            async def stop_when_told() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            gc.freeze()  # Modules live for ever, so no collection need walk them again.
            nursery.start_soon(stop_when_told)
            await Server(worker).serve(listener)
            nursery.cancel_scope.cancel()


def main() -> int:
    options = _options()
    os.pwrite(options.lock_fd, b"%d\n" % os.getpid(), 0)
    for fd in (options.lock_fd, options.socket_fd):
        os.set_inheritable(fd, False)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    status = 0
    try:
        host = bootstrap.enter(options.cache, options.scratch)
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        # A copy, so the socket lasts until the exit. Once it closes, the daemon stops what is left of the worker.
        with socket.socket(fileno=os.dup(options.socket_fd)) as listener:
            trio.run(_serve, options, host, listener)
    except* UnsupportedHost as group:
        print(first_error(group), file=sys.stderr)
        status = REFUSED
    return status


if __name__ == "__main__":
    sys.exit(main())
