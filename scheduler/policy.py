"""What the operator allows."""

from dataclasses import dataclass

from pinfold.protocols.limits import Kind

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
class Policy:
    #: Already multiplied by the overcommit.
    vcpu: float
    memory_mb: int
    max_leases: int
    max_leases_per_runner: int
    #: A ticket that names no pool takes the first of these that is open to it and has room.
    pools: tuple[Pool, ...]
    lease_seconds: float
    #: With None, only memory and the other caps bound them.
    max_interactive_leases: int | None = None
    #: Whether interactive leases count against `max_leases`, and against `max_leases_per_runner`.
    host_counts_interactive: bool = True
    runner_counts_interactive: bool = True


@dataclass(frozen=True, slots=True)
class Share:
    """One tenant's claim on the host."""

    weight: float = 1
    max_leases: int | None = None
