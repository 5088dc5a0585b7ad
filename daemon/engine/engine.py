"""The engine: the scheduler proposes, the store commits, and each leased run gets one task.

An unfinished run is in exactly one place: in the queue, or leased to an attempt. Memory follows the store: it
changes in hooks, after a commit.
"""

import logging
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import trio

from pinfold.daemon.config.host import SchedulerSettings
from pinfold.daemon.engine.admission import Admission, check_limits, check_pool, record_of
from pinfold.daemon.engine.attempt import Attempt, Recalled
from pinfold.daemon.engine.checkpoints import Checkpoints
from pinfold.daemon.engine.drivers import Driver, NewRun
from pinfold.daemon.engine.executor import INTERRUPTED, Executor, Work
from pinfold.daemon.engine.files_ahead import FilesAhead
from pinfold.daemon.engine.pauses import HOST, Pauses
from pinfold.daemon.engine.queue import RunQueue, ticket_of
from pinfold.daemon.engine.recovery import Recovery, until_resumed
from pinfold.daemon.engine.renewals import Renewals
from pinfold.daemon.engine.setbacks import Setbacks, blames_worker
from pinfold.daemon.engine.transitions import Grant, RunListener, Transitions
from pinfold.daemon.engine.waiting import Waiting
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.tenants import Tenants
from pinfold.daemon.workers.registry import Member, Registry
from pinfold.isolation.sharing.turns import turn
from pinfold.protocols.api.runs import Failure, RunState
from pinfold.protocols.api.tenants import Tenant
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.ids import new_id
from pinfold.protocols.people import is_limited, working_for
from pinfold.protocols.placement import LOCAL
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import HostUnavailable
from pinfold.scheduler.leases import Lease, Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.scheduler.policy import Policy, Share
from pinfold.store import leftovers, runs
from pinfold.store.db import Db
from pinfold.store.runs import Report, RunRecord
from pinfold.store.store import Store

log = logging.getLogger(__name__)

#: How long killed attempts have to write their outcomes, after the drain time.
LAST_COMMIT_SECONDS = 5
#: When many waiting runs end at once, this many share a turn.
ENDINGS_PER_TURN = 10
#: A run's rows take about this much, beside its spec.
RUN_BYTES = 4096
_EXPIRED = Exit(
    Ending.LOST, detail="The lease expired: a step passed its deadline, or the daemon was paused."
)
_SILENT = "The lease expired: its worker did not answer in time."
_REMOVED = "Its worker was removed."
_AWAY = "Its worker went away before it had started."


