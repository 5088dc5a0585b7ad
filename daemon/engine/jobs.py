"""Jobs: work of several runs. A job holds no lease.

A workflow is an async function that is replayed from its top after a restart. Each effect has a step
name, and a step that was done before gives its stored answer, so nothing happens twice.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

import trio
from pydantic import BaseModel

from pinfold.daemon.engine.drivers import NewRun
from pinfold.daemon.engine.waiting import Waiting
from pinfold.daemon.services.events import event
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.ids import new_id
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store import blobs, jobs, runs, seals
from pinfold.store.blobs import Blob
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord

if TYPE_CHECKING:
    from pinfold.daemon.core import Core

S = TypeVar("S", bound=BaseModel)
T = TypeVar("T")
log = logging.getLogger(__name__)

CANCELLED = Failure(code="cancelled", detail="It was cancelled.")
_FAULT = Failure(code="internal_error", detail="The daemon failed while running it; its log has the cause.")


class Job:
    """A job, as its workflow sees it."""

    def __init__(self, core: "Core", record: JobRecord) -> None:
        self.core = core
        self.record = record
        self.id = record.id
        self.tenant = record.tenant
        self.scope = trio.CancelScope()
        self._news = trio.Event()

    async def start(self, step: str, new: NewRun) -> RunRecord:
        """Queue the run of this step, unless it was before."""
        core = self.core
        if run := await core.store.read(lambda db: runs.of_step(db, self.tenant, self.id, step)):
            return run
        admission = await core.engine.admit(self.tenant, new, job=self.id, step=step)
        return await core.store.write_with_retry(lambda db: core.engine.add(db, admission))

    async def run(self, step: str, new: NewRun) -> RunRecord:
        """The finished run of this step. Its `report` is set."""
        return await self.core.engine.finished(self.tenant, (await self.start(step, new)).id)

    async def once(self, step: str, write: Callable[[Db], T]) -> T:
        """Make a write once, and remember the JSON value that it returns."""

        def remembered(db: Db) -> T:
            if earlier := jobs.recall(db, self.record, step):
                return cast(T, earlier[0])
            jobs.remember(db, self.record, step, value := write(db))
            return value

        return await self.core.store.write_with_retry(remembered)

    async def emit(self, step: str, type: str, data: object) -> None:
        """Add an event to the job's stream, once."""

        def append(db: Db) -> None:
            self.core.events.append(db, self.tenant, self.id, [event(type, data)])

        await self.once(f"event {step}", append)

    async def until(self, look: Callable[[Db], T | None]) -> T:
        """Wait until `look` finds something. It looks again after each `core.jobs.wake`."""
        while True:
            news = self._news
            if (found := await self.core.store.read(look)) is not None:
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

    def __init__(self, core: "Core") -> None:
        self.core = core

    @abstractmethod
    async def run(self, job: Job, spec: S) -> BaseModel:
        """Return the job's result. Raising a Problem makes that the job's error."""

    def on_finish(self, db: Db, job: JobRecord) -> None:
        """Inside the transaction that finishes the job, however it ended, before its final event."""


class Jobs:
    def __init__(self, core: "Core") -> None:
        self._core = core
        self.workflows: dict[str, Workflow[Any]] = {}
        self._live: dict[str, Job] = {}
        self._live_by_tenant: Counter[str] = Counter()
        self._waiting: Waiting[JobRecord] = Waiting()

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
        core = self._core
        core.engine.check_room(tenant)
        if self._live_by_tenant[tenant] >= (most := core.tenants.max_queued(tenant)):
            detail = (
                f"The tenant has {most} unfinished jobs, which is its limit. Retry when some have finished."
            )
            raise Problem(429, "queue_full", detail, retry_after=1)
        now = timestamp(datetime.now(UTC))
        job = JobRecord(
            new_id(workflow.id_prefix), tenant, workflow.name, spec.model_dump_json(), now, subject, seal
        )
        if seal is not None:
            seals.create(db, tenant, seal)
        jobs.add(db, job)
        for blob in inputs:
            blobs.refer(db, tenant, blob, job.id)
        core.tenants.check_storage(db, tenant)
        db.on_commit(partial(self._begin, job))
        return job

    async def resume(self) -> None:
        for job in await self._core.store.read(jobs.unfinished):
            if job.id not in self._live:
                self._begin(job)

    def _begin(self, record: JobRecord) -> None:
        job = self._live[record.id] = Job(self._core, record)
        self._live_by_tenant[job.tenant] += 1
        if record.cancelled:
            job.scope.cancel()
        self._core.spawn(self._run, job)

    async def _run(self, job: Job) -> None:
        core, workflow = self._core, self.workflows[job.record.workflow]
        result, failure = None, CANCELLED
        try:
            with job.scope:
                await trio.lowlevel.checkpoint()
                spec = workflow.spec.model_validate_json(job.record.spec)
                result = (await workflow.run(job, spec)).model_dump_json()
        except Exception as error:
            failure = _failure(error, job)
        for run_id in await core.store.read(lambda db: runs.unfinished_of_job(db, job.tenant, job.id)):
            await core.store.write_with_retry(partial(core.engine.cancel, tenant=job.tenant, run_id=run_id))
            await core.engine.finished(job.tenant, run_id)

        def finish(db: Db) -> None:
            record = jobs.finish(db, job.record, result, None if result else failure)
            workflow.on_finish(db, record)
            for feature in core.features.values():
                feature.job_finished(db, record)
            data = {"job": job.id, "error": record.error and record.error.model_dump()}
            core.events.append(db, job.tenant, job.id, [event("finished", data, final=True)])
            db.on_commit(partial(self._ended, record))

        await core.store.write_with_retry(finish)

    def _ended(self, record: JobRecord) -> None:
        del self._live[record.id]
        self._live_by_tenant[record.tenant] -= 1
        self._waiting.wake(record.id, record)

    def wake(self, job_id: str) -> None:
        """Make a job that is in `until` look again. Call it from `db.on_commit`."""
        if job := self._live.get(job_id):
            job.wake()

    async def finished(
        self, tenant: str, job_id: str, timeout: float = math.inf, workflow: str | None = None
    ) -> JobRecord:
        """The job once it is finished, or as it is when `timeout` has passed."""
        with self._waiting.on(job_id) as waiter:
            job = await self._core.store.read(lambda db: jobs.get(db, tenant, job_id, workflow))
            return job if job.finished_at else await waiter.wait(timeout) or job

    def cancel(self, db: Db, tenant: str, job_id: str, workflow: str | None = None) -> JobRecord:
        """Inside the caller's transaction. The job finishes once its runs have."""
        jobs.get(db, tenant, job_id, workflow)
        jobs.mark_cancelled(db, tenant, job_id)
        db.on_commit(partial(self._stop, job_id))
        return jobs.get(db, tenant, job_id)

    def _stop(self, job_id: str) -> None:
        if job := self._live.get(job_id):
            job.scope.cancel()


def _failure(error: Exception, job: Job) -> Failure:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Problem):
        return Failure(code=error.code, detail=error.detail)
    log.error("a job failed in the daemon", exc_info=error, extra={"fields": {"job": job.id}})
    return _FAULT
