"""Every change to a run's stored state. Each is one transaction, with the events that report it.

    queued --lease--> running --conclude--> finished
      ^ |                |
      | +----conclude----|----------------> finished   (cancelled, or its image failed)
      +------conclude----+                             (lost, with attempts left)

An attempt concludes only while it holds its lease, and a run gets one outcome.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from pinfold.daemon.services.events import event
from pinfold.protocols.api.runs import RunState
from pinfold.protocols.endings import Ending, Exit
from pinfold.store import blobs, leases, runs, seals, tenants
from pinfold.store.blobs import Blob
from pinfold.store.db import Db
from pinfold.store.events import NewEvent
from pinfold.store.runs import Report, RunRecord

if TYPE_CHECKING:
    from pinfold.daemon.core import Core

log = logging.getLogger(__name__)


class Grant(NamedTuple):
    attempt_id: str
    pool: str
    expires_at: str


def add(core: "Core", db: Db, run: RunRecord, inputs: Sequence[Blob], grant: Grant | None) -> RunRecord:
    """With `grant`, it is leased at once."""
    if grant:
        run = replace(run, state=RunState.RUNNING)
    if run.seal is not None:
        seals.create(db, run.tenant, run.seal)
        run = replace(run, withheld=seals.released_at(db, run.tenant, run.seal) is None)
    runs.add(db, run)
    for blob in inputs:
        blobs.refer(db, run.tenant, blob, run.id, run.seal)
    if run.job is None:  # A job was admitted whole.
        core.tenants.check_storage(db, run.tenant)
    queued = event("queued", {"run": run.id})
    if grant:
        return lease(core, db, run, grant, queued)
    core.events.append(db, run.tenant, run.id, [queued])
    return run


def lease(core: "Core", db: Db, run: RunRecord, grant: Grant, *earlier: NewEvent) -> RunRecord:
    summary = leases.grant(db, run.id, len(run.attempts) + 1, *grant)
    if run.state is not RunState.RUNNING:
        runs.set_state(db, run, RunState.RUNNING)
    started = event("started", {"attempt": grant.attempt_id}, seal=run.seal)
    core.events.append(db, run.tenant, run.id, [*earlier, started])
    return replace(run, state=RunState.RUNNING, attempts=(*run.attempts, summary))


def report_without_attempt(core: "Core", run: RunRecord, exit: Exit) -> Report:
    driver = core.engine.drivers[run.driver]
    return driver.report_for_exit(driver.spec.model_validate_json(run.spec), exit)


def conclude(
    core: "Core",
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
        core.events.append(db, tenant, run.id, last_events)
    # Usage is a channel that a sealed checker could write labels to.
    seconds = (0, 0) if run.seal else (exit.usage.cpu_ms / 1000, exit.usage.wall_ms / 1000)
    used = {"cpu_seconds": seconds[0], "memory_mb_seconds": seconds[1] * run.shape.memory_mb}

    if exit.ending is Ending.LOST and len(run.attempts) < run.max_attempts:
        if not runs.get(db, tenant, run.id, spec=False).cancelled:
            runs.set_state(db, run, RunState.QUEUED)
            tenants.charge(db, tenant, runs=0, stored_bytes=0, **used)
            lost = event("lost", {"attempt": attempt_id, "detail": exit.detail}, seal=run.seal)
            core.events.append(db, tenant, run.id, [lost])
            return runs.get(db, tenant, run.id)
        report = report_without_attempt(core, run, Exit(Ending.CANCELLED, usage=exit.usage))

    for blob in kept:
        blobs.refer(db, tenant, blob, run.id, run.seal)
    tenants.charge(db, tenant, runs=1, stored_bytes=runs.finish(db, run, report), **used)
    run = runs.get(db, tenant, run.id)
    core.engine.drivers[run.driver].on_finish(db, run)
    for feature in core.features.values():
        feature.run_finished(db, run)
    core.events.append(db, tenant, run.id, [_finished(run, report)])
    return run


def _finished(run: RunRecord, report: Report) -> NewEvent:
    data: dict[str, object] = {"run": run.id}
    if run.seal is None:
        data |= {"ending": report.exit.ending, "exit_code": report.exit.exit_code}
    if report.verdict is not None:
        data |= {"result": report.verdict.result, "score": report.verdict.score}
    return event("finished", data, final=True)
