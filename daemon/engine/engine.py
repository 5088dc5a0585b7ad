"""The engine: the scheduler proposes, the store commits, and each leased run gets one task.

An unfinished run is in exactly one place: parked until its image is ready, queued in the scheduler, or
leased to an attempt. Memory follows the store: it changes in hooks, after a commit.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import trio

from pinfold.daemon.config.host import SchedulerSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, NewRun
from pinfold.daemon.engine.transitions import Grant, RunListener, Transitions
from pinfold.daemon.engine.waiting import Waiting
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.tenants import Tenants
from pinfold.isolation.worker.worker import Host
from pinfold.protocols.api.runs import Failure, RunState
from pinfold.protocols.api.tenants import Tenant
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem, invalid
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.scheduler.policy import Policy, Share
from pinfold.store import leases, runs
from pinfold.store.blobs import Blob
from pinfold.store.db import Db
from pinfold.store.runs import Report, RunRecord
from pinfold.store.store import StorageUnavailable, Store

log = logging.getLogger(__name__)

RENEWALS_PER_LEASE = 3
#: After the drain time, for killed attempts to write their outcomes.
LAST_COMMIT_SECONDS = 5
_EXPIRED = Exit(
    Ending.LOST, detail="The lease expired: a step passed its deadline, or the daemon was paused."
)
_CRASHED = Exit(Ending.LOST, detail="The daemon stopped while the run was in progress.")


@dataclass(slots=True)
class Admission:
    """A run that may be stored. Nothing is, until `Engine.add` commits."""

    run: RunRecord
    inputs: Sequence[Blob]
    #: Set by `Engine.eagerly` if a lease was free.
    attempt: Attempt | None = None


def _ticket(run: RunRecord) -> Ticket:
    return Ticket(run.id, run.tenant, run.kind, run.runner, run.shape, run.priority, run.pool)


class Engine:
    def __init__(
        self,
        store: Store,
        events: EventLog,
        blobs: Blobs,
        tenants: Tenants,
        images: Images,
        host: Host,
        readiness: Readiness,
        tasks: Tasks,
        settings: Callable[[], SchedulerSettings],
        read_policy: Callable[[], Policy],
        drivers: Sequence[Driver[Any]],
    ) -> None:
        self._store = store
        self._events = events
        self._blobs = blobs
        self._tenants = tenants
        self._images = images
        self._host = host
        self._readiness = readiness
        self._tasks = tasks
        self._settings = settings
        self._read_policy = read_policy
        self.drivers = {driver.name: driver for driver in drivers}
        assert len(self.drivers) == len(drivers), "two drivers have one name"
        self.finish_listeners: list[RunListener] = []
        self._transitions = Transitions(events, tenants, self.drivers, self.finish_listeners)
        self.policy = read_policy()
        self.scheduler = Scheduler(self.policy)
        #: By run id.
        self.attempts: dict[str, Attempt] = {}
        self._parked: defaultdict[str, dict[str, Ticket]] = defaultdict(dict)
        self._parked_by_tenant: Counter[str] = Counter()
        #: Runs that have a place in their tenant's queue, and are not committed yet.
        self._arriving: Counter[str] = Counter()
        self._waiting: Waiting[RunRecord] = Waiting()
        self._between_renewals = trio.CancelScope()

    # Admission

    async def admit(
        self, tenant: str, new: NewRun, *, job: str | None = None, step: str | None = None
    ) -> Admission:
        if job is None:
            self.check_room(tenant)
        self.scheduler.check_fits(new.shape)
        kind = new.driver.kind
        pools = [pool.name for pool in self.policy.pools if pool.takes(tenant, kind)]
        if job is None and new.pool not in (None, *pools):  # A job, such as a build, may wait for its pool.
            raise invalid("pool", f"no pool {new.pool!r} takes your {kind} runs; use one of {pools}, or none")
        run = RunRecord(
            id=new_id(new.id_prefix),
            tenant=tenant,
            kind=kind,
            driver=new.driver.name,
            image=new.image,
            runner=await self._images.admit(tenant, new.image),
            shape=new.shape,
            spec=new.spec.model_dump_json(),
            created_at=timestamp(datetime.now(UTC)),
            timeout_seconds=new.timeout_seconds,
            priority=new.priority,
            pool=new.pool,
            max_attempts=new.max_attempts,
            job=job,
            step=step,
            seal=new.seal,
        )
        return Admission(run, new.blobs)

    def queued(self, tenant: str) -> int:
        return self.scheduler.queued(tenant) + self._parked_by_tenant[tenant]

    def check_room(self, tenant: str, count: int = 1) -> None:
        self._readiness.check_accepting()
        self._check_queue(tenant, count)

    def _check_queue(self, tenant: str, count: int) -> None:
        most = self._tenants.max_queued(tenant)
        if count > most:
            raise invalid("runs", f"the tenant's queue holds only {most}; send smaller batches")
        if self.queued(tenant) + self._arriving[tenant] + count > most:
            detail = f"The tenant's queue is full at {most} runs. Retry when some have started."
            raise Problem(429, "queue_full", detail, retry_after=1)

    @contextmanager
    def places(self, tenant: str, count: int) -> Iterator[None]:
        """Around the write that calls `add`, so that requests which overlap cannot share the last places."""
        self._check_queue(tenant, count)
        self._arriving[tenant] += count
        try:
            yield
        finally:
            self._arriving[tenant] -= count

    def add(self, db: Db, admission: Admission) -> RunRecord:
        """Store the run, inside the caller's transaction. It is queued when that commits."""
        attempt = admission.attempt
        grant = self._grant(attempt) if attempt else None
        run = self._transitions.add(db, admission.run, admission.inputs, grant)
        if attempt is None:
            db.on_commit(partial(self._enqueue, _ticket(run)))
            return run

        def begin() -> None:
            admission.attempt, attempt.inputs = None, admission.inputs
            self._tasks.spawn(self._run, attempt, run)

        db.on_commit(begin)
        return run

    @contextmanager
    def eagerly(self, admission: Admission) -> Iterator[None]:
        """As `places`, for one run. If it would start at once, it is leased in the same commit."""
        run = admission.run
        if self._images.get(run.runner) and not self.queued(run.tenant):
            self.scheduler.enqueue(_ticket(run), trio.current_time())
            self._dispatch(but=run.id)
            admission.attempt = self.attempts.get(run.id)
            if self.scheduler.withdraw(run.id):
                self._dispatch()
        try:
            with self.places(run.tenant, 0 if admission.attempt else 1):
                yield
        finally:
            if admission.attempt is not None:
                self._let_go(admission.attempt)
                self._dispatch()

    # The queue

    def _enqueue(self, ticket: Ticket, *, dispatch: bool = True) -> None:
        if self._images.get(ticket.runner) is None:
            if ticket.runner not in self._parked:
                self._tasks.spawn(self._await_image, ticket.runner)
            self._parked[ticket.runner][ticket.run_id] = ticket
            self._parked_by_tenant[ticket.tenant] += 1
            return
        self.scheduler.enqueue(ticket, trio.current_time())
        if dispatch:
            self._dispatch()

    async def _await_image(self, runner: str) -> None:
        failure = None
        try:
            await self._images.ready(runner)
        except Problem as problem:
            failure = Exit(Ending.FAILED_TO_START, detail=problem.detail)
        now = trio.current_time()
        for ticket in self._parked.pop(runner).values():
            self._parked_by_tenant[ticket.tenant] -= 1
            if failure is None:
                self.scheduler.enqueue(ticket, now)
            else:
                self._tasks.spawn(self._end_without_attempt, ticket.tenant, ticket.run_id, None, failure)
        self._dispatch()

    def _withdraw(self, run: RunRecord) -> bool:
        if self._parked.get(run.runner, {}).pop(run.id, None):
            self._parked_by_tenant[run.tenant] -= 1
            return True
        return self.scheduler.withdraw(run.id)

    def waiting_for(self, run: RunRecord) -> Failure | None:
        if run.id in self._parked.get(run.runner, ()):
            return Failure(code="image", detail="Its image is being provisioned.")
        wait = self.scheduler.waiting_for(run.id)
        return None if wait is None else Failure(code=wait.code, detail=wait.detail)

    def _dispatch(self, but: str | None = None) -> None:
        for lease in () if self._readiness.draining else self.scheduler.schedule(trio.current_time()):
            attempt = Attempt(lease, self._host, self._images, self._blobs, self._events, self._settings)
            self.attempts[lease.ticket.run_id] = attempt
            if lease.ticket.run_id != but:
                self._tasks.spawn(self._run, attempt, None)

    def set_share(self, tenant: Tenant) -> None:
        self.scheduler.set_share(tenant.name, Share(tenant.weight, tenant.max_leases))
        self.reconfigure()

    def reconfigure(self) -> None:
        self.policy = self._read_policy()
        self.scheduler.set_policy(self.policy)
        self._between_renewals.cancel()  # A shorter lease would expire before the old pause is over.
        self._dispatch()

    # Attempts

    def _expiry(self) -> str:
        return timestamp(datetime.now(UTC) + timedelta(seconds=self.policy.lease_seconds))

    def _grant(self, attempt: Attempt) -> Grant:
        return Grant(attempt.id, attempt.lease.pool, self._expiry())

    def _lease(self, db: Db, attempt: Attempt) -> RunRecord:
        run = runs.get(db, attempt.tenant, attempt.lease.ticket.run_id)
        return self._transitions.lease(db, run, self._grant(attempt))

    async def _run(self, attempt: Attempt, leased: RunRecord | None) -> None:
        run = leased or await self._store.write_with_retry(lambda db: self._lease(db, attempt))
        try:
            driver = self.drivers[run.driver]
            spec = driver.spec.model_validate_json(run.spec)
            report = await attempt.perform(
                run, partial(driver.run, attempt, spec), partial(driver.report_for_exit, spec)
            )
            if not self.scheduler.renew(run.id, trio.current_time()):
                report, attempt.kept = self._transitions.report_without_attempt(run, _EXPIRED), []
            attempt.deadline = math.inf  # The outcome is known, and waits for the disk if it must.
            await self._store.write_with_retry(
                lambda db: self._conclude(db, run, attempt.id, report, attempt)
            )
        except Exception:
            log.exception("an outcome could not be stored", extra={"fields": {"run": run.id}})
            fault = Exit(Ending.LOST, detail="The daemon could not store the outcome; its log has the cause.")
            await self._end_without_attempt(run.tenant, run.id, attempt.id, fault)
        finally:
            if attempt.box is not None:
                self._host.discard(attempt.box)

    async def _end_without_attempt(
        self, tenant: str, run_id: str, attempt_id: str | None, exit: Exit
    ) -> None:
        def end(db: Db) -> None:
            run = runs.get(db, tenant, run_id)
            self._conclude(db, run, attempt_id, self._transitions.report_without_attempt(run, exit))

        await self._store.write_with_retry(end)

    def _conclude(
        self, db: Db, run: RunRecord, attempt_id: str | None, report: Report, attempt: Attempt | None = None
    ) -> None:
        left = (attempt.output.rest(), attempt.kept) if attempt else ()
        db.on_commit(partial(self._concluded, self._transitions.conclude(db, run, attempt_id, report, *left)))

    def _concluded(self, run: RunRecord) -> None:
        if attempt := self.attempts.get(run.id):
            self._let_go(attempt)
        if run.report is None:
            self._enqueue(_ticket(run), dispatch=False)
        else:
            self._waiting.wake(run.id, run)
            fields = {"run": run.id, "tenant": run.tenant, "kind": run.kind, "ending": run.report.exit.ending}
            level = logging.WARNING if run.report.exit.ending is Ending.LOST else logging.DEBUG
            log.log(level, "run finished", extra={"fields": fields})
        self._dispatch()

    def _let_go(self, attempt: Attempt) -> None:
        run_id = attempt.lease.ticket.run_id
        del self.attempts[run_id]
        self._waiting.wake(attempt.id, None)
        if not self.scheduler.release(run_id, trio.current_time()):
            self._expire()

    def _expire(self) -> None:
        for lease in self.scheduler.expire(trio.current_time()):
            if attempt := self.attempts.get(lease.ticket.run_id):
                attempt.stop(_EXPIRED.ending, _EXPIRED.detail, at_once=True)

    async def keep_leases(self) -> None:
        while True:
            with trio.CancelScope() as self._between_renewals:
                await trio.sleep(self.policy.lease_seconds / RENEWALS_PER_LEASE)
            now = trio.current_time()
            renewed = [
                a.id for r, a in self.attempts.items() if now < a.deadline and self.scheduler.renew(r, now)
            ]
            self._expire()
            self._dispatch()
            if renewed:
                self._tasks.spawn(self._record_renewals, renewed)

    async def _record_renewals(self, attempt_ids: list[str]) -> None:
        # The stored deadline only informs: a restart voids every lease.
        with suppress(StorageUnavailable):
            await self._store.write(lambda db: leases.renew(db, attempt_ids, self._expiry()))

    # From outside

    async def finished(self, tenant: str, run_id: str, timeout: float = math.inf) -> RunRecord:
        """The run once it is finished, or as it is when `timeout` has passed."""
        with self._waiting.on(run_id) as waiter:
            attempt = self.attempts.get(run_id)
            if attempt is None or attempt.tenant != tenant or not timeout:
                run = await self._store.read(lambda db: runs.get(db, tenant, run_id))
                if run.state is RunState.FINISHED or not timeout:
                    return run
            if finished := await waiter.wait(timeout):
                return finished
        return await self._store.read(lambda db: runs.get(db, tenant, run_id))

    def cancel(self, db: Db, tenant: str, run_id: str) -> None:
        """Inside the caller's transaction. The run never starts again; a finished one stays as it is."""
        runs.mark_cancelled(db, tenant, run_id)
        db.on_commit(partial(self._stop, runs.get(db, tenant, run_id, spec=False)))

    def _stop(self, run: RunRecord) -> None:
        if attempt := self.attempts.get(run.id):
            attempt.stop(Ending.CANCELLED)
        elif self._withdraw(run):
            self._tasks.spawn(self._end_without_attempt, run.tenant, run.id, None, Exit(Ending.CANCELLED))

    async def remove_unleased_sandboxes(self) -> None:
        leased = {attempt.box.id for attempt in self.attempts.values() if attempt.box is not None}
        if found := await self._host.sweep(leased):
            fields = {"sandboxes": " ".join(found)}
            log.warning("removed sandboxes that had no lease", extra={"fields": fields})

    async def recover(self) -> None:
        """Queue what was waiting, and count every attempt that held a lease as lost."""
        held, waiting = await self._store.read(lambda db: (leases.held(db, None), list(runs.queued(db))))
        for run_id, tenant, kind, runner, shape, priority, pool, cancelled in waiting:
            if cancelled:
                self._tasks.spawn(self._end_without_attempt, tenant, run_id, None, Exit(Ending.CANCELLED))
            else:
                ticket = Ticket(run_id, tenant, Kind(kind), runner, runs.parse_shape(shape), priority, pool)
                self._enqueue(ticket, dispatch=False)
        async with trio.open_nursery() as nursery:
            for row in held:
                nursery.start_soon(
                    self._end_without_attempt, row["tenant"], row["run"], row["attempt"], _CRASHED
                )
        self._dispatch()

    async def drain(self, seconds: float) -> None:
        await self._until_idle(seconds)
        for attempt in list(self.attempts.values()):
            attempt.stop(_CRASHED.ending, _CRASHED.detail)
        await self._until_idle(LAST_COMMIT_SECONDS)

    async def _until_idle(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            while self.attempts:
                with self._waiting.on(next(iter(self.attempts.values())).id) as waiter:
                    await waiter.wait()
