"""One tenant's latency while another misbehaves, and the daemon's memory while it takes a large input."""

import io
import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from bench.caller import PAUSE_SECONDS, WAIT, Caller, serving
from bench.report import Row, p99, spread
from pinfold import Client
from tests.support import traces
from tests.support.daemon import Daemon
from tests.support.guests import request as shell_request
from tests.support.images import pack

GB = 1 << 30


class _Noise(io.RawIOBase):
    """A file of this size whose content is new each time."""

    def __init__(self, size: int) -> None:
        self._left, self._block = size, os.urandom(1 << 20)

    def read(self, size: int = -1) -> bytes:
        chunk = self._block[: self._left]
        self._left -= len(chunk)
        return chunk


def _flood(daemon: Daemon, client: Client) -> None:
    client.runs.submit(shell_request("yes", limits={"timeout_seconds": 2}), wait=60)


def _upload(daemon: Daemon, client: Client) -> None:
    client.blobs.delete(client.blobs.upload(_Noise(GB)).blob)


def _stop_reading(daemon: Daemon, client: Client) -> None:
    run = client.runs.submit(shell_request("head -c 262144 /dev/zero; sleep 2"))
    readers = [Caller(daemon, client.link.token) for _ in range(20)]
    for reader in readers:
        reader.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.send(f"/v1/runs/{run.id}/events")
    client.runs.get(run.id, wait=60)


def _for_ever(noise: Callable[[Daemon, Client], None], daemon: Daemon, token: str) -> None:
    while True:
        noise(daemon, Client(daemon.url, token))


def _latencies(daemon: Daemon, request: Any, count: int) -> list[float]:
    caller, found = Caller(daemon), []
    for _ in range(count):
        time.sleep(PAUSE_SECONDS)
        found.append(caller.call(WAIT, request))
    return found


def measure(quick: bool) -> list[Row]:
    count, rows = 40 if quick else 300, []
    with serving(pack(base="builtin:sh")) as (daemon, request):
        client = daemon.tenant()
        artifact = {"role": "a", "filename": "a", "blob": client.blobs.upload(_Noise(GB)).blob}
        script = (
            "import json, os; size = os.path.getsize('/input/artifacts/a/a'); "
            "json.dump({'result': 'verified', 'reason': str(size)}, open('/output/result.json', 'w'))"
        )
        verdict = client.runs.submit(
            {"kind": "check", "script": script, "artifacts": [artifact]}, wait=600
        ).verdict
        assert verdict.reason == str(GB), verdict
        peak = traces.resident_mb(daemon.process.pid, "VmHWM")
        rows.append(Row("The daemon's peak memory, checking a 1 GB input", peak, "MB", at_most=150))
        time.sleep(2)
        quiet = _latencies(daemon, request, 2 * count)
        for name, noise in (
            ("floods output", _flood),
            ("stops reading", _stop_reading),
            ("uploads 1 GB", _upload),
        ):
            other = multiprocessing.get_context("fork").Process(
                target=_for_ever, args=(noise, daemon, client.link.token)
            )
            other.start()
            try:
                noisy = _latencies(daemon, request, count)
                assert other.is_alive()
            finally:
                other.kill()
                other.join()
            detail = f"{spread(noisy)}; quiet {spread(quiet)}"
            rows.append(
                Row(
                    f"p99 while another tenant {name} / quiet",
                    p99(noisy) / p99(quiet),
                    at_most=3,
                    detail=detail,
                )
            )
    return rows
