import heapq
import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from pinfold.daemon.config import Config
from pinfold.protocols.limits import EXACT, Kind, Shape
from pinfold.protocols.problems import Problem
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.ledger import Ledger
from pinfold.scheduler.machine import PATIENCE_SECONDS, Scheduler
from pinfold.scheduler.policy import Policy, Pool, Share
from pinfold.scheduler.queue import MAX_LANES
from pinfold.scheduler.shapes import DEFAULT_SHAPES, named
from pinfold.scheduler.statistics import Load

BASIC, STANDARD, WHOLE = (named(DEFAULT_SHAPES, name) for name in ("basic", "standard", "standard-3"))
LITE = named(DEFAULT_SHAPES, "lite")
EVERYTHING = Pool("default", frozenset(Kind))
TWO_CORES = Policy(
    vcpu=2, memory_mb=8192, max_leases=16, max_leases_per_runner=16, pools=(EVERYTHING,), lease_seconds=1e9
)


class Host:
    """A scheduler whose runs end by themselves, on a simulated clock."""

    def __init__(self, **policy):
        self.scheduler = Scheduler(replace(TWO_CORES, **policy))
        self.now = 0.0
        self.started = {}
        self.order = []
        self.busy = Counter()
        self._seconds = {}
        self._endings = []
        self._numbers = itertools.count()

    def submit(self, tenant="a", count=1, seconds=1.0, kind=Kind.CHECK, runner="r", shape=BASIC, **more):
        for _ in range(count):
            run_id = f"{tenant}{next(self._numbers)}"
            self._seconds[run_id] = seconds() if callable(seconds) else seconds
            self.scheduler.enqueue(Ticket(run_id, tenant, kind, runner, shape, **more), self.now)
        return run_id

    def schedule(self):
        leases = self.scheduler.schedule(self.now)
        for lease in leases:
            run_id = lease.ticket.run_id
            self.started[run_id] = self.now
            self.order.append(run_id)
            self.busy[lease.ticket.tenant] += self._seconds[run_id]
            heapq.heappush(self._endings, (self.now + self._seconds[run_id], run_id))
        return [lease.ticket.run_id for lease in leases]

    def finish(self, count=1):
        self.schedule()
        for _ in range(count):
            self.now, run_id = heapq.heappop(self._endings)
            assert self.scheduler.release(run_id, self.now)
            self.schedule()

    def reason(self, run_id):
        return self.scheduler.waiting_for(run_id).code


def uneven(mean):
    generator = random.Random(1)
    return lambda: mean * generator.uniform(0.5, 1.5)


@pytest.mark.parametrize("max_leases", [1, 8])
@pytest.mark.parametrize("finished", [0, 300])
def test_a_second_tenant_takes_the_next_free_lease_after_a_thousand_queued(max_leases, finished):
    host = Host(max_leases=max_leases)
    host.scheduler.set_share("a", Share(weight=100))
    host.submit("a", 1000 + finished, uneven(1))
    host.finish(finished)
    late = host.submit("b")
    host.finish()
    assert host.order[-1] == late


@pytest.mark.parametrize("max_leases", [1, 2, 3, 8])
@pytest.mark.parametrize("seconds", [0.02, 1, 300])
def test_weights_of_three_to_one_give_shares_within_a_tenth(max_leases, seconds):
    host = Host(max_leases=max_leases)
    host.scheduler.set_share("a", Share(weight=3))
    host.submit("b", 400, uneven(seconds))
    host.submit("a", 400, uneven(seconds))
    host.finish(200)
    assert host.busy["a"] / host.busy["b"] == pytest.approx(3, rel=0.1)


def test_shares_are_of_time_held_and_not_of_runs_started():
    host = Host(max_leases=1)
    host.submit("a", 100, seconds=10)
    host.submit("b", 1000, seconds=1)
    host.finish(500)
    assert host.busy["a"] == pytest.approx(host.busy["b"], rel=0.1)


def test_each_tenant_is_measured_by_its_dominant_resource():
    host = Host(vcpu=9, memory_mb=18_000)
    host.submit("a", 900, shape=Shape("memory", 1, 4000, 1))
    host.submit("b", 900, shape=Shape("cpu", 3, 1000, 1))
    host.finish(500)
    assert host.busy["a"] * 4 / 18 == pytest.approx(host.busy["b"] * 3 / 9, rel=0.1)


def test_idle_capacity_is_lent_and_leaves_neither_debt_nor_credit():
    host = Host()
    host.submit("a", 8, seconds=500)
    assert len(host.schedule()) == 8
    host.finish(8)
    host.submit("b", 100)
    host.submit("a", 100)
    assert Counter(run_id[0] for run_id in host.schedule()) == {"a": 4, "b": 4}


