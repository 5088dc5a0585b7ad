"""The cost of one scheduling decision, with a short queue and a long one."""

import itertools
import time
from collections.abc import Callable, Iterator

from bench.report import Row, p50
from pinfold.daemon.config import Config
from pinfold.protocols.limits import EXACT, Kind, Shape
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.scheduler.shapes import DEFAULT_SHAPES


def _one_of_three(number: int) -> Shape:
    return DEFAULT_SHAPES[number % 3]


def _its_own(number: int) -> Shape:
    """No two of the first million are alike."""
    return Shape(EXACT, (1 + number % 199) / 100, 8 + number * 37 % 8191, 1000)


def _decisions(queued: int, shape: Callable[[int], Shape], idle: int = 0) -> Iterator[float]:
    """Ten tenants and seven runners. Each turn one run ends, one arrives, and the scheduler decides."""
    scheduler = Scheduler(Config().policy(vcpu=8, memory_mb=65536 + idle * 256))
    for n in range(idle):
        sandbox = Ticket(f"idle{n}", f"tenant{n % 10}", Kind.SANDBOX, f"runner{n % 7}", DEFAULT_SHAPES[0])
        scheduler.adopt(sandbox, "default", 0)
    tickets = (
        Ticket(f"run{n}", f"tenant{n % 10}", Kind.CHECK, f"runner{n % 7}", shape(n), n % 11)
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


def _compare(name: str, shape: Callable[[int], Shape], turns: int, idle: int = 0) -> Row:
    pairs = itertools.islice(
        zip(_decisions(1000, shape), _decisions(100_000, shape, idle), strict=True), turns
    )
    short, long = map(p50, zip(*pairs, strict=True))
    return Row(name, long / short, at_most=2, detail=f"{long * 1e6:.0f} µs and {short * 1e6:.0f} µs")


def measure(quick: bool) -> list[Row]:
    turns = 500 if quick else 5000
    return [
        _compare("A decision at 100,000 queued / at 1,000", _one_of_three, turns),
        _compare("The same, with an exact size for each run", _its_own, turns),
        _compare("The first, with 5,000 idle sandboxes too", _one_of_three, turns, idle=5000),
    ]
