"""The scheduler: a state machine with no I/O and no clock of its own.

    enqueue -> queued -> schedule -> leased -> release | expire
                 `-> withdraw  adopt -'  `-> renew

What always holds:

- A run is queued, or leased, or unknown. A lease ends once: by `release` before its deadline, or by
  `expire` from its deadline on.
- A lease is granted only if host, pool, runner and tenant all have room, and counts against all of
  them at once. Lowering a cap takes no lease away. An interactive lease takes no CPU, and the policy
  says whether the host's and the runner's counts include it.
- After `schedule`, no queued ticket could start, unless the one reservation holds it back, or it is
  behind one that cannot in a shared lane.
"""

import itertools
from collections import Counter
from dataclasses import replace

from pinfold.protocols.limits import Shape
from pinfold.protocols.problems import Problem
from pinfold.scheduler.fairness import Fairness
from pinfold.scheduler.leases import Lease, Ticket, Wait
from pinfold.scheduler.ledger import Ledger, Room
from pinfold.scheduler.policy import Policy, Pool, Share
from pinfold.scheduler.queue import MAX_LANES, Entry, Queue
from pinfold.scheduler.statistics import Load, Statistics

#: How long smaller tickets may pass one that does not fit before the host makes room for it.
PATIENCE_SECONDS = 2.0


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self._ledger = Ledger(policy)
        self._fairness = Fairness(self._ledger)
        self._entries: dict[str, Entry] = {}
        self._queues: dict[str, Queue] = {}
        self._queued_by_runner: Counter[str] = Counter()
        self._queued_interactive = 0
        self._granted_at: dict[str, float] = {}
        self._arrivals = itertools.count()
        self._reserved: Entry | None = None
        self._pauses: dict[str | None, Wait] = {}

    def set_policy(self, policy: Policy) -> None:
        if policy == self._ledger.policy:
            return
        self._ledger.set_policy(policy)
        for queue in self._queues.values():
            queue.reconsider()

    def set_share(self, tenant: str, share: Share) -> None:
        self._fairness.accounts[tenant].share = share

    def pause(self, tenant: str | None, why: Wait | None) -> None:
        """Grant nothing to the tenant, or with None to anyone, until this is called without a `why`."""
        if why:
            self._pauses[tenant] = why
        else:
            self._pauses.pop(tenant, None)

    def check_fits(self, shape: Shape) -> None:
        if wait := self._too_large(shape):
            raise Problem(422, wait.code, wait.detail)

    def enqueue(self, ticket: Ticket, now: float) -> None:
        if ticket.run_id in self._entries or ticket.run_id in self._ledger.leases:
            raise ValueError(f"{ticket.run_id} is already queued or leased")
        self._advance(now)
        entry = self._entries[ticket.run_id] = Entry(ticket, (-ticket.priority, next(self._arrivals)))
        if ticket.tenant not in self._queues:
            self._queues[ticket.tenant] = Queue(lambda ticket: self._stranded(ticket) is None)
        self._queues[ticket.tenant].add(entry)
        self._queued_by_runner[ticket.runner] += 1
        self._queued_interactive += ticket.interactive

    def withdraw(self, run_id: str) -> bool:
        """False if the run is not queued; a leased run is left alone."""
        entry = self._entries.pop(run_id, None)
        if entry is None:
            return False
        ticket = entry.ticket
        self._queues[ticket.tenant].remove(entry)
        if not self._queues[ticket.tenant].length:
            del self._queues[ticket.tenant]
        self._queued_interactive -= ticket.interactive
        self._queued_by_runner[ticket.runner] -= 1
        if not self._queued_by_runner[ticket.runner]:
            del self._queued_by_runner[ticket.runner]
        if self._reserved is entry:
            self._reserved = None
        return True

    def schedule(self, now: float) -> list[Lease]:
        """Grant all that can be granted. Call it after any other change; time alone frees nothing."""
        self._advance(now)
        granted = []
        while self._a_lease_may_be_free() and (lease := self._grant(now)):
            granted.append(lease)
        return granted

    def adopt(self, ticket: Ticket, pool: str, now: float) -> Lease:
        """Count a lease that an earlier daemon granted. It stands, whatever the caps are now."""
        if ticket.run_id in self._entries or ticket.run_id in self._ledger.leases:
            raise ValueError(f"{ticket.run_id} is already queued or leased")
        self._advance(now)
        self._ledger.add(lease := Lease(ticket, pool, now + self._ledger.policy.lease_seconds))
        self._granted_at[ticket.run_id] = now
        return lease

    def renew(self, run_id: str, now: float) -> bool:
        if not self._holds(run_id, now):
            return False
        leases = self._ledger.leases
        leases[run_id] = replace(leases[run_id], expires_at=now + self._ledger.policy.lease_seconds)
        return True

    def release(self, run_id: str, now: float) -> bool:
        """False once the deadline has passed: the outcome is void, and `expire` frees the room."""
        if not self._holds(run_id, now):
            return False
        self._end(run_id, now)
        return True

    def expire(self, now: float) -> list[Lease]:
        overdue = [run_id for run_id in self._ledger.leases if not self._holds(run_id, now)]
        return [self._end(run_id, now) for run_id in overdue]

    def queued(self, tenant: str) -> int:
        return self._queues[tenant].length if tenant in self._queues else 0

    def waiting_for(self, run_id: str) -> Wait | None:
        """None if the run is not queued."""
        entry = self._entries.get(run_id)
        if entry is None:
            return None
        ticket = entry.ticket
        if wait := self._stranded(ticket) or self._capped(ticket) or self._crowded(ticket):
            return wait
        if self._held_back(entry):
            return Wait("reservation", "The host is making room for a larger run that has waited its turn.")
        if self._queues[ticket.tenant].behind_another_size(entry, self._ledger.runner_has_room):
            detail = (
                f"This tenant has more than {MAX_LANES} sizes queued, so the run waits for an earlier one."
            )
            return Wait("order", detail)
        return Wait("turn", "There is room, and the run waits for the scheduler's next pass.")

    def statistics(self) -> Statistics:
        held = self._ledger.held
        by_pool = Counter({pool.name: 0 for pool in self._ledger.policy.pools})
        for queue in self._queues.values():
            for lane in queue.open_lanes.values():
                by_pool[self._open_pools(lane.sample)[0].name] += lane.length
        uncounted = held.host.leases - self._ledger.charge_for_all().leases
        return Statistics(
            capacity=self._ledger.capacity.plus(Room(leases=uncounted)),
            used=held.host,
            queued=len(self._entries),
            pools=_loads(held.pools, by_pool),
            runners=_loads(held.runners, self._queued_by_runner),
            tenants=_loads(
                Counter({tenant: room.leases for tenant, room in held.tenants.items()}),
                Counter({tenant: queue.length for tenant, queue in self._queues.items()}),
            ),
            reserved_for=self._reserved.ticket.run_id if self._reserved else None,
        )

    # Granting

    def _a_lease_may_be_free(self) -> bool:
        ledger = self._ledger
        if self._queued_interactive and not ledger.policy.host_counts_interactive:
            return True
        return ledger.charge_for_all().leases < ledger.capacity.leases

    def _grant(self, now: float) -> Lease | None:
        candidates = self._candidates()
        if self._reserved and not self._may_reserve(self._reserved.ticket):
            self._reserved = None
        if self._reserved:
            candidates.insert(0, self._reserved)
        passed, used = [], self._ledger.charge_for_all()
        for entry in candidates:
            if not self._ledger.fits(entry.ticket, beside=used):
                passed.append(entry)
                overdue = entry.passed_at is not None and now - entry.passed_at >= PATIENCE_SECONDS
                if overdue and self._reserved is None and self._may_reserve(entry.ticket):
                    self._reserved = entry
            elif not self._held_back(entry):
                for other in passed:
                    if other.passed_at is None and self._ledger.delays(entry.ticket, other.ticket):
                        other.passed_at = now
                return self._lease(entry.ticket, now, {other.ticket.tenant for other in candidates})
        return None

    def _candidates(self) -> list[Entry]:
        """The best ticket of each lane that only the host's room could stop, in the order of their turns."""
        candidates: list[Entry] = []
        for tenant in sorted(self._queues, key=self._fairness.rank):
            lanes = self._queues[tenant].open_lanes.values()
            firsts = (lane.first(self._ledger.runner_has_room) for lane in lanes)
            free = (entry for entry in firsts if entry and not self._capped(entry.ticket))
            candidates += sorted(free, key=lambda entry: entry.rank)
        return candidates

    def _may_reserve(self, ticket: Ticket) -> bool:
        """Only short runs may be in the way: waiting on a session could idle the host for hours."""
        if self._stranded(ticket) or self._capped(ticket):
            return False
        return self._ledger.fits(ticket, beside=self._ledger.charge_for_long_lived())

    def _held_back(self, entry: Entry) -> bool:
        if self._reserved is None or self._reserved is entry:
            return False
        large, ledger = self._reserved.ticket, self._ledger
        if not ledger.delays(entry.ticket, large):
            return False
        if entry.ticket.tenant == large.tenant:
            return True
        # Others give way only once the tenant's own runs have. Otherwise one sleeper and one large
        # ticket would be enough to stop the host.
        own_short = ledger.held.of(large.tenant).plus(ledger.long_lived.of(large.tenant), -1)
        return ledger.fits(large, beside=ledger.charge_for_long_lived().plus(own_short))

    def _lease(self, ticket: Ticket, now: float, contenders: set[str]) -> Lease:
        pool = next(pool for pool in self._open_pools(ticket) if self._ledger.pool_has_room(ticket, pool))
        lease = Lease(ticket, pool.name, now + self._ledger.policy.lease_seconds)
        self.withdraw(ticket.run_id)
        self._ledger.add(lease)
        self._granted_at[ticket.run_id] = now
        self._fairness.granted(ticket.tenant, self._ledger.charge_for(ticket), contenders)
        return lease

    def _holds(self, run_id: str, now: float) -> bool:
        return run_id in self._ledger.leases and now < self._ledger.leases[run_id].expires_at

    def _end(self, run_id: str, now: float) -> Lease:
        self._advance(now)
        lease = self._ledger.remove(run_id)
        seconds = now - self._granted_at.pop(run_id)
        if not lease.ticket.long_lived:
            self._fairness.observe(seconds)
        return lease

    def _advance(self, now: float) -> None:
        self._fairness.advance(now, (tenant for tenant, queue in self._queues.items() if queue.open_lanes))

    # Reasons to wait, from the most lasting to the least

    def _too_large(self, shape: Shape) -> Wait | None:
        capacity = self._ledger.capacity
        if Room.of(shape)._replace(leases=0).within(capacity):
            return None
        return Wait(
            "shape_too_large",
            f"Shape {shape.name} needs {shape.vcpu:g} vCPU and {shape.memory_mb} MB of memory, and this "
            f"host has {capacity.vcpu:g} vCPU and {capacity.memory_mb} MB in all. Ask for less.",
        )

    def _open_pools(self, ticket: Ticket) -> list[Pool]:
        return [
            pool
            for pool in self._ledger.policy.pools
            if ticket.pool in (None, pool.name) and pool.takes(ticket.tenant, ticket.kind)
        ]

    def _stranded(self, ticket: Ticket) -> Wait | None:
        if self._open_pools(ticket):
            return self._too_large(ticket.shape)
        which = "No pool" if ticket.pool is None else f"No pool named {ticket.pool!r}"
        return Wait(
            "no_pool",
            f"{which} takes {ticket.kind} runs from this tenant. The run starts once the operator "
            f'adds one with kinds = ["{ticket.kind}"] and reloads the daemon.',
        )

    def _capped(self, ticket: Ticket) -> Wait | None:
        if pause := self._pauses.get(None) or self._pauses.get(ticket.tenant):
            return pause
        ledger = self._ledger
        cap = self._fairness.accounts[ticket.tenant].share.max_leases
        if cap is not None and ledger.held.of(ticket.tenant).leases >= cap:
            return Wait("tenant_leases", f"This tenant is at its limit of {cap} leases.")
        if not any(ledger.pool_has_room(ticket, pool) for pool in self._open_pools(ticket)):
            return Wait("pool_leases", f"Every pool open to this run is at its limit for {ticket.kind} runs.")
        if not ledger.runner_has_room(ticket):
            return Wait("runner_leases", f"This image's runner is at its limit for {ticket.kind} runs.")
        if not ledger.has_interactive_room(ticket):
            most = ledger.policy.max_interactive_leases
            return Wait("interactive_leases", f"The host is at its limit of {most} sessions and sandboxes.")
        if not ledger.spares_short_runs(ticket):
            return Wait(
                "long_lived_share",
                "Sessions, sandboxes, builds and long commands hold all that they may; the rest is kept for "
                "short runs.",
            )
        return None

    def _crowded(self, ticket: Ticket) -> Wait | None:
        cpu, memory, leases = self._ledger.lacks(ticket, beside=self._ledger.charge_for_all())
        if leases:
            return Wait("host_leases", f"The host is at its limit of {self._ledger.capacity.leases} leases.")
        if memory:
            return Wait("memory", f"The run waits for {ticket.shape.memory_mb} MB of free memory.")
        if cpu:
            return Wait("cpu", f"The run waits for {ticket.shape.vcpu:g} free vCPU.")
        return None


def _loads(leases: Counter[str], queued: Counter[str]) -> dict[str, Load]:
    return {name: Load(leases[name], queued[name]) for name in sorted({*leases, *queued})}
