"""A request for a lease, a lease, and the reason for not having one yet."""

from dataclasses import dataclass

from pinfold.protocols.limits import Kind, Shape


@dataclass(frozen=True, slots=True)
class Ticket:
    run_id: str
    tenant: str
    kind: Kind
    runner: str
    shape: Shape
    #: Higher goes first, among one tenant's tickets only.
    priority: int = 0
    pool: str | None = None


@dataclass(frozen=True, slots=True)
class Lease:
    ticket: Ticket
    pool: str
    expires_at: float


@dataclass(frozen=True, slots=True)
class Wait:
    """Shown to the ticket's tenant, so it never names another."""

    code: str
    detail: str
