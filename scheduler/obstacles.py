"""What stands between a queued ticket and a lease, from the most lasting reason to the least."""

from pinfold.protocols.limits import Shape
from pinfold.protocols.placement import LOCAL
from pinfold.scheduler.fairness import Fairness
from pinfold.scheduler.fleet import Fleet, Route
from pinfold.scheduler.leases import Ticket, Wait
from pinfold.scheduler.ledger import Ledger

_LONG_LIVED_SHARE = Wait(
    "long_lived_share",
    "Sessions, sandboxes, builds and long commands hold all that they may; the rest is kept for short runs.",
)


class Obstacles:
    def __init__(self, ledger: Ledger, fleet: Fleet, fairness: Fairness) -> None:
        self._ledger = ledger
        self._fleet = fleet
        self._fairness = fairness
        self._pauses: dict[str | None, Wait] = {}
        #: The pauses that apply to one worker, by tenant and then by worker.
        self._worker_pauses: dict[str | None, dict[str, Wait]] = {}

    def pause(self, tenant: str | None, why: Wait | None, worker: str | None) -> None:
        if worker is None:
            if why:
                self._pauses[tenant] = why
            else:
                self._pauses.pop(tenant, None)
        elif why:
            self._worker_pauses.setdefault(tenant, {})[worker] = why
        elif (pauses := self._worker_pauses.get(tenant)) and pauses.pop(worker, None) and not pauses:
            del self._worker_pauses[tenant]

    def route(self, ticket: Ticket) -> Route:
        return self._fleet.route(ticket.tenant, ticket.kind, ticket.pool)

    def too_large(self, shape: Shape, among: int) -> Wait | None:
        """Return a wait if the shape is too large for all these workers.

        A worker of unknown size may be large enough.
        """
        fleet = self._fleet
        if not among or among & (fleet.large_enough(shape) | fleet.unmeasured):
            return None
        capacity = fleet.largest(among)
        which = "this host" if among == fleet.bit(LOCAL) else "the largest worker for it"
        return Wait(
            "shape_too_large",
            f"Shape {shape.name} needs {shape.vcpu:g} vCPU and {shape.memory_mb} MB of memory, and {which} "
            f"has {capacity.vcpu:g} vCPU and {capacity.memory_mb} MB in all. Ask for less.",
        )

    def stranded(self, ticket: Ticket) -> Wait | None:
        """Return a reason to wait that only the operator can remove, if there is one."""
        pools, workers = self.route(ticket)
        if not pools:
            which = "No pool" if ticket.pool is None else f"No pool named {ticket.pool!r}"
            return Wait(
                "no_pool",
                f"{which} takes {ticket.kind} runs from this tenant. The run starts once the operator "
                f'adds one with kinds = ["{ticket.kind}"] and reloads the daemon.',
            )
        if not workers:
            name = pools[0][0].name
            detail = (
                f"The pool {name!r} has no worker. The run starts once the operator adds one, with "
                f"`pinfold worker add NAME --pool {name}`."
            )
            return Wait("no_worker", detail)
        if ticket.needs_trust and not (workers := workers & self._fleet.trusted):
            detail = (
                "The run has sealed inputs, secrets or git credentials, which go only to trusted workers, and "
                "its pool has none. It starts once the operator adds one, with `pinfold worker add --trusted`."
            )
            return Wait("trusted_worker", detail)
        return self.too_large(ticket.shape, workers)

    def allowed(self, ticket: Ticket) -> int | Wait:
        """Return the workers where no cap or pause stops the ticket, or if there are none, the reason."""
        if pause := self._pauses.get(None) or self._pauses.get(ticket.tenant):
            return pause
        ledger, route = self._ledger, self.route(ticket)
        if not (workers := self._fleet.could_take(ticket, route)):
            return self._none_ready(ticket, route)
        for tenant in (None, ticket.tenant) if self._worker_pauses else ():
            for name, pause in self._worker_pauses.get(tenant, {}).items():
                if not (workers := workers & ~self._fleet.bit(name)):
                    return pause
        cap = self._fairness.accounts[ticket.tenant].share.max_leases
        if cap is not None and ledger.held.of(ticket.tenant).leases >= cap:
            return Wait("tenant_leases", f"This tenant is at its limit of {cap} leases.")
        allowed = 0
        for pool, its in route.pools:
            if ledger.pool_has_room(ticket, pool):
                allowed |= its & workers
        if not allowed:
            return Wait("pool_leases", f"Every pool open to this run is at its limit for {ticket.kind} runs.")
        if not ledger.runner_has_room(ticket):
            return Wait("runner_leases", f"This image's runner is at its limit for {ticket.kind} runs.")
        if not ledger.has_interactive_room(ticket):
            most = ledger.policy.max_interactive_leases
            return Wait("interactive_leases", f"The host is at its limit of {most} sessions and sandboxes.")
        if ticket.long_lived:
            wanted = ledger.charge_for(ticket)
            if wanted.leases and ledger.long_lived_room().leases < 1:
                return _LONG_LIVED_SHARE
            return allowed & self._fleet.long_lived.covering(wanted) or _LONG_LIVED_SHARE
        return allowed

    def _none_ready(self, ticket: Ticket, route: Route) -> Wait:
        rest = "is ready: each is away, draining or set aside. The run starts when one is."
        if ticket.needs_trust and route.workers & ~self._fleet.trusted:
            detail = (
                f"The run has sealed inputs, secrets or git credentials, and no trusted worker for it {rest}"
            )
            return Wait("trusted_worker", detail)
        return Wait("no_worker", f"No worker that could take the run {rest}")

    def crowded(self, ticket: Ticket, allowed: int) -> Wait:
        wanted, free = self._ledger.charge_for(ticket), self._fleet.free
        if wanted.leases:
            if self._ledger.free().leases < 1:
                return Wait(
                    "host_leases", f"The host is at its limit of {self._ledger.capacity.leases} leases."
                )
            if not (with_lease := allowed & free.leases.at_least(1)):
                most = self._fleet.first(allowed).ledger.capacity.leases
                return Wait("worker_leases", f"Each worker for this run is at its limit of {most} leases.")
            allowed = with_lease
        if not allowed & free.memory.at_least(wanted.memory_mb):
            return Wait("memory", f"The run waits for {ticket.shape.memory_mb} MB of free memory.")
        return Wait("cpu", f"The run waits for {ticket.shape.vcpu:g} free vCPU.")
