"""The cost of one scheduling decision, with a short queue and a long one, and with few workers and many."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from bench.report import Row, p50
from pinfold.daemon.config import Config
from pinfold.protocols.limits import EXACT, Kind, Shape
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.scheduler.policy import Host, Policy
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


def _fleet(workers: int) -> Policy:
    """Of three sizes, and every other one trusted, with the caps that the daemon gives so many."""
    hosts = tuple(
        Host(f"worker{n}", 8 + n % 3 * 4, 32768 + n % 3 * 16384, trusted=n % 2 == 0) for n in range(workers)
    )
    one = Config().policy(sum(host.vcpu for host in hosts), sum(host.memory_mb for host in hosts))
    return replace(
        one,
        workers=hosts,
        max_leases_per_worker=one.max_leases,
        max_leases=one.max_leases * workers,
        max_leases_per_runner=one.max_leases_per_runner * workers,
    )


def _placements(workers: int, shape: Callable[[int], Shape]) -> Iterator[float]:
    """The fleet is full and 1,000 runs wait. Each turn any one run ends, and the queue is topped up."""
    scheduler, chance = Scheduler(_fleet(workers)), random.Random(0)
    tickets = (
        Ticket(
            f"run{n}",
            f"tenant{n % 10}",
            Kind.CHECK,
            f"runner{n % 7}",
            shape(n),
            n % 11,
            needs_trust=n % 50 == 0,
        )
        for n in itertools.count()
    )
    for ticket in itertools.islice(tickets, 1000):
        scheduler.enqueue(ticket, 0)
    held = []
    while granted := scheduler.schedule(0):
        held += granted
        for ticket in itertools.islice(tickets, len(granted)):
            scheduler.enqueue(ticket, 0)
    for turn in itertools.count():
        ending, began, now = held.pop(chance.randrange(len(held))), time.perf_counter(), turn / 1000
        scheduler.release(ending.ticket.run_id, now)
        held += (granted := scheduler.schedule(now))
        for ticket in itertools.islice(tickets, len(granted)):
            scheduler.enqueue(ticket, now)
        yield time.perf_counter() - began


def _compare_fleets(name: str, shape: Callable[[int], Shape], turns: int) -> Row:
    pairs = itertools.islice(zip(_placements(2, shape), _placements(200, shape), strict=True), turns)
    few, many = map(p50, zip(*pairs, strict=True))
    return Row(name, many / few, at_most=2, detail=f"{many * 1e6:.0f} µs and {few * 1e6:.0f} µs")


def measure(quick: bool) -> list[Row]:
    turns = 500 if quick else 5000
    return [
        _compare("A decision at 100,000 queued / at 1,000", _one_of_three, turns),
        _compare("The same, with an exact size for each run", _its_own, turns),
        _compare("The first, with 5,000 idle sandboxes too", _one_of_three, turns, idle=5000),
        _compare_fleets("A decision with 200 workers / with 2", _one_of_three, turns),
        _compare_fleets("With 200 workers and an exact size for each run", _its_own, turns // 5),
    ]
