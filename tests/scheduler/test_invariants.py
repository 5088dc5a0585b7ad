"""Random histories, checked against a model that recounts everything from plain lists."""

import itertools
from dataclasses import replace

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pinfold.protocols.limits import EXACT, Kind, Shape
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.scheduler.policy import Policy, Pool, Share
from pinfold.scheduler.queue import MAX_LANES
from pinfold.scheduler.shapes import DEFAULT_SHAPES

TENANTS = ["tenant-a", "tenant-b", "tenant-c"]
IDLE = {Kind.SESSION, Kind.SANDBOX}
LONG = {*IDLE, Kind.BUILD}
tenants = st.sampled_from(TENANTS)
caps = st.none() | st.integers(1, 4)


def is_long(ticket):
    return ticket.kind in LONG or (ticket.kind is Kind.COMMAND and ticket.timeout_seconds == 601)


def pools(name):
    kinds = st.just(frozenset(Kind)) | st.frozensets(st.sampled_from(Kind))
    return st.builds(Pool, st.just(name), kinds, st.none() | st.frozensets(tenants), caps)


policies = st.builds(
    Policy,
    vcpu=st.sampled_from([2, 1, 4]),
    memory_mb=st.sampled_from([8192, 4096, 16384]),
    max_leases=st.sampled_from([16, 1, 2, 5]),
    max_leases_per_runner=st.sampled_from([8, 1, 3]),
    pools=st.tuples(pools("p"), pools("q")),
    lease_seconds=st.sampled_from([1000, 10]),
    max_interactive_leases=caps,
    host_counts_interactive=st.booleans(),
    runner_counts_interactive=st.booleans(),
)
tickets = st.builds(
    Ticket,
    run_id=st.just(""),
    tenant=tenants,
    kind=st.sampled_from([Kind.CHECK, Kind.SANDBOX]) | st.sampled_from(Kind),
    runner=st.sampled_from("xyz"),
    shape=st.sampled_from([DEFAULT_SHAPES[1], DEFAULT_SHAPES[4], *DEFAULT_SHAPES]),
    priority=st.integers(0, 2),
    pool=st.sampled_from([None, None, None, "q", "missing"]),
    timeout_seconds=st.sampled_from([600, 601]),
)