def test_priority_orders_one_tenants_runs_across_shapes_and_runners():
    host = Host(max_leases=1)
    low = host.submit(priority=-1)
    first, second = host.submit(runner="x"), host.submit(shape=STANDARD)
    high = host.submit(priority=5)
    host.finish(3)
    assert host.order == [high, first, second, low]


def test_priority_gains_nothing_against_another_tenant():
    host = Host(max_leases=1)
    host.submit("a", 10, priority=100)
    host.submit("b", 10)
    host.finish(9)
    assert host.busy["a"] == host.busy["b"]


def test_others_pass_a_head_that_waits_on_its_own_runner():
    host = Host(max_leases_per_runner=1)
    blocked = host.submit(count=50, runner="busy")
    other = host.submit(runner="idle")
    assert host.schedule() == ["a0", other]
    assert host.reason(blocked) == "runner_leases"


def test_small_runs_pass_a_large_one_at_first():
    host = Host()
    host.submit(seconds=100)
    host.schedule()
    large, small = host.submit(shape=WHOLE), host.submit()
    assert host.schedule() == [small]
    assert host.reason(large) == "memory"


@pytest.mark.parametrize("owner", ["a", "b"])
def test_a_large_run_among_endless_small_ones_starts_in_bounded_time(owner):
    host = Host()
    host.submit("a", 8, uneven(1))
    host.schedule()
    large = host.submit(owner, shape=WHOLE)
    host.submit("a", 1000, uneven(1))
    host.submit("c", 1000, uneven(1))
    host.finish(200)
    longest = 1.5
    assert host.started[large] <= PATIENCE_SECONDS + 4 * longest


def test_a_sleeper_and_a_large_ticket_do_not_stop_other_tenants():
    host = Host()
    host.submit("a", seconds=600)
    host.schedule()
    large = host.submit("a", shape=WHOLE)
    own = host.submit("a", 100)
    host.submit("b", 500)
    host.finish(400)
    assert host.now < 100
    assert host.scheduler.statistics().reserved_for == large
    assert host.scheduler.waiting_for(own) is not None


def test_a_held_back_run_says_so_and_starts_when_the_large_one_is_withdrawn():
    host = Host()
    host.submit("a", seconds=600)
    host.schedule()
    large = host.submit("b", shape=WHOLE)
    host.submit("a", seconds=PATIENCE_SECONDS)
    host.finish()
    small = host.submit("a")
    assert host.schedule() == []
    assert host.reason(small) == "reservation"
    assert host.scheduler.withdraw(large)
    assert host.schedule() == [small]


def test_a_large_run_that_waits_on_a_session_holds_nothing_back():
    host = Host()
    host.submit("a", kind=Kind.SESSION, seconds=9000)
    host.schedule()
    host.submit("b", shape=WHOLE)
    host.submit("a", 200)
    host.finish(200)
    assert host.now < 100


@pytest.mark.parametrize("kind", [Kind.SESSION, Kind.SANDBOX, Kind.BUILD])
@pytest.mark.parametrize(
    "policy",
    [{}, {"max_leases": 2}, {"max_leases_per_runner": 3}, {"pools": (replace(EVERYTHING, max_leases=4),)}],
)
def test_long_lived_holders_leave_room_for_a_short_run(kind, policy):
    host = Host(**policy)
    host.submit("a", 50, kind=kind)
    assert host.schedule()
    short = host.submit("b")
    assert host.schedule() == [short]


@pytest.mark.parametrize("policy", [{}, {"max_leases": 1, "max_leases_per_runner": 1}])
def test_a_session_and_a_build_can_each_run_on_the_smallest_host(policy):
    host = Host(**policy)
    runs = [host.submit(kind=kind, shape=WHOLE) for kind in (Kind.SESSION, Kind.BUILD, Kind.CHECK)]
    host.finish(3)
    assert host.order == runs


def test_a_pool_only_for_builds_fills_to_its_cap():
    host = Host(pools=(Pool("builders", frozenset({Kind.BUILD}), max_leases=2),))
    last = host.submit(count=3, kind=Kind.BUILD)
    assert len(host.schedule()) == 2
    assert host.reason(last) == "pool_leases"


def test_a_ticket_with_no_pool_says_why_and_starts_when_one_appears():
    private = Pool("builders", frozenset({Kind.BUILD}), tenants=frozenset({"someone-else"}))
    host = Host(pools=(private,))
    build = host.submit(kind=Kind.BUILD, pool="builders")
    assert host.schedule() == []
    closed = host.scheduler.waiting_for(build)
    assert closed.code == "no_pool"
    host.scheduler.set_policy(TWO_CORES)
    assert host.schedule() == []
    assert host.scheduler.waiting_for(build) == closed, "a closed pool looks like a missing one"
    host.scheduler.set_policy(replace(TWO_CORES, pools=(EVERYTHING, replace(private, tenants=None))))
    assert [lease.pool for lease in host.scheduler.schedule(0)] == ["builders"]


