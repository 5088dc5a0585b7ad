"""One tenant's latency, and the daemon's memory, while another tenant does something large."""

import io
import itertools
import multiprocessing
import os
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from bench.caller import PAUSE_SECONDS, WAIT, Caller, serving
from bench.overloads import OVERLOADS
from bench.report import Row, p99, spread
from pinfold import Client
from tests.support import leaks
from tests.support.daemon import Daemon
from tests.support.guests import QUICK
from tests.support.guests import request as shell_request
from tests.support.images import pack

GB = 1 << 30
ROWS = ["bytes", *OVERLOADS]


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
    """Of events, and of a download that is larger than any socket's buffers."""
    script = (
        "import os; os.makedirs('/output/evidence', exist_ok=True); print('x' * 262144); "
        "open('/output/evidence/large', 'wb').write(bytes(16 << 20)); "
        """open('/output/result.json', 'w').write('{"result": "verified"}')"""
    )
    run = client.runs.submit({"kind": "check", "script": script, "limits": QUICK}, wait=60)
    assert run.evidence, run
    readers = [Caller(daemon, client.link.token) for _ in range(20)]
    for reader, path in zip(
        readers, itertools.cycle(("events", f"evidence/{run.evidence[0].path}")), strict=False
    ):
        reader.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.send(f"/v1/runs/{run.id}/{path}")
    time.sleep(3)
    assert all(reader.socket.recv(12) == b"HTTP/1.1 200" for reader in readers)


NOISES = {"floods output": _flood, "stops reading": _stop_reading, "uploads 1 GB": _upload}


def _for_ever(noise: Callable[[Daemon, Client], None], daemon: Daemon, token: str) -> None:
    while True:
        noise(daemon, Client(daemon.url, token))


def _latencies(daemon: Daemon, request: Any, count: int) -> list[float]:
    caller, found = Caller(daemon), []
    for _ in range(count):
        time.sleep(PAUSE_SECONDS)
        found.append(caller.call(WAIT, request))
    return found


def _bytes(quick: bool) -> list[Row]:
    count, rows = 40 if quick else 150, []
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
        peak = leaks.memory_mb(daemon, "VmHWM")
        rows.append(Row("Peak memory of daemon and worker, checking a 1 GB input", peak, "MB", at_most=150))
        quiet, noisy = [], defaultdict(list)
        for name, noise in [*NOISES.items()] * (1 if quick else 3):
            os.sync()
            time.sleep(3)
            quiet += _latencies(daemon, request, count // 2)
            other = multiprocessing.get_context("fork").Process(
                target=_for_ever, args=(noise, daemon, daemon.tenant().link.token)
            )
            other.start()
            try:
                noisy[name] += _latencies(daemon, request, count)
                assert other.is_alive()
            finally:
                other.kill()
                other.join()
    for name, times in noisy.items():
        what, detail = f"p99 while another tenant {name} / quiet", f"{spread(times)}; quiet {spread(quiet)}"
        rows.append(Row(what, p99(times) / p99(quiet), at_most=3, detail=detail))
    return rows


def measure(quick: bool, only: Sequence[str] = (), scale: float | None = None) -> list[Row]:
    scale = scale or (0.2 if quick else 10)
    rows = []
    for name in only or ROWS:
        began = time.monotonic()
        rows += _bytes(quick) if name == "bytes" else OVERLOADS[name](scale)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    return rows
