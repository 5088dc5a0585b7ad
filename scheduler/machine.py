"""The scheduler: a state machine with no I/O and no clock of its own.

    enqueue -> queued -> schedule -> leased -> release | expire
                 `-> withdraw  adopt -'  `-> renew

What always holds:

- A run is queued, or leased, or unknown. A lease ends once: by `release` before its deadline, or by
  `expire` from its deadline on.
- A lease is granted only if the fleet, a worker, pool, runner and tenant all have room, and counts against
  all of them at once. Lowering a cap takes no lease away. An interactive lease takes no CPU, and the policy
  says whether the fleet's, the worker's and the runner's counts include it.
- The worker is ready, serves the pool, and is trusted if the ticket needs that.
- After `schedule`, no queued ticket could start, unless the one reservation holds it back, or it is
  behind one that cannot in a shared lane.
"""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.placement import LOCAL, Availability
from pinfold.protocols.problems import Problem
from pinfold.scheduler.fairness import Fairness
from pinfold.scheduler.fleet import Fleet, Place
from pinfold.scheduler.leases import Lease, Ticket, Wait
from pinfold.scheduler.ledger import Ledger, Room
from pinfold.scheduler.obstacles import Obstacles
from pinfold.scheduler.policy import Policy, Share
from pinfold.scheduler.queue import MAX_LANES, Entry, Queue
from pinfold.scheduler.statistics import Load, Statistics, WorkerLoad

#: How long smaller tickets may pass one that does not fit before a worker makes room for it.
PATIENCE_SECONDS = 2.0


class _Candidate(NamedTuple):
    entry: Entry
    #: The workers that would take the ticket if they had room.
    workers: int