def test_a_shape_that_can_never_fit_is_refused():
    scheduler = Scheduler(TWO_CORES)
    scheduler.check_fits(WHOLE)
    with pytest.raises(Problem, match=r"standard-4 needs 4 vCPU .* host has 2 vCPU"):
        scheduler.check_fits(named(DEFAULT_SHAPES, "standard-4"))


@pytest.mark.parametrize("moment", [9.999, 10, 10.001])
@pytest.mark.parametrize("renew_first", [True, False])
def test_when_renewal_races_expiry_exactly_one_wins(moment, renew_first):
    host = Host(lease_seconds=10)
    run_id = host.submit()
    host.schedule()
    steps = [lambda: host.scheduler.renew(run_id, moment), lambda: bool(host.scheduler.expire(moment))]
    assert sorted(step() for step in (steps if renew_first else steps[::-1])) == [False, True]


def test_an_overdue_holder_cannot_release_and_the_run_can_be_queued_again():
    host = Host(lease_seconds=10)
    run_id = host.submit()
    host.schedule()
    assert not host.scheduler.release(run_id, 10)
    [lease] = host.scheduler.expire(10)
    host.scheduler.enqueue(lease.ticket, 10)
    assert [again.expires_at for again in host.scheduler.schedule(10)] == [20]


def test_a_run_cannot_be_queued_twice():
    host = Host()
    with pytest.raises(ValueError, match="already"):
        host.scheduler.enqueue(Ticket(host.submit(), "a", Kind.CHECK, "r", BASIC), 0)


def test_statistics_count_by_pool_runner_and_tenant():
    host = Host()
    host.scheduler.set_share("a", Share(max_leases=2))
    last = host.submit("a", 5, runner="x")
    host.submit("b", runner="y")
    host.schedule()
    seen = host.scheduler.statistics()
    assert host.reason(last) == "tenant_leases"
    assert (seen.used.vcpu, seen.used.memory_mb, seen.used.leases, seen.queued) == (0.75, 3072, 3, 3)
    assert seen.pools == {"default": Load(3, 3)}
    assert seen.runners == {"x": Load(2, 3), "y": Load(1, 0)}
    assert seen.tenants == {"a": Load(2, 3), "b": Load(1, 0)}


def exact(memory_mb, vcpu=0.01):
    return Shape(EXACT, vcpu, memory_mb, 100)


@pytest.mark.parametrize("pool_at_first", [EVERYTHING, Pool("default", frozenset())])
def test_a_decision_looks_at_few_of_many_distinct_sizes(monkeypatch, pool_at_first):
    host = Host(pools=(pool_at_first,))
    for number in range(2000):
        host.submit(shape=exact(4100 + number))
    host.scheduler.set_policy(replace(TWO_CORES, max_leases=15))
    looks, look = [], Ledger.runner_has_room
    monkeypatch.setattr(Ledger, "runner_has_room", lambda *given: looks.append(1) or look(*given))
    host.finish(10)
    assert host.order == [f"a{number}" for number in range(11)]
    assert len(looks) < 11 * 6 * MAX_LANES


def test_sizes_that_share_a_lane_keep_priority_and_arrival():
    host = Host(max_leases=1)
    runs = [host.submit(shape=exact(100 + number * 7 % 50), runner="xy"[number % 2]) for number in range(100)]
    urgent = host.submit(shape=exact(999), priority=1)
    assert host.scheduler.withdraw(runs.pop(70))
    host.finish(100)
    assert host.order == [urgent, *runs]


def test_a_small_size_waits_behind_a_blocked_one_only_while_every_lane_is_taken():
    host = Host()
    host.submit(kind=Kind.SESSION, shape=exact(5000))
    host.schedule()
    blocked = [host.submit(shape=exact(4000 + number)) for number in range(MAX_LANES + 1)]
    small = host.submit(shape=exact(64))
    of_a_shape, of_another = host.submit(), host.submit("b", shape=exact(64))
    assert set(host.schedule()) == {of_a_shape, of_another}
    assert (host.reason(blocked[-1]), host.reason(small)) == ("memory", "order")
    for run_id in blocked[:2]:
        host.scheduler.withdraw(run_id)
    assert host.schedule() == [small]


