"""Jobs: work of several runs. A job holds no lease.

A workflow is an async function that is replayed from its top after a restart. Each effect has a step
name, and a step that was done before gives its stored answer, so nothing happens twice.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar, cast

import trio
from pydantic import BaseModel, ValidationError

from pinfold.daemon.engine.drivers import NewRun
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.job_count import JobCount
from pinfold.daemon.engine.waiting import Waiting
from pinfold.daemon.services.events import EventLog, event
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.ids import new_id
from pinfold.protocols.model import timestamp
from pinfold.protocols.people import working_for
from pinfold.protocols.problems import Problem
from pinfold.store import blobs, jobs, runs, seals
from pinfold.store.blobs import Blob
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord
from pinfold.store.store import Store

S = TypeVar("S", bound=BaseModel)
T = TypeVar("T")
log = logging.getLogger(__name__)

CANCELLED = Failure(code="cancelled", detail="It was cancelled.")
_FAULT = Failure(code="internal_error", detail="The daemon failed while running it; its log has the cause.")


#: Called inside the transaction that finishes any job, before its final event.
JobListener = Callable[[Db, JobRecord], object]


def _unreadable(job: JobRecord, why: str) -> Problem:
    detail = f"This version of Pinfold cannot read the stored job {job.id}: {why}. Submit it again."
    return Problem(409, "unreadable_job", detail)


def read_spec(model: type[S], job: JobRecord) -> S:
    """Parse a job's spec. Raise Problem if it is not valid, as may happen if another version stored it."""
    try:
        return model.model_validate_json(job.spec)
    except ValidationError:
        raise _unreadable(job, f"its spec is not that of a {job.workflow}") from None


class Job:
    """A job, as its workflow sees it."""

    def __init__(self, record: JobRecord, store: Store, events: EventLog, engine: Engine) -> None:
        self._store = store
        self._events = events
        self._engine = engine
        self.record = record
        self.id = record.id
        self.tenant = record.tenant
        self.scope = trio.CancelScope()
        self._news = trio.Event()

    async def start(self, step: str, new: NewRun) -> RunRecord:
        """Queue the run of this step, unless it has been queued before."""
        if run := await self._store.read(lambda db: runs.of_step(db, self.tenant, self.id, step)):
            return run
        admission = await self._engine.admit(self.tenant, new, job=self.id, step=step)
        return await self._store.write_with_retry(lambda db: self._engine.add(db, admission))

    async def run(self, step: str, new: NewRun) -> RunRecord:
        """The finished run of this step. Its `report` is set."""
        return await self._engine.finished(self.tenant, (await self.start(step, new)).id)

    async def once(self, step: str, write: Callable[[Db], T]) -> T:
        """Make a write once, and remember the JSON value that it returns."""

        def remembered(db: Db) -> T:
            if earlier := jobs.recall(db, self.record, step):
                return cast(T, earlier[0])
            jobs.remember(db, self.record, step, value := write(db))
            return value

        return await self._store.write_with_retry(remembered)

    async def emit(self, step: str, type: str, data: object) -> None:
        """Add an event to the job's stream, once."""

        def append(db: Db) -> None:
            self._events.append(db, self.tenant, self.id, [event(type, data)])

        await self.once(f"event {step}", append)

    async def until(self, look: Callable[[Db], T | None]) -> T:
        """Wait until `look` finds something. It looks again after each `Jobs.wake`."""
        while True:
            news = self._news
            if (found := await self._store.read(look)) is not None:
                return found
            await news.wait()

    def wake(self) -> None:
        self._news.set()
        self._news = trio.Event()


class Workflow(ABC, Generic[S]):
    #: Stored with each job, so it never changes. Also the noun in messages.
    name: ClassVar[str]
    id_prefix: ClassVar[str] = "job"
    spec: type[S]

    @classmethod
    def can_read(cls, job: JobRecord) -> bool:
        """Whether the job's spec can be read. A list leaves out a job that cannot be, so that the others still show."""
        try:
            read_spec(cls.spec, job)
        except Problem:
            return False
        return True

    @abstractmethod
    async def run(self, job: Job, spec: S) -> BaseModel:
        """Return the job's result. Raising a Problem makes that the job's error."""

    def on_finish(self, db: Db, job: JobRecord) -> None:
        """A hook that runs in the transaction that finishes the job, before its final event.

        It is called however the job ended, even if its spec cannot be read.
        """


