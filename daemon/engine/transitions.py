"""Every change to a run's stored state. Each is one transaction, with the events that report it.

`protocols/lifecycle.py` has the table of them. An attempt concludes only while it holds its lease, and a run
gets one outcome.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pinfold.daemon.services.events import EventLog, event
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols import lifecycle
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.lifecycle import Change
from pinfold.store import blobs, leases, runs, seals
from pinfold.store import tenants as tenant_rows
from pinfold.store.blobs import Blob
from pinfold.store.db import Db
from pinfold.store.events import NewEvent
from pinfold.store.runs import Report, RunRecord

log = logging.getLogger(__name__)


#: Called inside the transaction that finishes a run, before its final event. `run.report` is set.
RunListener = Callable[[Db, RunRecord], object]


class Grant(NamedTuple):
    attempt_id: str
    pool: str
    expires_at: str
    worker: str
    #: The id of that worker's process. None if it has just died.
    worker_process: str | None


class Transitions:
    def __init__(
        self,
        events: EventLog,
        tenants: Tenants,
        report_without_attempt: Callable[[RunRecord, Exit], Report],
        listeners: Sequence[RunListener],
    ) -> None:
        self._events = events
        self._tenants = tenants
        self._report_without_attempt = report_without_attempt
        self._listeners = listeners

    def add(self, db: Db, run: RunRecord, inputs: Sequence[Blob], grant: Grant | None) -> RunRecord:
        """Store a new run. With `grant`, it is leased at once."""
        if grant:
            run = replace(run, state=lifecycle.after(run.state, Change.LEASE))
        if run.seal is not None:
            seals.create(db, run.tenant, run.seal)
            run = replace(run, withheld=seals.released_at(db, run.tenant, run.seal) is None)
        run = runs.add(db, run)
        for blob in inputs:
            blobs.refer(db, run.tenant, blob, run.id, run.seal)
        if run.job is None:  # A job was admitted whole.
            self._tenants.check_storage(db, run.tenant)
        queued = event("queued", {"run": run.id})
        if grant:
            return self._grant(db, run, grant, queued)
        self._events.append(db, run.tenant, run.id, [queued])
        return run

    def lease(self, db: Db, run: RunRecord, grant: Grant) -> RunRecord:
        runs.set_state(db, run, state := lifecycle.after(run.state, Change.LEASE))
        return self._grant(db, replace(run, state=state), grant)

    def _grant(self, db: Db, run: RunRecord, grant: Grant, *earlier: NewEvent) -> RunRecord:
        summary = leases.grant(db, run.id, len(run.attempts) + 1, *grant)
        started = event("started", {"attempt": grant.attempt_id}, seal=run.seal)
        self._events.append(db, run.tenant, run.id, [*earlier, started])
        return replace(run, attempts=(*run.attempts, summary))

    def defer(self, db: Db, run: RunRecord, attempt_id: str, reason: str) -> RunRecord:
        """Queue the run again, as if it had never been leased."""
        if not leases.revoke(db, run.id, attempt_id):
            raise RuntimeError(f"{attempt_id} does not hold the lease of {run.id}")
        runs.set_state(db, run, lifecycle.after(run.state, Change.DEFER))
        self._events.append(db, run.tenant, run.id, [event("queued", {"run": run.id, "detail": reason})])
        return runs.get(db, run.tenant, run.id)

    def conclude(
        self,
        db: Db,
        run: RunRecord,
        attempt_id: str | None,
        report: Report,
        last_events: Sequence[NewEvent] = (),
        kept: Sequence[Blob] = (),
    ) -> RunRecord:
        """Finish the run, or queue it again. `attempt_id` is None if it never left the queue."""
        exit, tenant = report.exit, run.tenant
        if attempt_id is not None and not leases.release(db, run.id, attempt_id, exit.ending):
            raise RuntimeError(f"{attempt_id} does not hold the lease of {run.id}")
        if last_events:
            self._events.append(db, tenant, run.id, last_events)
        # Usage is a channel that a sealed checker could write labels to.
        seconds = (0, 0) if run.seal else (exit.usage.cpu_ms / 1000, exit.usage.wall_ms / 1000)
        used = {"cpu_seconds": seconds[0], "memory_mb_seconds": seconds[1] * run.shape.memory_mb}

        if exit.ending is Ending.LOST and len(run.attempts) < run.max_attempts:
            if not runs.get(db, tenant, run.id, spec=False).cancelled:
                runs.set_state(db, run, lifecycle.after(run.state, Change.RETRY))
                tenant_rows.charge(db, tenant, runs=0, stored_bytes=0, **used)
                lost = event("lost", {"attempt": attempt_id, "detail": exit.detail}, seal=run.seal)
                self._events.append(db, tenant, run.id, [lost])
                return runs.get(db, tenant, run.id)
            report = self._report_without_attempt(run, Exit(Ending.CANCELLED, usage=exit.usage))

        for blob in kept:
            blobs.refer(db, tenant, blob, run.id, run.seal)
        state = lifecycle.after(run.state, Change.WITHDRAW if attempt_id is None else Change.FINISH)
        tenant_rows.charge(db, tenant, runs=1, stored_bytes=runs.finish(db, run, state, report), **used)
        run = runs.as_finished(db, run, attempt_id, exit.ending, report)
        for listener in self._listeners:
            listener(db, run)
        self._events.append(db, tenant, run.id, [_finished(run, report)])
        return run


def _finished(run: RunRecord, report: Report) -> NewEvent:
    data: dict[str, object] = {"run": run.id}
    if run.seal is None:
        data |= {"ending": report.exit.ending, "exit_code": report.exit.exit_code}
    if report.verdict is not None:
        data |= {"result": report.verdict.result, "score": report.verdict.score}
    return event("finished", data, final=True)
