"""A request for a lease, a lease, and the reason for not having one yet."""

from dataclasses import dataclass

from pinfold.protocols.limits import SHORT_SECONDS, Kind, Shape
from pinfold.protocols.placement import LOCAL
from pinfold.scheduler.policy import INTERACTIVE, LONG_LIVED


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
    timeout_seconds: float | None = None
    needs_trust: bool = False
    #: A worker that has what the run needs. While it is ready, it is preferred, or if `pinned` is waited for.
    worker: str | None = None
    pinned: bool = False
    #: Workers that failed to start the run. It goes to one of them only while no other is ready.
    avoid: frozenset[str] = frozenset()

    @property
    def long_lived(self) -> bool:
        """Whether the run may hold its lease for long, so that nothing should wait for it to end."""
        if self.kind is Kind.COMMAND:
            return (self.timeout_seconds or 0) > SHORT_SECONDS
        return self.kind in LONG_LIVED

    @property
    def interactive(self) -> bool:
        return self.kind in INTERACTIVE


@dataclass(frozen=True, slots=True)
class Lease:
    ticket: Ticket
    pool: str
    expires_at: float
    worker: str = LOCAL


@dataclass(frozen=True, slots=True)
class Wait:
    """Why a ticket waits. It is shown to the ticket's tenant, so it never names another tenant."""

    code: str
    detail: str
