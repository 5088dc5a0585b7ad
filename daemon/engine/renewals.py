"""Keeps each worker's leases. A lease is renewed only once its worker has answered, and none waits for another."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import trio

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.workers.registry import Member, Registry
from pinfold.protocols.model import timestamp
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.facts import SandboxStatus
from pinfold.scheduler.machine import Scheduler
from pinfold.store import leases
from pinfold.store.store import StorageUnavailable, Store

#: Leases are renewed often, since an absence is survived only for what is left of the lease.
RENEWALS_PER_LEASE = 10
#: A worker that misses this many renewals in a row is silent. They are counted, not timed, so that a paused daemon does
#: not blame the worker.
MAX_UNANSWERED = 3
#: The stored deadline only informs. After a restart, the worker says which leases still stand.
WRITES_PER_LEASE = 3
#: A worker that does not answer holds up the daemon's stop, or its start, for at most this long.
PATIENCE_SECONDS = 5


@dataclass(slots=True)
class _Watch:
    #: The attempts, by their ids.
    attempts: dict[str, Attempt] = field(default_factory=dict)
    unanswered: int = 0
    written_at: float = -math.inf


@dataclass(slots=True)
class Listing:
    """What a worker had when this daemon first heard from it."""

    heard: trio.Event = field(default_factory=trio.Event)
    sandboxes: dict[str, SandboxStatus] = field(default_factory=dict)
    process: str | None = None


class Renewals:
    def __init__(
        self,
        workers: Registry,
        scheduler: Scheduler,
        store: Store,
        tasks: Tasks,
        lease_seconds: Callable[[], float],
    ) -> None:
        self._workers = workers
        self._scheduler = scheduler
        self._store = store
        self._tasks = tasks
        self._lease_seconds = lease_seconds
        self._watches: dict[Member, _Watch] = {}
        self._resting = trio.CancelScope()
        #: Until every attempt of the last daemon's is known, no sandbox can be called unleased.
        self._recovered = False

    def expiry(self) -> str:
        return timestamp(datetime.now(UTC) + timedelta(seconds=self._lease_seconds()))

    def _watch(self, worker: Member) -> _Watch:
        return self._watches.setdefault(worker, _Watch()) if not worker.removed else _Watch()

    def add(self, attempt: Attempt) -> None:
        self._watch(attempt.worker).attempts[attempt.id] = attempt

    def remove(self, attempt: Attempt) -> None:
        self._watch(attempt.worker).attempts.pop(attempt.id, None)

    def worker_changed(self, worker: Member) -> None:
        if worker.removed:
            self._watches.pop(worker, None)
        elif self._recovered and worker.link.in_contact:
            self._tasks.spawn(self._renew, worker)

    def hurry(self) -> None:
        """Renew now, since a lease that was just shortened would expire before the present pause is over."""
        self._resting.cancel()

    async def keep(self, expire: Callable[[], None]) -> None:
        """Renew leases until cancelled. Call `expire` at each deadline, and before each round."""
        while True:
            due = trio.current_time() + self._lease_seconds() / RENEWALS_PER_LEASE
            with trio.CancelScope() as self._resting:
                while (deadline := self._scheduler.next_deadline()) < due:
                    await trio.sleep_until(deadline)
                    expire()
                await trio.sleep_until(due)
            expire()
            for worker in self._workers:
                watch = self._watch(worker)
                if watch.unanswered >= MAX_UNANSWERED:
                    self._mark(worker, silent=True)
                watch.unanswered += not self._resting.cancel_called
                self._tasks.spawn(self._renew, worker)

    def _mark(self, worker: Member, *, silent: bool) -> None:
        if worker.silent != silent and not worker.removed:
            worker.silent = silent
            self._workers.changed(worker.name)

    async def renew_all(self, seconds: float = PATIENCE_SECONDS) -> None:
        with trio.move_on_after(seconds):
            async with trio.open_nursery() as nursery:
                for worker in self._workers:
                    if worker.answers:
                        nursery.start_soon(self._renew, worker)

    async def _renew(self, worker: Member) -> None:
        if worker.link.id() is None:
            return
        watch, now, sandboxes = self._watch(worker), trio.current_time(), None
        asked = [a for a in watch.attempts.values() if now < a.deadline and not a.expired]
        with trio.move_on_after(self._lease_seconds()), suppress(WorkerError):
            sandboxes = await worker.client.renew([attempt.id for attempt in asked])
        if sandboxes is None:
            return
        # Counted from the answer, so that the worker has ended a guest before its run is tried elsewhere.
        now = trio.current_time()
        renewed = [
            attempt.id
            for attempt in asked
            if attempt.id in watch.attempts and self._scheduler.renew(attempt.lease.ticket.run_id, now)
        ]
        self._destroy_unleased(worker, sandboxes)
        watch.unanswered = 0
        self._mark(worker, silent=False)
        if renewed and now - watch.written_at >= self._lease_seconds() / WRITES_PER_LEASE:
            watch.written_at = now
            with suppress(StorageUnavailable):
                await self._store.write(lambda db: leases.renew(db, renewed, self.expiry()))

    def _destroy_unleased(self, worker: Member, sandboxes: Iterable[SandboxStatus]) -> None:
        leased = self._watch(worker).attempts
        for sandbox in sandboxes if self._recovered else ():
            if sandbox.id not in leased:
                worker.client.destroy(sandbox.id)

    # The daemon's start

    def take_over(self, worker: Member, attempt_ids: Sequence[str]) -> Listing:
        """Renew the last daemon's leases as soon as the worker is there."""
        listing = Listing()

        async def ask() -> None:
            while not worker.removed:
                with suppress(WorkerError):
                    listing.sandboxes = {box.id: box for box in await worker.client.renew(attempt_ids)}
                    listing.process = worker.link.id()
                    return listing.heard.set()
                await trio.sleep(self._lease_seconds() / RENEWALS_PER_LEASE)

        self._tasks.spawn(ask)
        return listing

    def begin(self) -> None:
        """Begin normal renewals. Call this once every recovered attempt has been added."""
        self._recovered = True
        for worker in self._workers:
            self.worker_changed(worker)
