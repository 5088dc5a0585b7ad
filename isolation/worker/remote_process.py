"""The process of a worker on a host of its own. `pinfold worker run` starts it, and hands it its lock.

Its standard input gives one line: the join token, a space, and this host's own proxy as JSON. Any further input is a
ping, which it echoes. When that input closes, whatever started it has gone, and it stops.
"""

import gc
import hashlib
import logging
import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux import bootstrap
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.isolation.net.nats_client import open_nats
from pinfold.isolation.worker import startup, uplink
from pinfold.isolation.worker.fetched import FetchedBlobs
from pinfold.isolation.worker.worker import open_worker
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.fleet.join import JoinToken
from pinfold.protocols.limits import MB
from pinfold.protocols.proxies import Proxy
from pinfold.protocols.worker import link


def _home(lock_fd: int) -> str:
    lock, boot = os.fstat(lock_fd), Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {lock.st_dev} {lock.st_ino}".encode()).hexdigest()[:16]


async def _answer_pings(scope: trio.CancelScope) -> None:
    with suppress(BrokenPipeError):
        while True:
            await trio.lowlevel.wait_readable(sys.stdin)
            if not (ping := os.read(sys.stdin.fileno(), 4096)):
                break
            os.write(sys.stdout.fileno(), ping)
    scope.cancel()


async def _serve(
    options: Namespace, host: bootstrap.HostEnvironment, token: JoinToken, proxy: Proxy | None
) -> None:
    floor, half = DiskFloor(options.min_free_mb), options.cache_mb * MB // 2
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            open_nats(token, link.TO_WORKER) as bus,
            open_nats(token, link.RANGES) as bulk,
            trio.open_nursery() as fetching,
        ):
            blobs = FetchedBlobs(host.cache_dir / "fetched", half, floor, bulk, fetching)
            async with (
                open_worker(
                    host, options.runtime, blobs, floor, max_layer_bytes=half, own_proxy=proxy
                ) as worker,
                trio.open_nursery() as nursery,
            ):
                gc.freeze()  # Modules live for ever, so no collection need walk them again.
                nursery.start_soon(uplink.Uplink(worker, bus, _home(options.lock_fd)).serve)
                for each in (bus, bulk):
                    nursery.start_soon(uplink.refuse_once_revoked, each)
                nursery.start_soon(_answer_pings, nursery.cancel_scope)
                await anext(signals)
                nursery.cancel_scope.cancel()
            fetching.cancel_scope.cancel()


def main() -> int:
    parser = startup.parser()
    parser.add_argument("--cache-mb", type=int, required=True)
    options = parser.parse_args()
    startup.take_lock(options.lock_fd)
    # What started it waits for these, and has them blocked.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if not (line := sys.stdin.readline()):
        return 0
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    uplink.log.setLevel(logging.INFO)
    uplink.log.handlers, uplink.log.propagate = list(logging.getLogger().handlers), False
    token, _, described = line.strip().partition(" ")
    proxy = msgspec.json.decode(described or "null", type=Proxy | None)
    status = 0
    try:
        trio.run(_serve, options, startup.enter(options), JoinToken.decode(token), proxy)
    except* (UnsupportedHost, uplink.Refused) as group:
        print(first_error(group), file=sys.stderr)
        status = startup.REFUSED
    return status


if __name__ == "__main__":
    sys.exit(main())