class _Reservation(NamedTuple):
    entry: Entry
    worker: str


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self._ledger = Ledger(policy)
        self._fleet = Fleet(policy)
        self._fairness = Fairness(self._ledger)
        self._obstacles = Obstacles(self._ledger, self._fleet, self._fairness)
        self._entries: dict[str, Entry] = {}
        self._queues: dict[str, Queue] = {}
        self._queued_by_runner: Counter[str] = Counter()
        self._queued_interactive = 0
        self._granted_at: dict[str, float] = {}
        self._arrivals = itertools.count()
        self._reserved: _Reservation | None = None

    def set_policy(self, policy: Policy) -> None:
        if policy == (before := self._ledger.policy):
            return
        self._ledger.set_policy(policy)
        self._fleet.set_policy(policy)
        if _layout(policy) != _layout(before):
            for queue in self._queues.values():
                queue.reconsider()

    def set_share(self, tenant: str, share: Share) -> None:
        self._fairness.accounts[tenant].share = share

    def pause(self, tenant: str | None, why: Wait | None, worker: str | None = None) -> None:
        """Grant nothing to the tenant, or with None to anyone, until this is called without a `why`.

        With a `worker`, the others still take the work.
        """
        self._obstacles.pause(tenant, why, worker)

    def check_fits(self, shape: Shape) -> None:
        if wait := self._obstacles.too_large(shape, self._fleet.serving):
            raise Problem(422, wait.code, wait.detail)

    def largest(self, tenant: str, kind: Kind, pool: str | None = None) -> Room | None:
        """Return the size of the largest worker for such work, or else of any worker. None if no size is known."""
        fleet = self._fleet
        known = (
            fleet.route(tenant, kind, pool).workers & ~fleet.unmeasured or fleet.serving & ~fleet.unmeasured
        )
        return fleet.largest(known) if known else None

    def could_take(self, ticket: Ticket) -> set[str]:
        """Return the workers that are ready, and would take the ticket if they had room."""
        workers = self._fleet.could_take(ticket, self._obstacles.route(ticket))
        return {name for name, place in self._fleet.places.items() if place.bit & workers}

    def enqueue(self, ticket: Ticket, now: float) -> None:
        self.enqueue_all([ticket], now)

    def enqueue_all(self, tickets: Iterable[Ticket], now: float) -> None:
        self._advance(now)
        for ticket in tickets:
            if ticket.run_id in self._entries or ticket.run_id in self._ledger.leases:
                raise ValueError(f"{ticket.run_id} is already queued or leased")
            # A ticket that a worker failed to start had already reached the front, so it goes back there.
            arrival = next(self._arrivals) - (sys.maxsize if ticket.avoid else 0)
            entry = self._entries[ticket.run_id] = Entry(ticket, (-ticket.priority, arrival))
            if ticket.tenant not in self._queues:
                self._queues[ticket.tenant] = Queue(lambda ticket: self._obstacles.stranded(ticket) is None)
            self._queues[ticket.tenant].add(entry)
            self._queued_by_runner[ticket.runner] += 1
            self._queued_interactive += ticket.interactive

    def withdraw(self, run_id: str) -> bool:
        """Take a run out of the queue. Return False if it is not queued; a leased run is left alone."""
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
        if self._reserved and self._reserved.entry is entry:
            self._reserved = None
        return True

    def forgive(self, run_id: str) -> None:
        """Let a queued ticket go to the workers that it avoids. It keeps its place."""
        if (old := self._entries.get(run_id)) and old.ticket.avoid:
            queue = self._queues[old.ticket.tenant]
            queue.remove(old)
            # Its old lane may still hold the entry, marked as gone, so it needs a new one.
            entry = self._entries[run_id] = Entry(replace(old.ticket, avoid=frozenset()), old.rank)
            queue.add(entry)
            if self._reserved and self._reserved.entry is old:
                self._reserved = None

    def schedule(self, now: float) -> list[Lease]:
        """Grant all that can be granted. Call it after any other change; time alone frees nothing."""
        self._advance(now)
        granted = []
        while self._a_lease_may_be_free():
            candidates = self._candidates()
            shared = any(queue.has_shared_lane for queue in self._queues.values())
            if (lease := self._grant(candidates, now)) is None:
                break
            granted.append(lease)
            # A grant only takes room away, and a lane's tickets all fit alike, unless the lane is shared.
            if not (shared or any(self._wants_another_look(each, now) for each in candidates)):
                break
        return granted

    def adopt(self, ticket: Ticket, pool: str, now: float, worker: str = LOCAL) -> Lease:
        """Count a lease that an earlier daemon granted. It stands, whatever the caps are now."""
        if ticket.run_id in self._entries or ticket.run_id in self._ledger.leases:
            raise ValueError(f"{ticket.run_id} is already queued or leased")
        self._advance(now)
        return self._begin(ticket, pool, worker, now)

    def remember(self, ticket: Ticket, worker: str) -> None:
        """Note that a run like this left its image and caches on the worker before this scheduler began."""
        self._fleet.remember(ticket, worker)

    def renew(self, run_id: str, now: float) -> bool:
        if not self._holds(run_id, now):
            return False
        leases = self._ledger.leases
        leases[run_id] = replace(leases[run_id], expires_at=now + self._ledger.policy.lease_seconds)
        return True

    def release(self, run_id: str, now: float) -> bool:
        """End a lease. Return False past its deadline: the outcome is then void, and `expire` frees the room."""
        if not self._holds(run_id, now):
            return False
        self._end(run_id, now)
        return True

    def expire(self, now: float) -> list[Lease]:
        overdue = [run_id for run_id in self._ledger.leases if not self._holds(run_id, now)]
        return [self._end(run_id, now) for run_id in overdue]

    def next_deadline(self) -> float:
        return min((lease.expires_at for lease in self._ledger.leases.values()), default=math.inf)

    def queued(self, tenant: str) -> int:
        return self._queues[tenant].length if tenant in self._queues else 0

    def waiting_for(self, run_id: str) -> Wait | None:
        """Say why a run waits, or return None if it is not queued."""
        entry = self._entries.get(run_id)
        if entry is None:
            return None
        ticket = entry.ticket
        allowed = self._obstacles.stranded(ticket) or self._obstacles.allowed(ticket)
        if isinstance(allowed, Wait):
            return allowed
        if not (fitting := self._fitting(ticket, allowed)):
            return self._obstacles.crowded(ticket, allowed)
        if not self._not_held_back(entry, fitting):
            return Wait("reservation", "The host is making room for a larger run that has waited its turn.")
        if self._queues[ticket.tenant].behind_another_size(entry, self._ledger.runner_has_room):
            detail = (
                f"This tenant has more than {MAX_LANES} sizes queued, so the run waits for an earlier one."
            )
            return Wait("order", detail)
        return Wait("turn", "There is room, and the run waits for the scheduler's next pass.")

    def upcoming(self, tenant: str | None = None) -> list[Ticket]:
        """Return the first of each tenant's groups of like tickets, in the present order of their turns."""
        tenants = self._queues.keys() if tenant is None else self._queues.keys() & {tenant}
        return [
            entry.ticket
            for name in sorted(tenants, key=self._fairness.rank)
            for entry in sorted(
                (entry for lane in self._queues[name].lanes.values() for entry in lane.heads),
                key=lambda entry: entry.rank,
            )
        ]

    def statistics(self) -> Statistics:
        held = self._ledger.held
        by_pool = Counter({pool.name: 0 for pool in self._ledger.policy.pools})
        for queue in self._queues.values():
            for lane in queue.lanes.values():
                if pools := self._obstacles.route(lane.sample).pools:
                    by_pool[pools[0][0].name] += lane.length
        return Statistics(
            capacity=_capacity(self._ledger),
            used=held.host,
            queued=len(self._entries),
            pools=_loads(held.pools, by_pool),
            runners=_loads(held.runners, self._queued_by_runner),
            tenants=_loads(
                Counter({tenant: room.leases for tenant, room in held.tenants.items()}),
                Counter({tenant: queue.length for tenant, queue in self._queues.items()}),
            ),
            reserved_for=self._reserved.entry.ticket.run_id if self._reserved else None,
            workers={
                name: WorkerLoad(_capacity(place.ledger), place.ledger.held.host)
                for name, place in self._fleet.places.items()
            },
        )

    # Granting

    def _a_lease_may_be_free(self) -> bool:
        ledger = self._ledger
        if self._queued_interactive and not ledger.policy.host_counts_interactive:
            return True
        if not self._fleet.ready & self._fleet.free.leases.at_least(1):
            return False
        return ledger.charge_for_all().leases < ledger.capacity.leases

    def _wants_another_look(self, candidate: _Candidate, now: float) -> bool:
        entry, allowed = candidate
        return self._may_reserve(entry, now) or bool(self._fitting(entry.ticket, allowed))

    def _may_reserve(self, entry: Entry, now: float) -> bool:
        return (
            self._reserved is None
            and entry.passed_at is not None
            and now - entry.passed_at >= PATIENCE_SECONDS
        )

    def _grant(self, candidates: list[_Candidate], now: float) -> Lease | None:
        if reserved := self._keep_reservation():
            candidates.insert(0, reserved)
        passed = []
        for candidate in candidates:
            entry, allowed = candidate
            ticket = entry.ticket
            if not (fitting := self._fitting(ticket, allowed)):
                passed.append(candidate)
                if self._may_reserve(entry, now) and (clearable := self._clearable(ticket, allowed)):
                    place = self._fleet.nearest_to_fitting(self._ledger.charge_for(ticket), clearable)
                    self._reserved = _Reservation(entry, place.host.name)
            elif fitting := self._not_held_back(entry, fitting):
                pool, place = self._place(ticket, fitting, allowed)
                for other, its in passed:
                    if (
                        other.passed_at is None
                        and its & place.bit
                        and place.ledger.delays(ticket, other.ticket)
                    ):
                        other.passed_at = now
                self.withdraw(ticket.run_id)
                lease = self._begin(ticket, pool, place.host.name, now)
                contenders = {other.entry.ticket.tenant for other in candidates}
                self._fairness.granted(ticket.tenant, self._ledger.charge_for(ticket), contenders)
                return lease
        return None

    def _candidates(self) -> list[_Candidate]:
        """The best ticket of each lane that only a lack of room could stop, in the order of their turns."""
        candidates: list[_Candidate] = []
        for tenant in sorted(self._queues, key=self._fairness.rank):
            lanes = self._queues[tenant].open_lanes.values()
            firsts = (entry for lane in lanes if (entry := lane.first(self._ledger.runner_has_room)))
            for entry in sorted(firsts, key=lambda entry: entry.rank):
                if not isinstance(allowed := self._obstacles.allowed(entry.ticket), Wait):
                    candidates.append(_Candidate(entry, allowed))
        return candidates

    def _fitting(self, ticket: Ticket, allowed: int) -> int:
        wanted = self._ledger.charge_for(ticket)
        fitting = allowed & self._fleet.free.covering(wanted)
        return 0 if fitting and wanted.leases and self._ledger.free().leases < 1 else fitting

    def _clearable(self, ticket: Ticket, allowed: int) -> int:
        """Return the workers where only short runs are in the way.

        Waiting on a session could idle a worker for hours.
        """
        return allowed & self._fleet.clearable.covering(self._ledger.charge_for(ticket))

    def _keep_reservation(self) -> _Candidate | None:
        """Return the reserved ticket if its worker can still be cleared for it. Otherwise drop the reservation."""
        if self._reserved is None:
            return None
        entry, worker = self._reserved
        allowed = self._obstacles.stranded(entry.ticket) or self._obstacles.allowed(entry.ticket)
        if not isinstance(allowed, Wait) and self._clearable(entry.ticket, allowed) & self._fleet.bit(worker):
            return _Candidate(entry, allowed)
        self._reserved = None
        return None

    def _not_held_back(self, entry: Entry, fitting: int) -> int:
        if self._reserved is None or self._reserved.entry is entry:
            return fitting
        if not fitting & (bit := self._fleet.bit(self._reserved.worker)):
            return fitting
        large, ledger = self._reserved.entry.ticket, self._fleet.first(bit).ledger
        if not ledger.delays(entry.ticket, large):
            return fitting
        if entry.ticket.tenant != large.tenant:
            # Others give way only once the tenant's own runs have. Otherwise one sleeper and one large
            # ticket would be enough to stop the worker.
            own_short = ledger.held.of(large.tenant).plus(ledger.long_lived.of(large.tenant), -1)
            if not ledger.fits(large, beside=ledger.charge_for_long_lived().plus(own_short)):
                return fitting
        return fitting & ~bit

    def _place(self, ticket: Ticket, fitting: int, allowed: int) -> tuple[str, Place]:
        pool, workers = next(
            (pool, workers)
            for pool, workers in self._obstacles.route(ticket).pools
            if workers & fitting and self._ledger.pool_has_room(ticket, pool)
        )
        return pool.name, self._fleet.best(ticket, workers & fitting, workers & allowed)

    def _begin(self, ticket: Ticket, pool: str, worker: str, now: float) -> Lease:
        lease = Lease(ticket, pool, now + self._ledger.policy.lease_seconds, worker)
        self._ledger.add(lease)
        self._fleet.add(lease)
        self._granted_at[ticket.run_id] = now
        return lease

    def _holds(self, run_id: str, now: float) -> bool:
        return run_id in self._ledger.leases and now < self._ledger.leases[run_id].expires_at

    def _end(self, run_id: str, now: float) -> Lease:
        self._advance(now)
        self._fleet.remove(lease := self._ledger.remove(run_id))
        seconds = now - self._granted_at.pop(run_id)
        if not lease.ticket.long_lived:
            self._fairness.observe(seconds)
        return lease

    def _advance(self, now: float) -> None:
        self._fairness.advance(now, (tenant for tenant, queue in self._queues.items() if queue.open_lanes))


def _layout(policy: Policy) -> object:
    """Return the parts of a policy that decide whether a ticket is stranded."""
    return policy.pools, [replace(host, availability=Availability.READY) for host in policy.hosts]


def _capacity(ledger: Ledger) -> Room:
    uncounted = ledger.held.host.leases - ledger.charge_for_all().leases
    return ledger.capacity.plus(Room(leases=uncounted))


def _loads(leases: Counter[str], queued: Counter[str]) -> dict[str, Load]:
    return {name: Load(leases[name], queued[name]) for name in sorted({*leases, *queued})}
