"""Jobs, and the steps that they remember so that a replay does nothing twice."""

import json
import sqlite3
from dataclasses import dataclass, replace
from typing import Any

from pinfold.protocols.api.runs import Failure
from pinfold.protocols.api.tenants import Opener
from pinfold.protocols.problems import not_found
from pinfold.store import people
from pinfold.store.db import Db


@dataclass(frozen=True, slots=True)
class JobRecord:
    id: str
    tenant: str
    workflow: str
    #: JSON text that the workflow reads.
    spec: str
    created_at: str
    #: The participant who started it, if one did.
    subject: str | None = None
    #: Until this is released, collection leaves the job alone.
    seal: str | None = None
    cancelled: bool = False
    finished_at: str | None = None
    #: JSON text of what the workflow returned. A finished job has this or `error`.
    result: str | None = None
    error: Failure | None = None
    opened_by: Opener | None = None


def _record(row: sqlite3.Row) -> JobRecord:
    fields = people.fields(row)
    fields.update(
        cancelled=bool(row["cancelled"]), error=row["error"] and Failure.model_validate_json(row["error"])
    )
    return JobRecord(**fields)


def add(db: Db, job: JobRecord) -> JobRecord:
    job = replace(job, opened_by=people.opener(db))
    given = ("id", "tenant", "workflow", "spec", "created_at", "subject", "seal")
    db.insert("jobs", **{column: getattr(job, column) for column in given}, **people.columns(job.opened_by))
    return job


def get(db: Db, tenant: str, job_id: str, workflow: str | None = None) -> JobRecord:
    """Get a job. If `workflow` is given, a job of any other workflow is not found."""
    # A contract's conformance is shared, as the contract is.
    seen = f"{people.own(db, 'jobs')} OR id IN (SELECT id FROM conformances)"
    row = db.one(f"SELECT * FROM jobs WHERE id = ? AND tenant = ? AND ({seen})", job_id, tenant)
    if row is None or workflow not in (None, row["workflow"]):
        raise not_found(workflow or "job", job_id)
    return _record(row)


def page(
    db: Db, tenant: str, workflow: str, cursor: str | None, limit: int, subject: str | None = None
) -> tuple[list[JobRecord], str | None]:
    rows, following = db.page(
        f"SELECT * FROM jobs WHERE {people.own(db, 'jobs')}",
        cursor,
        limit,
        tenant=tenant,
        workflow=workflow,
        subject=subject,
    )
    return [_record(row) for row in rows], following


def unfinished(db: Db) -> list[JobRecord]:
    return [_record(row) for row in db.all("SELECT * FROM jobs WHERE finished_at IS NULL")]


def mark_cancelled(db: Db, tenant: str, job_id: str) -> None:
    sql = "UPDATE jobs SET cancelled = 1 WHERE id = ? AND tenant = ? AND finished_at IS NULL"
    db.run(f"{sql} AND {people.own(db, 'jobs')}", job_id, tenant)


def finish(db: Db, job: JobRecord, result: str | None, error: Failure | None) -> JobRecord:
    failure = error and error.model_dump_json()
    db.run(
        "UPDATE jobs SET finished_at = ?, result = ?, error = ? WHERE id = ?", db.now, result, failure, job.id
    )
    return get(db, job.tenant, job.id)


def recall(db: Db, job: JobRecord, step: str) -> tuple[Any] | None:
    text = db.value("SELECT value FROM job_steps WHERE job = ? AND step = ?", job.id, step)
    return None if text is None else (json.loads(text),)


def remember(db: Db, job: JobRecord, step: str, value: Any) -> None:
    db.insert("job_steps", job=job.id, step=step, value=json.dumps(value))
