"""Who holds what, and whether one more lease would pass a cap."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

from pinfold.protocols.limits import Shape
from pinfold.scheduler.leases import Lease, Ticket
from pinfold.scheduler.policy import LONG_LIVED, Policy, Pool

#: CPU is counted in whole millionths, so that sums never drift.
MICRO = 1_000_000
#: Long-lived runs together get this much of the host. The rest is kept for short runs.
LONG_LIVED_FRACTION = 0.75


class Room(NamedTuple):
    """An amount of the three things that a host runs out of."""

    micro_vcpu: int = 0
    memory_mb: int = 0
    leases: int = 0

    @classmethod
    def of(cls, shape: Shape) -> Self:
        return cls(round(shape.vcpu * MICRO), shape.memory_mb, 1)

    @classmethod
    def held_by(cls, ticket: Ticket) -> Self:
        return cls(0, ticket.shape.memory_mb, 1) if ticket.interactive else cls.of(ticket.shape)

    @property
    def vcpu(self) -> float:
        return self.micro_vcpu / MICRO

    def plus(self, other: "Room", times: int = 1) -> "Room":
        return Room(self[0] + other[0] * times, self[1] + other[1] * times, self[2] + other[2] * times)

    def within(self, other: "Room") -> bool:
        return self[0] <= other[0] and self[1] <= other[1] and self[2] <= other[2]

    def dominant_share(self, whole: "Room") -> float:
        return max(part / max(total, 1) for part, total in zip(self, whole, strict=True))


@dataclass(slots=True)
class Tally:
    """The totals of a set of leases: for the host, and by tenant, pool and runner."""

    host: Room
    tenants: dict[str, Room]
    pools: Counter[str]
    runners: Counter[str]

    @classmethod
    def empty(cls) -> Self:
        return cls(Room(), {}, Counter(), Counter())

    def of(self, tenant: str) -> Room:
        return self.tenants.get(tenant, Room())

    def count(self, lease: Lease, times: int) -> None:
        ticket, room = lease.ticket, Room.held_by(lease.ticket)
        self.host = self.host.plus(room, times)
        self.tenants[ticket.tenant] = self.of(ticket.tenant).plus(room, times)
        if not self.tenants[ticket.tenant].leases:
            del self.tenants[ticket.tenant]
        for counter, key in ((self.pools, lease.pool), (self.runners, ticket.runner)):
            counter[key] += times
            if not counter[key]:
                del counter[key]


class Ledger:
    """Tracks the leases held.

    The tallies count all; the `charge` methods omit those that `max_leases` does not count.
    """

    def __init__(self, policy: Policy) -> None:
        self.leases: dict[str, Lease] = {}
        self.held = Tally.empty()
        #: `long_lived` is a subset of `held`, and `interactive` is a subset of `long_lived`.
        self.long_lived = Tally.empty()
        self.interactive = Tally.empty()
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.capacity = Room(round(policy.vcpu * MICRO), policy.memory_mb, policy.max_leases)
        self._long_lived_capacity = Room(*(int(total * LONG_LIVED_FRACTION) for total in self.capacity))

    def add(self, lease: Lease) -> None:
        self.leases[lease.ticket.run_id] = lease
        self._count(lease, +1)

    def remove(self, run_id: str) -> Lease:
        lease = self.leases.pop(run_id)
        self._count(lease, -1)
        return lease

    def _count(self, lease: Lease, times: int) -> None:
        self.held.count(lease, times)
        if lease.ticket.long_lived:
            self.long_lived.count(lease, times)
        if lease.ticket.interactive:
            self.interactive.count(lease, times)

    def _counted(self, room: Room, interactive_leases: int) -> Room:
        if self.policy.host_counts_interactive or not interactive_leases:
            return room
        return Room(room.micro_vcpu, room.memory_mb, room.leases - interactive_leases)

    def charge_for(self, ticket: Ticket) -> Room:
        return self._counted(Room.held_by(ticket), ticket.interactive)

    def charge_to(self, tenant: str) -> Room:
        return self._counted(self.held.of(tenant), self.interactive.of(tenant).leases)

    def charge_for_all(self) -> Room:
        return self._counted(self.held.host, self.interactive.host.leases)

    def charge_for_long_lived(self) -> Room:
        return self._counted(self.long_lived.host, self.interactive.host.leases)

    def free(self) -> Room:
        return self.capacity.plus(self.charge_for_all(), -1)

    def clearable(self) -> Room:
        return self.capacity.plus(self.charge_for_long_lived(), -1)

    def long_lived_room(self) -> Room:
        """Return the room left for long-lived runs. The first is exempt, or a small host could never run one."""
        parts = zip(self.charge_for_long_lived(), self._long_lived_capacity, strict=True)
        return Room(*(most - used if used else sys.maxsize for used, most in parts))

    def fits(self, ticket: Ticket, beside: Room) -> bool:
        return not any(self.lacks(ticket, beside))

    def lacks(self, ticket: Ticket, beside: Room) -> tuple[bool, bool, bool]:
        """Whether the ticket lacks CPU, memory and a lease. It never lacks a resource that it does not take."""
        cpu, memory, leases = self.charge_for(ticket)
        return (
            cpu > 0 and beside.micro_vcpu + cpu > self.capacity.micro_vcpu,
            beside.memory_mb + memory > self.capacity.memory_mb,
            leases > 0 and beside.leases + leases > self.capacity.leases,
        )

    def delays(self, ticket: Ticket, other: Ticket) -> bool:
        """Whether `ticket` would take some of what `other` then lacks."""
        taken = self.charge_for(ticket)
        lacking = self.lacks(other, beside=self.charge_for_all().plus(taken))
        return any(part and lacks for part, lacks in zip(taken, lacking, strict=True))

    def runner_has_room(self, ticket: Ticket) -> bool:
        cap, runner, uncounted = self.policy.max_leases_per_runner, ticket.runner, 0
        if not self.policy.runner_counts_interactive:
            if ticket.interactive:
                return True
            uncounted = self.interactive.runners.get(runner, 0)
        if ticket.long_lived and not _leaves_one(self.long_lived.runners[runner] - uncounted, cap):
            return False
        return self.held.runners[runner] - uncounted < cap

    def has_interactive_room(self, ticket: Ticket) -> bool:
        cap = self.policy.max_interactive_leases
        return cap is None or not ticket.interactive or self.interactive.host.leases < cap

    def pool_has_room(self, ticket: Ticket, pool: Pool) -> bool:
        if pool.max_leases is None:
            return True
        shared_with_short_runs = ticket.long_lived and not pool.kinds <= LONG_LIVED
        if shared_with_short_runs and not _leaves_one(self.long_lived.pools[pool.name], pool.max_leases):
            return False
        return self.held.pools[pool.name] < pool.max_leases

    def spares_short_runs(self, ticket: Ticket) -> bool:
        parts = zip(self.charge_for(ticket), self.long_lived_room(), strict=True)
        return not ticket.long_lived or all(not wanted or wanted <= room for wanted, room in parts)


def _leaves_one(long_lived: int, cap: int) -> bool:
    return long_lived == 0 or long_lived + 1 < cap