class Histories(RuleBasedStateMachine):
    @initialize(policy=policies)
    def begin(self, policy):
        self.scheduler, self.policy = Scheduler(policy), policy
        self.now, self.numbers = 0.0, itertools.count()
        self.queue, self.leases, self.caps = {}, {}, {}

    def amounts(self, tickets):
        busy = [ticket for ticket in tickets if ticket.kind not in IDLE]
        return (
            len(tickets if self.policy.host_counts_interactive else busy),
            sum(ticket.shape.vcpu for ticket in busy),
            sum(ticket.shape.memory_mb for ticket in tickets),
        )

    def fits(self, ticket, others, fraction=1):
        most = (self.policy.max_leases, self.policy.vcpu, self.policy.memory_mb)
        parts = zip(self.amounts([ticket]), self.amounts(others), most, strict=True)
        return all(
            not own or (fraction < 1 and not used) or own + used <= cap * fraction for own, used, cap in parts
        )

    def allowed(self, ticket, pool):
        held = list(self.leases.values())
        long = [lease for lease in held if is_long(lease.ticket)]

        def under(cap, counts, keep_one):
            if cap is None:
                return True
            if keep_one and is_long(ticket) and sum(map(counts, long)) >= max(1, cap - 1):
                return False
            return sum(map(counts, held)) < cap

        def on_runner(other):
            counted = self.policy.runner_counts_interactive or other.kind not in IDLE
            return counted and other.runner == ticket.runner

        runner_cap = self.policy.max_leases_per_runner if on_runner(ticket) else None
        idle_cap = self.policy.max_interactive_leases if ticket.kind in IDLE else None
        return (
            ticket.pool in (None, pool.name)
            and ticket.kind in pool.kinds
            and (pool.tenants is None or ticket.tenant in pool.tenants)
            and ticket.shape.vcpu <= self.policy.vcpu
            and self.fits(ticket, [lease.ticket for lease in held])
            and (not is_long(ticket) or self.fits(ticket, [lease.ticket for lease in long], 0.75))
            and under(idle_cap, lambda lease: lease.ticket.kind in IDLE, False)
            and under(pool.max_leases, lambda lease: lease.pool == pool.name, pool.kinds - LONG)
            and under(runner_cap, lambda lease: on_runner(lease.ticket), True)
            and under(self.caps.get(ticket.tenant), lambda x: x.ticket.tenant == ticket.tenant, False)
        )

    def runnable(self, ticket):
        return any(self.allowed(ticket, pool) for pool in self.policy.pools)

    @rule(batch=st.lists(tickets, min_size=1, max_size=6), then_schedule=st.booleans())
    def enqueue(self, batch, then_schedule):
        for template in batch:
            ticket = replace(template, run_id=f"run{next(self.numbers)}")
            self.scheduler.enqueue(ticket, self.now)
            self.queue[ticket.run_id] = ticket
        if then_schedule:
            self.schedule(0)

    @rule(template=tickets, step=st.sampled_from([400, -400, 1]))
    def enqueue_many_sizes(self, template, step):
        sizes = [Shape(EXACT, 0.125, (number * step) % 9000 + 8, 1) for number in range(MAX_LANES + 4)]
        self.enqueue([replace(template, shape=size) for size in sizes], then_schedule=True)

    @rule(seconds=st.sampled_from([3, 0, 0.5, 10]))
    def schedule(self, seconds):
        self.now += seconds
        for lease in self.scheduler.schedule(self.now):
            [pool] = [pool for pool in self.policy.pools if pool.name == lease.pool]
            assert self.allowed(lease.ticket, pool), "a cap was exceeded"
            ticket = lease.ticket
            alike = [t for t in self.queue.values() if replace(t, run_id=ticket.run_id) == ticket]
            if ticket.shape.name != EXACT:
                assert alike[0] == ticket, "equal tickets start in order of arrival"
            assert lease.expires_at == self.now + self.policy.lease_seconds
            self.leases[self.queue.pop(ticket.run_id).run_id] = lease
        reserved = self.scheduler.statistics().reserved_for
        for ticket in self.queue.values():
            wait = self.scheduler.waiting_for(ticket.run_id)
            assert (wait.code in ("reservation", "order")) == self.runnable(ticket)
            assert wait.code != "order" or ticket.shape.name == EXACT
            assert not any(name in wait.detail for name in TENANTS)
            if wait.code == "reservation":
                large = self.queue[reserved]
                long = [x.ticket for x in self.leases.values() if is_long(x.ticket)]
                assert not self.runnable(large)
                assert self.fits(large, long), "the reservation waits on short runs only"

    def any_run(self, data):
        return data.draw(st.sampled_from([*self.leases, *self.queue, "unknown"]))

    def holds(self, run_id):
        return run_id in self.leases and self.now < self.leases[run_id].expires_at

    @rule(data=st.data())
    def withdraw(self, data):
        run_id = self.any_run(data)
        assert self.scheduler.withdraw(run_id) == (self.queue.pop(run_id, None) is not None)

    @rule(data=st.data())
    def renew(self, data):
        run_id = self.any_run(data)
        assert self.scheduler.renew(run_id, self.now) == self.holds(run_id)
        if self.holds(run_id):
            deadline = self.now + self.policy.lease_seconds
            self.leases[run_id] = replace(self.leases[run_id], expires_at=deadline)

    @precondition(lambda self: self.leases)
    @rule(data=st.data())
    def release(self, data):
        run_id = data.draw(st.sampled_from(list(self.leases)))
        assert self.scheduler.release(run_id, self.now) == self.holds(run_id)
        if self.holds(run_id):
            del self.leases[run_id]
            assert not self.scheduler.release(run_id, self.now)

    @rule()
    def expire(self):
        overdue = [self.leases.pop(run_id) for run_id in list(self.leases) if not self.holds(run_id)]
        assert self.scheduler.expire(self.now) == overdue

    @rule(policy=policies)
    def set_policy(self, policy):
        self.scheduler.set_policy(policy)
        self.policy = policy

    @rule(tenant=tenants, weight=st.integers(1, 5), cap=caps)
    def set_share(self, tenant, weight, cap):
        self.scheduler.set_share(tenant, Share(weight, cap))
        self.caps[tenant] = cap

    @invariant()
    def nothing_is_lost(self):
        seen, held = self.scheduler.statistics(), [lease.ticket for lease in self.leases.values()]
        assert seen.used.vcpu == sum(ticket.shape.vcpu for ticket in held if ticket.kind not in IDLE)
        assert seen.used.memory_mb == sum(ticket.shape.memory_mb for ticket in held)
        for loads in (seen.pools, seen.runners, seen.tenants):
            assert sum(load.leases for load in loads.values()) == len(held) == seen.used.leases
        for loads in (seen.runners, seen.tenants):
            assert sum(load.queued for load in loads.values()) == len(self.queue) == seen.queued
        for tenant in TENANTS:
            assert self.scheduler.queued(tenant) == sum(t.tenant == tenant for t in self.queue.values())
        assert all(self.scheduler.waiting_for(run_id) is None for run_id in self.leases)


TestNoCapIsExceededNoLeaseIsLostAndNoRunWaitsUnexplained = Histories.TestCase
Histories.TestCase.settings = settings(
    max_examples=60,
    stateful_step_count=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