def test_sizes_that_the_host_has_shrunk_below_block_nobody():
    host = Host()
    large = [host.submit(shape=exact(5000 + number)) for number in range(3 * MAX_LANES)]
    small = host.submit(shape=exact(64))
    host.scheduler.set_policy(replace(TWO_CORES, memory_mb=4096))
    assert host.schedule() == [small]
    assert {host.reason(run_id) for run_id in large} == {"shape_too_large"}


@pytest.mark.parametrize(("timeout", "started"), [(600, 8), (601, 6)])
def test_long_commands_leave_a_quarter_of_the_host_to_short_runs(timeout, started):
    host = Host()
    last = host.submit(count=9, kind=Kind.COMMAND, timeout_seconds=timeout)
    assert len(host.schedule()) == started
    assert host.reason(last) == ("memory" if started == 8 else "long_lived_share")
    short = host.submit(kind=Kind.COMMAND, timeout_seconds=5)
    assert host.schedule() == ([] if started == 8 else [short])


def configured(**settings):
    """Two cores and 16 GB, under that `[scheduler]`."""
    host = Host()
    policy = Config.model_validate({"scheduler": settings}).policy(2, 16384)
    host.scheduler.set_policy(replace(policy, pools=(EVERYTHING,), lease_seconds=1e9))
    return host


@pytest.mark.parametrize("kind", [Kind.SESSION, Kind.SANDBOX])
@pytest.mark.parametrize(
    ("settings", "started", "reason"),
    [
        ({}, 48, "long_lived_share"),
        ({"max_interactive_leases": 20}, 20, "interactive_leases"),
        ({"max_leases": 16}, 12, "long_lived_share"),
        ({"max_leases_per_runner": 8}, 7, "runner_leases"),
    ],
)
def test_only_memory_and_caps_that_were_set_bound_interactive_runs(kind, settings, started, reason):
    host = configured(**settings)
    last = host.submit(count=60, kind=kind, shape=LITE)
    assert (len(host.schedule()), host.reason(last)) == (started, reason)
    both_cores = host.submit(shape=exact(4096, vcpu=2))
    assert host.schedule() == [both_cores]


def test_a_tenants_cap_counts_its_sandboxes():
    host = configured()
    host.scheduler.set_share("a", Share(max_leases=3))
    last = host.submit(count=4, kind=Kind.SANDBOX, shape=LITE)
    assert (len(host.schedule()), host.reason(last)) == (3, "tenant_leases")


def test_the_default_caps_count_short_runs_alone_and_a_sandbox_starts_when_they_are_reached():
    host = configured()
    host.submit(count=20, kind=Kind.SANDBOX, shape=LITE)
    of_the_image = host.submit(count=9, shape=LITE)
    assert (len(host.schedule()), host.reason(of_the_image)) == (28, "runner_leases")
    host.submit(count=8, shape=LITE, runner="x")
    of_another = host.submit(shape=LITE, runner="y")
    assert (len(host.schedule()), host.reason(of_another)) == (8, "host_leases")
    sandbox = host.submit(kind=Kind.SANDBOX, shape=LITE)
    assert host.schedule() == [sandbox]
    seen = host.scheduler.statistics()
    assert (seen.used.leases, seen.capacity.leases, seen.used.vcpu) == (37, 37, 1)


def test_a_build_of_every_core_starts_beside_sandboxes_and_they_beside_it():
    host = configured()
    runs = [host.submit(kind=Kind.SANDBOX), host.submit(kind=Kind.BUILD, shape=WHOLE)]
    runs.append(host.submit(kind=Kind.SANDBOX))
    assert host.schedule() == runs


@pytest.mark.parametrize(("memory_mb", "held_back"), [(1024, False), (15360, True)])
def test_a_reservation_holds_a_sandbox_back_only_for_memory(memory_mb, held_back):
    host = configured()
    host.submit("a", seconds=600)
    host.schedule()
    large = host.submit("b", shape=exact(memory_mb, vcpu=2))
    host.submit("a", seconds=PATIENCE_SECONDS)
    host.finish()
    assert host.scheduler.statistics().reserved_for == large
    sandbox = host.submit("a", kind=Kind.SANDBOX)
    assert host.schedule() == ([] if held_back else [sandbox])


def test_sandboxes_cost_their_tenant_its_share_of_memory_and_no_more():
    host = configured()
    host.submit("a", 16, seconds=1e6, kind=Kind.SANDBOX, shape=LITE)
    host.schedule()
    host.busy.clear()
    for tenant in "ab":
        host.submit(tenant, 1000, shape=exact(8, vcpu=0.25))
    host.finish(500)
    assert host.busy["a"] == pytest.approx(host.busy["b"], rel=0.1)
