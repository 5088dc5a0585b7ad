"""The cost of one scheduling decision, with a short queue and a long one."""

import itertools
import time
from collections.abc import Iterator

from bench.report import Row, p50
from pinfold.daemon.config import Config
from pinfold.protocols.limits import Kind
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.scheduler.shapes import DEFAULT_SHAPES


def _decisions(queued: int) -> Iterator[float]:
    """Ten tenants, seven runners, three shapes. Each turn one run ends, one arrives, and the scheduler decides."""
    scheduler = Scheduler(Config().policy(vcpu=8, memory_mb=65536))
    tickets = (
        Ticket(f"run{n}", f"tenant{n % 10}", Kind.CHECK, f"runner{n % 7}", DEFAULT_SHAPES[n % 3], n % 11)
        for n in itertools.count()
    )
    for ticket in itertools.islice(tickets, queued):
        scheduler.enqueue(ticket, 0)
    held = scheduler.schedule(0)
    for turn, ticket in enumerate(tickets):
        began, now = time.perf_counter(), turn / 1000
        scheduler.release(held.pop(0).ticket.run_id, now)
        scheduler.enqueue(ticket, now)
        held += scheduler.schedule(now)
        yield time.perf_counter() - began


def measure(quick: bool) -> list[Row]:
    pairs = itertools.islice(zip(_decisions(1000), _decisions(100_000), strict=True), 500 if quick else 5000)
    short, long = map(p50, zip(*pairs, strict=True))
    detail = f"{long * 1e6:.0f} µs and {short * 1e6:.0f} µs"
    return [Row("A decision at 100,000 queued / at 1,000", long / short, at_most=2, detail=detail)]
