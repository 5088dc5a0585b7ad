"""Placement on many workers."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from pinfold.protocols.limits import EXACT, Kind, Shape
from pinfold.protocols.placement import Availability
from pinfold.protocols.problems import Problem
from pinfold.scheduler.leases import Ticket, Wait
from pinfold.scheduler.machine import PATIENCE_SECONDS, Scheduler
from pinfold.scheduler.policy import Host, Policy, Pool, Share
from pinfold.scheduler.ranking import Ranking
from pinfold.scheduler.shapes import DEFAULT_SHAPES, named

BASIC, WHOLE = named(DEFAULT_SHAPES, "basic"), named(DEFAULT_SHAPES, "standard-3")
POOLS = (
    Pool("default", frozenset(Kind) - {Kind.BUILD}),
    Pool("builders", frozenset({Kind.BUILD}), frozenset({"a"})),
)


def host(name, pools=("default",), **more):
    return Host(name, **{"vcpu": 2, "memory_mb": 8192, "pools": frozenset(pools), **more})


def policy(*hosts, **more):
    whole = sum(h.vcpu for h in hosts), sum(h.memory_mb for h in hosts)
    return replace(Policy(*whole, 1000, 1000, POOLS, 1e9, workers=hosts), **more)


class Fleet:
    def __init__(self, *hosts, **more):
        self.scheduler, self.now, self._numbers = Scheduler(policy(*hosts, **more)), 0, itertools.count()

    def queue(self, tenant="a", kind=Kind.CHECK, runner="r", shape=BASIC, **more):
        ticket = Ticket(f"run{next(self._numbers)}", tenant, kind, runner, shape, **more)
        self.scheduler.enqueue(ticket, self.now)
        return ticket.run_id

    def schedule(self):
        return {lease.ticket.run_id: lease.worker for lease in self.scheduler.schedule(self.now)}

    def start(self, **fields):
        """Its worker, or why it waits."""
        self.last = self.queue(**fields)
        return self.schedule().get(self.last) or self.scheduler.waiting_for(self.last).code

    def visit(self, **fields):
        worker = self.start(**fields)
        assert self.scheduler.release(self.last, self.now)
        return worker


def test_a_ranking_agrees_with_a_walk_over_the_workers():
    chance = random.Random(0)
    amounts = {1 << n: chance.randrange(-2, 6) for n in range(9)}
    ranking = Ranking(amounts)
    for _ in range(500):
        bit, among, least = chance.choice(list(amounts)), chance.randrange(1, 512), chance.randrange(-3, 8)
        amounts[bit] = chance.randrange(-2, 6)
        ranking.change(bit, amounts[bit])
        chosen = {bit: amount for bit, amount in amounts.items() if bit & among}
        assert ranking.at_least(least) == sum(bit for bit in amounts if amounts[bit] >= least)
        for found, pick in ((ranking.lowest(among), min), (ranking.highest(among), max)):
            assert found == sum(bit for bit in chosen if chosen[bit] == pick(chosen.values()))


def test_a_run_needs_its_room_on_one_worker():
    fleet = Fleet(host("x"), host("y"))
    assert [fleet.start(worker=name) for name in "xy"] == ["x", "y"]
    assert fleet.start(shape=WHOLE) == "memory"
    with pytest.raises(Problem, match="largest worker for it has 2 vCPU and 8192 MB"):
        fleet.scheduler.check_fits(named(DEFAULT_SHAPES, "standard-4"))


def test_a_worker_of_unknown_size_may_yet_take_any_shape():
    fleet = Fleet(host("x"), host("y", vcpu=0, memory_mb=0, availability=Availability.AWAY))
    fleet.scheduler.check_fits(large := named(DEFAULT_SHAPES, "standard-4"))
    assert fleet.start(shape=large) == "no_worker"
    fleet.scheduler.set_policy(policy(host("x"), host("y")))
    assert fleet.scheduler.waiting_for(fleet.last).code == "shape_too_large"


def test_leases_are_counted_for_each_worker_and_for_the_fleet():
    fleet = Fleet(host("x"), host("y"), max_leases_per_worker=2, max_leases=5)
    assert [fleet.start() for _ in range(5)] == ["x", "x", "y", "y", "worker_leases"]
    fleet.scheduler.set_policy(policy(*map(host, "xyz"), max_leases_per_worker=2, max_leases=5))
    assert (fleet.schedule(), fleet.start()) == ({"run4": "z"}, "host_leases")


def test_a_worker_takes_only_its_pools_kinds_and_tenants():
    fleet = Fleet(host("x"), host("builder", ["builders"]))
    assert (fleet.start(kind=Kind.BUILD), fleet.start(kind=Kind.BUILD, tenant="b")) == ("builder", "no_pool")
    assert [fleet.start(worker="builder", pinned=True) for _ in range(9)] == ["x"] * 8 + ["memory"]


@pytest.mark.parametrize("state", [None, *sorted(set(Availability) - {Availability.READY})])
def test_a_build_stays_pending_until_its_pool_has_a_worker_ready(state):
    builder = host("builder", ["builders"])
    fleet = Fleet(host("x"), *([replace(builder, availability=state)] if state else []))
    assert fleet.start(kind=Kind.BUILD) == "no_worker"
    assert fleet.scheduler.statistics().pools["builders"].queued == 1
    fleet.scheduler.set_policy(policy(host("x"), builder))
    assert fleet.schedule() == {fleet.last: "builder"}


def test_work_that_needs_trust_waits_for_a_trusted_worker_and_holds_up_no_other():
    plain, trusted = host("x", trusted=False), host("y", availability=Availability.AWAY)
    for hosts in ([plain], [plain, trusted]):
        fleet = Fleet(*hosts)
        assert (fleet.start(needs_trust=True, worker="x", pinned=True), fleet.start()) == (
            "trusted_worker",
            "x",
        )


def test_a_spare_is_preferred_then_a_cache_then_the_image():
    fleet, lite = Fleet(*map(host, "wxyz")), named(DEFAULT_SHAPES, "lite")
    assert fleet.visit(worker="x", tenant="b") == fleet.visit(tenant="c") == "x"
    assert fleet.visit(worker="y", shape=lite) == "y"
    assert fleet.visit() == "y"
    assert fleet.visit(worker="z") == fleet.visit() == "z"
    assert fleet.visit(runner="another") == "w"


def test_a_new_worker_inherits_nothing_from_one_that_has_gone():
    fleet = Fleet(host("x"), host("y"))
    fleet.visit(worker="y")
    fleet.scheduler.set_policy(policy(host("x"), host("z")))
    assert fleet.visit() == "x"


def test_a_pinned_run_waits_for_its_worker_only_while_that_is_ready():
    fleet = Fleet(host("x"), host("y"))
    assert fleet.start(shape=WHOLE) == "x"
    assert (fleet.start(worker="x"), fleet.start(worker="x", pinned=True)) == ("y", "memory")
    fleet.scheduler.set_policy(policy(host("x", availability=Availability.DRAINING), host("y")))
    assert fleet.schedule() == {fleet.last: "y"}


def test_a_ticket_that_a_worker_failed_goes_first_and_keeps_its_place_when_it_forgives():
    fleet = Fleet(host("x"), host("y"))
    assert fleet.start(shape=WHOLE, worker="y") == "y"
    assert fleet.start(shape=WHOLE, avoid=frozenset("x")) == "memory"
    fleet.scheduler.withdraw(fleet.last)
    fleet.queue(shape=WHOLE)
    fleet.scheduler.forgive(failed := fleet.queue(shape=WHOLE, avoid=frozenset("x")))
    assert fleet.schedule() == {failed: "x"}


def test_small_runs_fill_one_worker_and_leave_another_whole():
    fleet = Fleet(*map(host, "xyz"))
    assert Counter(fleet.start(runner=f"r{n}") for n in range(11)) == {"x": 8, "y": 3}
    assert fleet.start(shape=WHOLE) == "z"


def test_a_sandbox_keeps_off_the_one_large_worker_even_if_that_has_its_image():
    fleet = Fleet(host("large", vcpu=8, memory_mb=32768), host("small"))
    assert fleet.visit(worker="large") == "large"
    assert [fleet.start(kind=Kind.SANDBOX) for _ in range(7)] == ["small"] * 6 + ["large"]


def test_one_worker_is_cleared_for_a_large_run_while_the_others_go_on():
    fleet = Fleet(host("x"), host("y"))
    for _ in range(16):
        fleet.queue()
    held, large, on_others = fleet.schedule(), fleet.queue("b", shape=WHOLE), 0
    while large not in held:
        assert fleet.now < 30 * PATIENCE_SECONDS
        fleet.now += 1
        # In turn from each, so that neither would empty by itself.
        ending = next((run for run in held if held[run] == "xy"[fleet.now % 2]), next(iter(held)))
        assert fleet.scheduler.release(ending, fleet.now)
        del held[ending]
        fleet.queue()
        held |= (granted := fleet.schedule())
        on_others += bool(fleet.scheduler.statistics().reserved_for and granted)
    assert on_others >= 5


def test_shares_are_of_the_whole_fleet():
    fleet = Fleet(*map(host, "xyz"))
    fleet.scheduler.set_share("a", Share(weight=2))
    tenants = {fleet.queue(tenant): tenant for tenant in "ab" for _ in range(50)}
    assert Counter(map(tenants.get, fleet.schedule())) == {"a": 16, "b": 8}


def test_a_pause_on_one_worker_is_only_there_and_only_for_its_tenant():
    fleet = Fleet(host("x"), host("y"))
    fleet.scheduler.pause("a", Wait("host", "No."), "x")
    assert (fleet.start(worker="x"), fleet.start(worker="x", tenant="b")) == ("y", "x")
    fleet.scheduler.pause(None, Wait("host", "No."), "y")
    assert fleet.start() == "host"
    fleet.scheduler.pause("a", None, "x")
    assert fleet.schedule() == {fleet.last: "x"}


@pytest.mark.parametrize("seed", range(12))
def test_in_a_random_history_no_worker_is_overfilled_or_misused_and_no_run_waits_needlessly(seed):
    def new_hosts():
        return [
            host(
                name,
                pick([["default"], ["default", "builders"], ["builders"]]),
                vcpu=pick([1, 2, 4]),
                memory_mb=pick([4096, 8192, 16384]),
                trusted=pick([True, False]),
                availability=pick([Availability.READY] * 6 + list(Availability)),
            )
            for name in chance.sample("uvwxyz", pick([2, 4, 5]))
        ]

    def amounts(tickets):
        cpu = sum(t.shape.vcpu for t in tickets if not t.interactive)
        return cpu, sum(t.shape.memory_mb for t in tickets), len(tickets)

    def takes(worker, ticket):
        there = [lease.ticket for lease in held.values() if lease.worker == worker.name]
        most, own = (worker.vcpu, worker.memory_mb, 4), amounts([ticket])
        long = zip(own, amounts([t for t in there if t.long_lived]), most, strict=True)
        return (
            worker.availability is Availability.READY
            and any(pool.name in worker.pools and pool.takes(ticket.tenant, ticket.kind) for pool in POOLS)
            and worker.trusted >= ticket.needs_trust
            and ticket.shape.vcpu <= worker.vcpu
            and all(not a or a + b <= cap for a, b, cap in zip(own, amounts(there), most, strict=True))
            and (not ticket.long_lived or all(not a or not b or a + b <= cap * 0.75 for a, b, cap in long))
        )

    chance = random.Random(seed)
    pick, hosts, queue, held = chance.choice, [], {}, {}
    scheduler = Scheduler(policy())
    for now in range(150):
        if now % 25 == 0:
            scheduler.set_policy(policy(*(hosts := new_hosts()), max_leases_per_worker=4))
        shape = pick([*DEFAULT_SHAPES, Shape(EXACT, pick([0.125, 1.5]), chance.randrange(8, 5000), 1)])
        ticket = Ticket(
            f"run{now}", pick("abc"), pick(list(Kind)), pick("rs"), shape, needs_trust=now % 4 == 0
        )
        scheduler.enqueue(queue.setdefault(ticket.run_id, ticket), now)
        if held and chance.random() < 0.5:
            assert scheduler.release(held.pop(pick(list(held))).ticket.run_id, now)
        for lease in scheduler.schedule(now):
            [worker] = [each for each in hosts if each.name == lease.worker]
            assert takes(worker, queue.pop(lease.ticket.run_id))
            assert lease.pool in worker.pools
            held[lease.ticket.run_id] = lease
        for ticket in queue.values():
            is_held_back = scheduler.waiting_for(ticket.run_id).code in ("reservation", "order")
            assert is_held_back == any(takes(worker, ticket) for worker in hosts)
        used = {name: load.used.leases for name, load in scheduler.statistics().workers.items()}
        assert +Counter(used) == Counter(lease.worker for lease in held.values())