class Jobs:
    def __init__(
        self, store: Store, events: EventLog, tenants: Tenants, engine: Engine, tasks: Tasks
    ) -> None:
        self._store = store
        self._events = events
        self._tenants = tenants
        self._engine = engine
        self._tasks = tasks
        self.finish_listeners: list[JobListener] = []
        self._workflows: dict[str, Workflow[Any]] = {}
        self._live: dict[str, Job] = {}
        self._count = JobCount()
        self._waiting: Waiting[JobRecord] = Waiting()

    def register(self, *workflows: Workflow[Any]) -> None:
        """Add workflows, before `resume`. The constructor cannot take them, since a workflow may need the `Jobs`."""
        for workflow in workflows:
            assert workflow.name not in self._workflows, f"two workflows are named {workflow.name}"
            self._workflows[workflow.name] = workflow

    def add(
        self,
        db: Db,
        tenant: str,
        workflow: type[Workflow[S]],
        spec: S,
        *,
        inputs: Sequence[Blob] = (),
        subject: str | None = None,
        seal: str | None = None,
    ) -> JobRecord:
        """Store a job inside the caller's transaction. It starts when that commits. `inputs` are not sealed."""
        self._engine.check_room(tenant)
        now = timestamp(datetime.now(UTC))
        job = JobRecord(
            new_id(workflow.id_prefix), tenant, workflow.name, spec.model_dump_json(), now, subject, seal
        )
        self._count.reserve(db, job, self._tenants.max_queued(tenant))
        if seal is not None:
            seals.create(db, tenant, seal)
        job = jobs.add(db, job)
        for blob in inputs:
            blobs.refer(db, tenant, blob, job.id)
        self._tenants.check_storage(db, tenant)
        db.on_commit(partial(self._begin, job))
        return job

    async def resume(self) -> None:
        for job in await self._store.read(jobs.unfinished):
            if job.id not in self._live:
                self._begin(job)

    def _begin(self, record: JobRecord) -> None:
        job = self._live[record.id] = Job(record, self._store, self._events, self._engine)
        self._count.begun(record)
        if record.cancelled:
            job.scope.cancel()
        self._tasks.spawn(self._run, job, tenant=job.tenant)

    async def _run(self, job: Job) -> None:
        workflow = self._workflows.get(job.record.workflow)
        result, failure = None, CANCELLED
        try:
            with job.scope, working_for(job.record.opened_by):
                await trio.lowlevel.checkpoint()
                if workflow is None:
                    raise _unreadable(job.record, f"there is no workflow {job.record.workflow!r}")
                spec = read_spec(workflow.spec, job.record)
                result = (await workflow.run(job, spec)).model_dump_json()
        except Exception as error:
            failure = _failure(first_error(error), job)
        for run_id in await self._store.read(lambda db: runs.unfinished_of_job(db, job.tenant, job.id)):
            await self._store.write_with_retry(partial(self._engine.cancel, tenant=job.tenant, run_id=run_id))
            await self._engine.finished(job.tenant, run_id)

        def finish(db: Db) -> None:
            record = jobs.finish(db, job.record, result, None if result else failure)
            if workflow is not None:
                workflow.on_finish(db, record)
            for listener in self.finish_listeners:
                listener(db, record)
            data = {"job": job.id, "error": record.error and record.error.model_dump()}
            self._events.append(db, job.tenant, job.id, [event("finished", data, final=True)])
            db.on_commit(partial(self._ended, record))

        await self._store.write_with_retry(finish)

    def _ended(self, record: JobRecord) -> None:
        del self._live[record.id]
        self._count.finished(record)
        self._waiting.wake(record.id, record)

    def wake(self, job_id: str) -> None:
        """Make a job that is in `until` look again. Call it from `db.on_commit`."""
        if job := self._live.get(job_id):
            job.wake()

    def wake_all(self, tenant: str) -> None:
        for job in self._live.values():
            if job.tenant == tenant:
                job.wake()

    async def finished(
        self, tenant: str, job_id: str, timeout: float = math.inf, workflow: str | None = None
    ) -> JobRecord:
        """The job once it is finished, or as it is when `timeout` has passed."""
        with self._waiting.on(job_id) as waiter:
            job = await self._store.read(lambda db: jobs.get(db, tenant, job_id, workflow))
            return job if job.finished_at else await waiter.wait(timeout) or job

    def cancel(self, db: Db, tenant: str, job_id: str, workflow: str | None = None) -> JobRecord:
        """Cancel a job, in the caller's transaction. The job finishes once its runs have."""
        jobs.get(db, tenant, job_id, workflow)
        jobs.mark_cancelled(db, tenant, job_id)
        db.on_commit(partial(self._stop, job_id))
        return jobs.get(db, tenant, job_id)

    def _stop(self, job_id: str) -> None:
        if job := self._live.get(job_id):
            job.scope.cancel()


def _failure(error: BaseException, job: Job) -> Failure:
    if isinstance(error, Problem):
        return Failure(code=error.code, detail=error.detail)
    log.error("a job failed in the daemon", exc_info=error, extra={"fields": {"job": job.id}})
    return _FAULT
