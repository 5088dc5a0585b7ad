"""A snapshot of the scheduler, for the operator."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pinfold.scheduler.ledger import Room


@dataclass(frozen=True, slots=True)
class Load:
    leases: int = 0
    queued: int = 0


@dataclass(frozen=True, slots=True)
class WorkerLoad:
    capacity: Room
    used: Room


@dataclass(frozen=True, slots=True)
class Statistics:
    #: Each has `vcpu`, `memory_mb` and `leases`. Leases that `max_leases` does not count are in both.
    capacity: Room
    used: Room
    queued: int
    #: A queued ticket counts under the first pool that is open to it, if there is one.
    pools: Mapping[str, Load]
    runners: Mapping[str, Load]
    tenants: Mapping[str, Load]
    #: The run for which a worker is making room.
    reserved_for: str | None
    workers: Mapping[str, WorkerLoad] = field(default_factory=dict)
