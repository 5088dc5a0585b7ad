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
from pinfold.isolation.worker import startup
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.server import Server
from pinfold.isolation.worker.worker import open_worker
from pinfold.protocols.exception_groups import first_error


def _options() -> argparse.Namespace:
    parser = startup.parser()
    for name, kind in {"socket-fd": int, "blobs": Path, "images": Path, "stamp": str}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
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
    startup.take_lock(options.lock_fd)
    os.set_inheritable(options.socket_fd, False)
    status = 0
    try:
        host = startup.enter(options)
        # A copy, so the socket lasts until the exit. Once it closes, the daemon stops what is left of the worker.
        with socket.socket(fileno=os.dup(options.socket_fd)) as listener:
            trio.run(_serve, options, host, listener)
    except* UnsupportedHost as group:
        print(first_error(group), file=sys.stderr)
        status = startup.REFUSED
    return status


if __name__ == "__main__":
    sys.exit(main())
