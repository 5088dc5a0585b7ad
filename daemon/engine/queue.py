"""Runs that wait: parked until their image is ready or a pause is over, and then in the scheduler's queue."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import trio

from pinfold.daemon.engine.pauses import HOST
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.tasks import Tasks
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.problems import Problem, invalid
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.store.runs import RunRecord

SHOWN_PARKED = 10


def ticket_of(run: RunRecord) -> Ticket:
    return Ticket(
        *(run.id, run.tenant, run.kind, run.runner, run.shape, run.priority, run.pool, run.timeout_seconds),
        *(run.needs_trust, run.worker, run.pinned),
    )


class RunQueue:
    def __init__(
        self,
        scheduler: Scheduler,
        images: Images,
        tasks: Tasks,
        max_queued: Callable[[str], int],
        on_image_ready: Callable[[], None],
        on_image_failed: Callable[[list[Ticket], Problem], None],
    ) -> None:
        self._scheduler = scheduler
        self._images = images
        self._tasks = tasks
        self._max_queued = max_queued
        self._on_image_ready = on_image_ready
        self._on_image_failed = on_image_failed
        self._parked: defaultdict[str, dict[str, Ticket]] = defaultdict(dict)
        self._parked_by_tenant: Counter[str] = Counter()
        #: The runs that met a fault of the host and are sitting out a pause, by run id.
        self._resting: dict[str, Failure] = {}
        #: Runs that have a place in their tenant's queue, and are not committed yet.
        self._arriving: Counter[str] = Counter()

    def length(self, tenant: str) -> int:
        return self._scheduler.queued(tenant) + self._parked_by_tenant[tenant]

    def check_room(self, tenant: str, count: int) -> None:
        most = self._max_queued(tenant)
        if count > most:
            raise invalid("runs", f"the tenant's queue holds only {most}; send smaller batches")
        if self.length(tenant) + self._arriving[tenant] + count > most:
            detail = f"The tenant's queue is full at {most} runs. Retry when some have started."
            raise Problem(429, "queue_full", detail, retry_after=1)

    @contextmanager
    def reserve(self, tenant: str, count: int) -> Iterator[None]:
        """Hold room while runs are being stored, so that requests which overlap cannot share the last places."""
        self.check_room(tenant, count)
        self._arriving[tenant] += count
        try:
            yield
        finally:
            self._arriving[tenant] -= count

    def add(self, ticket: Ticket) -> None:
        self.add_all([ticket])

    def add_all(self, tickets: Iterable[Ticket]) -> None:
        ready = []
        for ticket in tickets:
            if self._images.get(ticket.runner) is not None:
                ready.append(ticket)
                continue
            if ticket.runner not in self._parked:
                self._tasks.spawn(self._await_image, ticket.runner)
            self._parked[ticket.runner][ticket.run_id] = ticket
            self._parked_by_tenant[ticket.tenant] += 1
        self._enqueue(ready)

    def _enqueue(self, tickets: Iterable[Ticket]) -> None:
        gc.disable()  # A backlog makes no garbage, and collections would more than double the time.
        try:
            self._scheduler.enqueue_all(tickets, trio.current_time())
        finally:
            gc.enable()

    def add_later(self, ticket: Ticket, seconds: float, why: Failure) -> None:
        async def wake() -> None:
            await trio.sleep(seconds)
            if self._resting.pop(ticket.run_id, None):
                self._parked_by_tenant[ticket.tenant] -= 1
                self.add(ticket)
                self._on_image_ready()

        self._resting[ticket.run_id] = why
        self._parked_by_tenant[ticket.tenant] += 1
        self._tasks.spawn(wake)

    async def _await_image(self, runner: str) -> None:
        failure = None
        try:
            await self._images.ready(runner)
        except Problem as problem:
            failure = problem
        tickets = list(self._parked.pop(runner).values())
        self._parked_by_tenant.subtract(ticket.tenant for ticket in tickets)
        if failure is None:
            self._enqueue(tickets)
        else:
            self._on_image_failed(tickets, failure)
        self._on_image_ready()

    def withdraw(self, run: RunRecord) -> bool:
        """Take a run out of the queue. Return False if it is not waiting."""
        if self._parked.get(run.runner, {}).pop(run.id, None) or self._resting.pop(run.id, None):
            self._parked_by_tenant[run.tenant] -= 1
            return True
        return self._scheduler.withdraw(run.id)

    def upcoming(self, tenant: str | None) -> list[Ticket]:
        """List the scheduler's upcoming tickets, and then the first few that wait for each image."""
        parked = (
            ticket for tickets in self._parked.values() for ticket in islice(tickets.values(), SHOWN_PARKED)
        )
        return self._scheduler.upcoming(tenant) + [
            ticket for ticket in parked if tenant in (None, ticket.tenant)
        ]

    def waiting_for(self, run: RunRecord) -> Failure | None:
        if why := self._resting.get(run.id):
            return why
        if run.id in self._parked.get(run.runner, ()):
            if setback := self._images.setback(run.runner):
                return Failure(
                    code=HOST, detail=f"Its image waits for the host, and is tried again. {setback}"
                )
            return Failure(code="image", detail="Its image is being provisioned.")
        wait = self._scheduler.waiting_for(run.id)
        return None if wait is None else Failure(code=wait.code, detail=wait.detail)