class Engine:
    def __init__(
        self,
        store: Store,
        events: EventLog,
        blobs: Blobs,
        tenants: Tenants,
        images: Images,
        workers: Registry,
        readiness: Readiness,
        tasks: Tasks,
        settings: Callable[[], SchedulerSettings],
        read_policy: Callable[[], Policy],
        drivers: Sequence[Driver[Any]],
    ) -> None:
        self._store = store
        self._blobs = blobs
        self._images = images
        self._workers = workers
        self._readiness = readiness
        self._tasks = tasks
        self._settings = settings
        self._read_policy = read_policy
        self.drivers = {driver.name: driver for driver in drivers}
        assert len(self.drivers) == len(drivers), "two drivers have one name"
        self.finish_listeners: list[RunListener] = []
        self.policy = read_policy()
        self.scheduler = Scheduler(self.policy)
        #: By run id.
        self.attempts: dict[str, Attempt] = {}
        self._files_ahead = FilesAhead(store, tenants)
        self._checkpoints = Checkpoints(store, events)
        self._setbacks = Setbacks(workers, self.scheduler, tasks)
        self._renewals = Renewals(workers, self.scheduler, store, tasks, lambda: self.policy.lease_seconds)
        self._executor = Executor(images, self.drivers, lambda: settings().files_wait_seconds)
        self._recovery = Recovery(
            store, workers, self.scheduler, self._renewals, self._checkpoints, self._executor
        )
        self._transitions = Transitions(
            events, tenants, self._executor.report_without_attempt, self.finish_listeners
        )
        self._queue = RunQueue(
            self.scheduler, images, tasks, tenants.max_queued, self._dispatch, self._fail_parked
        )
        self._pauses = Pauses(self.scheduler, tasks, self._dispatch)
        self._waiting: Waiting[RunRecord] = Waiting()
        workers.listeners.append(self._worker_changed)

    # Admission

    async def admit(
        self, tenant: str, new: NewRun, *, job: str | None = None, step: str | None = None
    ) -> Admission:
        if job is None:
            self.check_room(tenant)
        check_limits(new, self._settings())
        self.scheduler.check_fits(new.shape)
        check_pool(tenant, new, self.policy, job)
        runner = new.runner or await self._images.admit(tenant, new.image)
        return Admission(record_of(tenant, new, runner, job, step), new.blobs)

    def queued(self, tenant: str) -> int:
        return self._queue.length(tenant)

    def upcoming(self, tenant: str | None) -> list[Ticket]:
        return self._queue.upcoming(tenant)

    def waiting_for(self, run: RunRecord) -> Failure | None:
        return self.waiting_for_files(run.id) or self._queue.waiting_for(run)

    def waiting_for_files(self, run_id: str) -> Failure | None:
        """Say so if the run's guest is lost, and its outcome waits for the worker that has its files."""
        attempt = self.attempts.get(run_id)
        if attempt is None or attempt.files_wait is None or attempt.worker.answers:
            return None
        detail = (
            f"Its processes are lost, and its files are on the worker {attempt.worker.name!r}, which is away. "
            f"They are saved if it is back by {attempt.files_wait.until}, unless the operator removes it."
        )
        return Failure(code="worker_files", detail=detail)

    def check_room(self, tenant: str, count: int = 1) -> None:
        self._readiness.check_accepting()
        self._readiness.data.check(tenant, count * RUN_BYTES)
        self._queue.check_room(tenant, count)

    def reserve(self, tenant: str, count: int) -> AbstractContextManager[None]:
        """Hold room in the tenant's queue, around the write that calls `add`."""
        return self._queue.reserve(tenant, count)

    @contextmanager
    def reserve_or_lease(self, admission: Admission) -> Iterator[None]:
        """Hold room for one run. If a lease is free, `add` grants it in the same commit."""
        run = admission.run
        if self._images.get(run.runner) and not self.queued(run.tenant):
            self.scheduler.enqueue(ticket_of(run), trio.current_time())
            self._dispatch(but=run.id)
            admission.attempt = self.attempts.get(run.id)
            if self.scheduler.withdraw(run.id):
                self._dispatch()
        if admission.attempt:
            self._tasks.spawn(self._create_and_run, admission.attempt, run, tenant=run.tenant)
        try:
            with self.reserve(run.tenant, 0 if admission.attempt else 1):
                yield
        finally:
            if admission.attempt is not None:
                self._let_go(admission.attempt)
                self._dispatch()

    @asynccontextmanager
    async def storing_inputs(self, admissions: Sequence[Admission]) -> AsyncIterator[None]:
        """Store one tenant's unsealed runs' inputs ahead of the write that calls `add`, to keep that write short."""
        inputs = [(each.run.id, blob) for each in admissions for blob in each.inputs]
        async with self._files_ahead.inputs(admissions[0].run.tenant, inputs) as stored:
            for each in admissions:
                each.inputs_stored = stored
            yield

    def add(self, db: Db, admission: Admission) -> RunRecord:
        """Store the run, inside the caller's transaction. It is queued when that commits."""
        attempt = admission.attempt
        if admission.inputs_stored:
            leftovers.arrived(db, admission.run.id)
        run = self._transitions.add(
            db,
            admission.run,
            () if admission.inputs_stored else admission.inputs,
            self._grant(attempt) if attempt else None,
        )

        def begin() -> None:
            self._readiness.data.charge(run.tenant, RUN_BYTES)
            if attempt is None:
                self._queue.add(ticket_of(run))
                self._dispatch()
            else:
                admission.attempt, attempt.inputs = None, {blob.digest: blob for blob in admission.inputs}
                attempt.run = run
                attempt.settled.set()

        db.on_commit(begin)
        return run

    # Leases

    def set_share(self, tenant: Tenant) -> None:
        self.scheduler.set_share(tenant.name, Share(tenant.weight, tenant.max_leases))
        self.reconfigure()

    def reconfigure(self) -> None:
        before, self.policy = self.policy, self._read_policy()
        self.scheduler.set_policy(self.policy)
        if self.policy.lease_seconds != before.lease_seconds:
            self._renewals.hurry()
        self._dispatch()

    def _worker_changed(self, worker: Member) -> None:
        self._renewals.worker_changed(worker)
        self.reconfigure()
        if not worker.answers:
            for attempt in [attempt for attempt in self.attempts.values() if attempt.worker is worker]:
                self._leave(attempt)

    def _leave(self, attempt: Attempt) -> None:
        """Handle an attempt whose worker does not answer. Until its deadline, it moves only if it has not started."""
        worker = attempt.worker
        if worker.removed or attempt.expired:
            attempt.recall(_AWAY)
            attempt.stop(Ending.LOST, _REMOVED if worker.removed else _SILENT, at_once=True)
            # The daemon itself replaces the local worker. Another is waited for only if it has files.
            is_awaited = worker.is_local or self._executor.has_files(attempt)
            if worker.removed or (worker.silent and not is_awaited):
                attempt.give_up()
        elif not attempt.launched and self.scheduler.could_take(attempt.lease.ticket):
            attempt.recall(_AWAY)

    def _dispatch(self, but: str | None = None) -> None:
        self._pauses.during(None, self._readiness.reason_to_wait)
        self._pauses.during(None, self._readiness.reason_to_avoid_host, LOCAL)
        for lease in () if self._readiness.draining else self.scheduler.schedule(trio.current_time()):
            attempt = self._new_attempt(new_id("att"), lease)
            if lease.ticket.run_id != but:
                self._tasks.spawn(self._lease_and_run, attempt, tenant=attempt.tenant)

    def _new_attempt(self, attempt_id: str, lease: Lease) -> Attempt:
        worker = self._workers.get(lease.worker)
        assert worker is not None
        attempt = Attempt(
            attempt_id, lease, worker, self._blobs, self._checkpoints, lambda: self._settings().step_seconds
        )
        self.attempts[lease.ticket.run_id] = attempt
        self._renewals.add(attempt)
        return attempt

    def _grant(self, attempt: Attempt) -> Grant:
        worker = attempt.worker
        return Grant(attempt.id, attempt.lease.pool, self._renewals.expiry(), worker.name, worker.link.id())

    def _let_go(self, attempt: Attempt) -> None:
        run_id = attempt.lease.ticket.run_id
        del self.attempts[run_id]
        attempt.ahead.cancel()
        attempt.settled.set()
        self._renewals.remove(attempt)
        attempt.worker.client.destroy(attempt.id)
        self._waiting.wake(attempt.id, None)
        if not self.scheduler.release(run_id, trio.current_time()):
            self._expire()

    def _expire(self) -> None:
        for lease in self.scheduler.expire(trio.current_time()):
            if attempt := self.attempts.get(lease.ticket.run_id):
                attempt.expired = True
                if attempt.worker.answers:
                    if not (attempt.launched or attempt.stopped) and trio.current_time() >= attempt.deadline:
                        attempt.refusal = HostUnavailable("a step before the launch passed its deadline")
                    attempt.stop(_EXPIRED.ending, _EXPIRED.detail, at_once=True)
                else:
                    self._leave(attempt)

    async def keep_leases(self) -> None:
        def expire() -> None:
            self._expire()
            self._setbacks.look_at(self.attempts.values())
            self._dispatch()

        await self._renewals.keep(expire)

    async def hand_over(self) -> None:
        """Renew every lease before another daemon takes over, so that it has the whole of each to start in."""
        await self._renewals.renew_all()

    # Attempts

    async def _lease_and_run(self, attempt: Attempt) -> None:
        def lease(db: Db) -> RunRecord:
            run = runs.get(db, attempt.tenant, attempt.lease.ticket.run_id)
            return self._transitions.lease(db, run, self._grant(attempt))

        await self._run(attempt, self._executor.start(attempt, await self._store.write_with_retry(lease)))

    async def _create_and_run(self, attempt: Attempt, run: RunRecord) -> None:
        """Create the sandbox while the run and its lease are being stored, and then run. If that fails, do not run."""
        await self._executor.create_ahead(attempt, run)
        if not attempt.settled.is_set():
            await attempt.settled.wait()
        if self.attempts.get(run.id) is attempt:
            await self._run(attempt, self._executor.start(attempt, attempt.run))

    async def _run(self, attempt: Attempt, work: Work) -> None:
        run = attempt.run
        try:
            with working_for(run.opened_by):
                report = await self._executor.perform(attempt, work)
            if (
                not self.scheduler.renew(run.id, trio.current_time())
                and report.exit.ending is not Ending.LOST
            ):
                report = await self._executor.abandon(attempt, _EXPIRED)
            attempt.deadline = math.inf  # The outcome is known, and waits for the disk if it must.
            self._charge_results(attempt)
            with self._blobs.keeping(attempt.kept):
                if attempt.kept:
                    attempt.kept = await self._files_ahead.outputs(run, attempt.kept)
                await self._store.write_with_retry(
                    partial(self._defer if self._is_excused(attempt) else self._end, attempt, report)
                )
        except Exception:
            log.exception("an outcome could not be stored", extra={"fields": {"run": run.id}})
            fault = Exit(Ending.LOST, detail="The daemon could not store the outcome; its log has the cause.")
            await self._end_without_attempt(run.tenant, run.id, attempt.id, fault)

    def _charge_results(self, attempt: Attempt) -> None:
        tenant, readiness = attempt.tenant, self._readiness
        readiness.data.charge(tenant, attempt.output.size + sum(blob.size for blob in attempt.kept))
        self._pauses.during(tenant, partial(readiness.reason_to_wait, tenant))

    def _is_excused(self, attempt: Attempt) -> bool:
        if attempt.launched and attempt.setback is None:
            self._pauses.guest_ran(attempt.tenant, attempt.worker.name)
        return self._setbacks.excuses(attempt)

    def _end(self, attempt: Attempt, report: Report, db: Db) -> None:
        self._conclude(db, attempt.run, attempt.id, report, attempt)

    def _defer(self, attempt: Attempt, report: Report, db: Db) -> None:
        run = attempt.run
        if runs.get(db, run.tenant, run.id, spec=False).cancelled:
            return self._end(attempt, self._executor.report_without_attempt(run, Exit(Ending.CANCELLED)), db)
        setback = attempt.setback
        assert setback is not None
        fault = setback.__cause__ if isinstance(setback, Problem) else None
        cause = str(fault or setback).rstrip(".")
        reason = f"The host cannot start runs now ({cause}). They start by themselves when it can."
        self._transitions.defer(db, run, attempt.id, _AWAY if isinstance(setback, Recalled) else reason)

        def rest() -> None:
            if not isinstance(setback, Recalled):
                worker = attempt.worker.name if blames_worker(setback) else None
                self._pauses.after_fault(run.tenant, worker, reason)
            self._let_go(attempt)
            ticket, seconds = self._setbacks.ticket(run), self._setbacks.pause_seconds(run.id)
            if seconds:
                self._queue.add_later(ticket, seconds, Failure(code=HOST, detail=reason))
            else:
                self._queue.add(ticket)
            self._dispatch()

        db.on_commit(rest)

    def _fail_parked(self, tickets: Sequence[Ticket], problem: Problem) -> None:
        exit = Exit(Ending.FAILED_TO_START, detail=problem.detail)
        self._end_waiting((ticket.tenant, ticket.run_id, exit) for ticket in tickets)

    def _end_waiting(self, endings: Iterable[tuple[str, str, Exit]]) -> None:
        """Finish runs that have left the queue, each given as (tenant, run id, exit). There may be very many."""
        by_tenant = defaultdict(list)
        for tenant, run_id, exit in endings:
            by_tenant[tenant].append((run_id, exit))
        for tenant, its in by_tenant.items():
            self._tasks.spawn(self._end_in_turns, tenant, its, tenant=tenant)

    async def _end_in_turns(self, tenant: str, endings: list[tuple[str, Exit]]) -> None:
        async def end(run_id: str, exit: Exit) -> None:
            try:
                await self._end_without_attempt(tenant, run_id, None, exit)
            except Exception:
                log.exception("an outcome could not be stored", extra={"fields": {"run": run_id}})

        for start in range(0, len(endings), ENDINGS_PER_TURN):
            async with turn(), trio.open_nursery() as nursery:
                for ending in endings[start : start + ENDINGS_PER_TURN]:
                    nursery.start_soon(end, *ending)

    async def _end_without_attempt(
        self, tenant: str, run_id: str, attempt_id: str | None, exit: Exit
    ) -> None:
        def end(db: Db) -> None:
            run = runs.get(db, tenant, run_id)
            self._conclude(db, run, attempt_id, self._executor.report_without_attempt(run, exit))

        await self._store.write_with_retry(end)

    def _conclude(
        self, db: Db, run: RunRecord, attempt_id: str | None, report: Report, attempt: Attempt | None = None
    ) -> None:
        left = ([*attempt.output.rest(), *attempt.last_events], attempt.kept) if attempt else ()
        db.on_commit(partial(self._concluded, self._transitions.conclude(db, run, attempt_id, report, *left)))

    def _concluded(self, run: RunRecord) -> None:
        if attempt := self.attempts.get(run.id):
            self._let_go(attempt)
            if run.report is None:
                self._setbacks.turn_away(attempt)
        if run.report is None:
            self._queue.add(self._setbacks.ticket(run))
        else:
            self._setbacks.forget(run.id)
            self._waiting.wake(run.id, run)
            fields = {"run": run.id, "tenant": run.tenant, "kind": run.kind, "ending": run.report.exit.ending}
            level = logging.WARNING if run.report.exit.ending is Ending.LOST else logging.DEBUG
            log.log(level, "run finished", extra={"fields": fields})
        self._dispatch()

    # From outside

    async def finished(self, tenant: str, run_id: str, timeout: float = math.inf) -> RunRecord:
        """The run once it is finished, or as it is when `timeout` has passed."""
        with self._waiting.on(run_id) as waiter:
            attempt = self.attempts.get(run_id)
            if attempt is None or attempt.tenant != tenant or not timeout or is_limited():
                run = await self._store.read(lambda db: runs.get(db, tenant, run_id))
                if run.state is RunState.FINISHED or not timeout:
                    return run
                del run  # Its spec may be large, and many may wait.
            if finished := await waiter.wait(timeout):
                return finished
        return await self._store.read(lambda db: runs.get(db, tenant, run_id))

    def cancel(self, db: Db, tenant: str, run_id: str) -> None:
        """Cancel a run, in the caller's transaction. It never starts again, and a finished run stays as it is."""
        runs.mark_cancelled(db, tenant, run_id)
        db.on_commit(partial(self._stop, runs.get(db, tenant, run_id, spec=False)))

    def discard(self, db: Db, tenant: str, run_id: str) -> None:
        """Cancel a run whose files are to be deleted, so that it does not wait for an absent worker to give them."""

        def forgo_files() -> None:
            if attempt := self.attempts.get(run_id):
                attempt.files_wanted = False
                if not attempt.worker.answers:
                    self._leave(attempt)

        self.cancel(db, tenant, run_id)
        db.on_commit(forgo_files)

    def _stop(self, run: RunRecord) -> None:
        if attempt := self.attempts.get(run.id):
            attempt.stop(Ending.CANCELLED)
        elif self._queue.withdraw(run):
            self._tasks.spawn(
                self._end_without_attempt, run.tenant, run.id, None, Exit(Ending.CANCELLED), tenant=run.tenant
            )

    # The daemon's start and stop

    async def recover(self) -> None:
        """Go on with every attempt that holds a lease, and queue what was waiting."""
        found = await self._recovery.take_over(self._new_attempt)
        self._renewals.begin()
        self._queue.add_all(found.backlog.tickets)
        self._end_waiting(found.backlog.endings)
        for tenant, run_id, attempt_id in found.without_worker:
            removed = Exit(Ending.LOST, detail=_REMOVED)
            self._tasks.spawn(self._end_without_attempt, tenant, run_id, attempt_id, removed, tenant=tenant)
        for attempt, rest in found.work.items():
            self._tasks.spawn(self._run, attempt, rest, tenant=attempt.tenant)
        self._dispatch()
        await until_resumed(found.work)

    async def drain(self, seconds: float) -> None:
        await self._until_idle(seconds)
        for attempt in list(self.attempts.values()):
            attempt.stop(INTERRUPTED.ending, INTERRUPTED.detail)
        await self._until_idle(LAST_COMMIT_SECONDS)

    async def _until_idle(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            while self.attempts:
                with self._waiting.on(next(iter(self.attempts.values())).id) as waiter:
                    await waiter.wait()
