"""What the operator allows."""

from dataclasses import dataclass, replace

from pinfold.protocols.limits import Kind
from pinfold.protocols.placement import LOCAL, Availability

#: Kinds that mostly wait for a person or a model. Their vCPU is a ceiling, and reserves nothing.
INTERACTIVE = frozenset({Kind.SESSION, Kind.SANDBOX})
#: Kinds that may hold a lease for hours. So may a command with a long timeout: see `Ticket.long_lived`.
LONG_LIVED = INTERACTIVE | {Kind.BUILD}


@dataclass(frozen=True, slots=True)
class Pool:
    name: str
    kinds: frozenset[Kind]
    #: None opens the pool to every tenant.
    tenants: frozenset[str] | None = None
    max_leases: int | None = None

    def takes(self, tenant: str, kind: Kind) -> bool:
        return kind in self.kinds and (self.tenants is None or tenant in self.tenants)


@dataclass(frozen=True, slots=True)
class Host:
    """One worker."""

    name: str
    #: Already multiplied by the overcommit. Both are 0 until the worker has said how large it is.
    vcpu: float
    memory_mb: int
    #: None means every pool.
    pools: frozenset[str] | None = None
    trusted: bool = True
    availability: Availability = Availability.READY

    def serves(self, pool: str) -> bool:
        return self.pools is None or pool in self.pools


@dataclass(frozen=True, slots=True)
class Policy:
    #: The whole fleet's capacity, which tenants' shares divide. It is already multiplied by the overcommit.
    vcpu: float
    memory_mb: int
    max_leases: int
    max_leases_per_runner: int
    #: A ticket that names no pool takes the first of these that is open to it and has room.
    pools: tuple[Pool, ...]
    lease_seconds: float
    #: With None, only memory and the other caps limit interactive leases.
    max_interactive_leases: int | None = None
    #: Whether interactive leases count against `max_leases`, and against `max_leases_per_runner`.
    host_counts_interactive: bool = True
    runner_counts_interactive: bool = True
    #: With None there is one worker, `local`, which is as large as the fleet and serves every pool.
    workers: tuple[Host, ...] | None = None
    #: With None, one worker may hold all of `max_leases`. Both caps count the same leases.
    max_leases_per_worker: int | None = None

    @property
    def hosts(self) -> tuple[Host, ...]:
        return (Host(LOCAL, self.vcpu, self.memory_mb),) if self.workers is None else self.workers

    def on(self, host: Host) -> "Policy":
        """Return the policy for what one worker may hold."""
        most = self.max_leases_per_worker or self.max_leases
        return replace(self, vcpu=host.vcpu, memory_mb=host.memory_mb, max_leases=most, workers=None)


@dataclass(frozen=True, slots=True)
class Share:
    """One tenant's claim on the fleet."""

    weight: float = 1
    max_leases: int | None = None
