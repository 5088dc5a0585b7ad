"""A start with a long queue, beside one with a single run queued."""

import os
import time

from bench.caller import serving
from bench.report import Row, p50
from bench.scale import BLOCKED, HOLDER, multiply
from tests.support.daemon import Daemon
from tests.support.images import pack


def _until_leased(daemon: Daemon) -> float:
    os.sync()
    began = time.perf_counter()
    with daemon.start().client() as client:
        while not client.host.leases().items:
            time.sleep(0.005)
        taken = time.perf_counter() - began
    daemon.stop()
    return taken


def measure(quick: bool) -> list[Row]:
    image, queued = pack(base="builtin:sh"), 1000 if quick else 100_000
    with serving(image, BLOCKED) as (empty, request), serving(image, BLOCKED) as (full, _):
        for daemon in (empty, full):
            daemon.client().runs.submit(request | HOLDER)
        waiting = full.client().runs.submit(request)
        for daemon in (empty, full):
            daemon.stop()
        multiply(full, waiting.id, queued, "run_01")
        rounds = [(_until_leased(full), _until_leased(empty)) for _ in range(HOLDER["retries"])]
    ours, theirs = map(p50, zip(*rounds, strict=True))
    title = f"Restart with {queued:,} runs queued, until one holds a lease / an empty store"
    return [Row(title, ours / theirs, at_most=2, detail=f"{ours:.1f} and {theirs:.1f} s")]
