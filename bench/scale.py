"""A full store beside an empty one, and a long row of runs."""

import os
import sqlite3
import time
from collections import defaultdict
from contextlib import closing

from bench.caller import WAIT, Caller, await_removals, serving
from bench.report import Row, p50
from tests.support import leaks
from tests.support.daemon import Daemon, eventually
from tests.support.images import pack

#: One guest holds the only lease, so that whatever is submitted stays queued.
BLOCKED = "[scheduler]\nmax_leases = 1\nmax_queued_per_tenant = 1000000\n[server]\ndrain_seconds = 0"
HOLDER = {"command": ["sleep", "600"], "limits": {"timeout_seconds": 600}, "priority": 9, "retries": 5}


def multiply(daemon: Daemon, run_id: str, count: int, prefix: str) -> None:
    """Copy a run's rows under older ids. Running a million would take hours."""
    with closing(sqlite3.connect(daemon.state_dir / "data/pinfold.db")) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        for table, key in (("runs", "id"), ("attempts", "run"), ("events", "stream")):
            columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(f"printf('{prefix}%030x', n)" if name == key else name for name in columns)
            db.execute(
                "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?), "
                f"model AS MATERIALIZED (SELECT * FROM {table} WHERE {key} = ?) "
                f"INSERT INTO {table} SELECT {values} FROM numbers CROSS JOIN model",
                (count, run_id),
            )


def _full_store(queued: int, stored: int) -> list[Row]:
    image = pack(base="builtin:sh")
    with serving(image, BLOCKED) as (empty, request), serving(image, BLOCKED) as (full, _):
        for daemon in (empty, full):
            client = daemon.client()
            (finished,) = client.runs.list().items
            client.runs.submit(request | HOLDER)
            waiting = client.runs.submit_batch([request] * 50).runs[0]
        full.stop()
        multiply(full, finished.id, stored, "run_00")
        multiply(full, waiting.id, queued, "run_01")
        os.sync()  # Or the daemon's first commit would wait for the copies to reach the disk.
        full.start()
        eventually(lambda: client.host.leases().items)
        assert client.host.status().queued["default"] >= queued
        times: defaultdict[tuple[str, Daemon], list[float]] = defaultdict(list)
        callers = {daemon: Caller(daemon) for daemon in (empty, full)}
        for _ in range(300):
            for daemon, caller in callers.items():
                times["Submit", daemon].append(caller.call("/v1/runs", request))
                times["Get", daemon].append(caller.call(f"/v1/runs/{caller.reply['id']}"))
                times["First page", daemon].append(caller.call("/v1/runs"))
                times["Finished page", daemon].append(caller.call("/v1/runs?state=finished&limit=1"))
    rows = []
    for name in ("Submit", "Get", "First page", "Finished page"):
        loaded, bare = p50(times[name, full]), p50(times[name, empty])
        detail = f"{loaded * 1000:.1f} ms and {bare * 1000:.1f} ms"
        rows.append(
            Row(
                f"{name}, {queued:,} queued and {stored:,} stored / empty",
                loaded / bare,
                at_most=2,
                detail=detail,
            )
        )
    return rows


def _in_a_row(count: int) -> list[Row]:
    with serving(pack(base="builtin:sh")) as (daemon, request):
        caller = Caller(daemon)

        def after(runs: int) -> dict[str, float]:
            for _ in range(runs):
                caller.call(WAIT, request)
            time.sleep(1)
            await_removals(daemon)
            return {
                "MB": round(leaks.memory_mb(daemon)),
                **leaks.holdings(daemon),
                **leaks.sandboxes(daemon),
            }

        before, later = after(count // 10), after(count)
    detail = ", ".join(f"{name} {before[name]} to {later[name]}" for name in before)
    growth = max(later[name] / max(1, before[name]) for name in before)
    return [Row(f"Largest growth over {count:,} runs in a row", growth, at_most=1.1, detail=detail)]


def measure(quick: bool) -> list[Row]:
    if quick:
        return _full_store(1000, 10_000) + _in_a_row(200)
    return _full_store(100_000, 1_000_000) + _in_a_row(10_000)
