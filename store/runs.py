"""Runs and their attempts."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs
from pydantic import TypeAdapter, ValidationError

from pinfold.protocols.api.runs import AttemptSummary, Evidence, MissingOutput, RunState, Verdict
from pinfold.protocols.api.steps import StepResult
from pinfold.protocols.api.tenants import Opener
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.problems import not_found
from pinfold.store import people, run_search, seals, tenants
from pinfold.store.db import Db
from pinfold.store.run_search import Filter


@dataclass(frozen=True, slots=True)
class Report:
    """What became of a run."""

    exit: Exit
    verdict: Verdict | None = None
    evidence: tuple[Evidence, ...] = ()
    #: JSON values for the driver's own job to read. Never shown with the run.
    data: Any = None
    log_truncated: bool = False
    missing_outputs: tuple[MissingOutput, ...] = ()
    steps: tuple[StepResult, ...] = ()
    #: The digest of a tar of the steps' streams that are too long for their results.
    streams: str | None = None


class RunRecord(Struct, frozen=True):
    """A run as stored, sealed or not. Users get `daemon.areas.runs.views.show` of it, never this."""

    id: str
    tenant: str
    kind: Kind
    driver: str
    image: str
    runner: str
    shape: Shape
    #: JSON text that the driver reads. Empty where only the summary was read.
    spec: str
    created_at: str
    #: This is only for display. The driver enforces it.
    timeout_seconds: float | None = None
    priority: int = 0
    pool: str | None = None
    max_attempts: int = 1
    job: str | None = None
    step: str | None = None
    seal: str | None = None
    #: True if the run has a seal that is not released.
    withheld: bool = False
    cancelled: bool = False
    state: RunState = RunState.QUEUED
    attempts: tuple[AttemptSummary, ...] = ()
    finished_at: str | None = None
    report: Report | None = None
    spec_version: int = 1
    labels: Mapping[str, str] = {}
    #: This is only for display.
    command: Sequence[str] | None = None
    #: Where the run may go, as in its ticket. Each attempt names the worker that it did go to.
    needs_trust: bool = False
    worker: str | None = None
    pinned: bool = False
    opened_by: Opener | None = None


#: Stands in for what a damaged row holds, so that the run can still be shown, and ended.
UNREADABLE_SHAPE = Shape("unreadable", 0, 0, 0, 0)

_SHAPE = TypeAdapter(Shape)
_REPORT = TypeAdapter(Report)
_ATTEMPTS = TypeAdapter(tuple[AttemptSummary, ...])
_GIVEN = (
    "id",
    "tenant",
    "kind",
    "driver",
    "image",
    "runner",
    "created_at",
    "timeout_seconds",
    "priority",
    "pool",
    "max_attempts",
    "spec_version",
    "needs_trust",
    "worker",
    "pinned",
)
_COLUMNS = f"""{", ".join(_GIVEN)}, job, step, seal, shape, state, cancelled, finished_at, report, command,
    token, person,
    (SELECT json_group_object(key, value) FROM run_labels WHERE run = runs.id) AS labels,
    {seals.withheld()} AS withheld,
    (SELECT json_group_array(json_object('id', a.id, 'leased_at', leased_at, 'released_at', released_at,
        'ending', ending, 'worker', a.worker))
        FROM (SELECT * FROM attempts WHERE run = runs.id ORDER BY number) a) AS attempts"""
_WHOLE = f"SELECT {_COLUMNS}, spec FROM runs"
_SUMMARY = f"SELECT {_COLUMNS}, '' AS spec FROM runs"


@lru_cache(256)
def parse_shape(text: str) -> Shape:
    try:
        return _SHAPE.validate_json(text)
    except ValidationError:
        return UNREADABLE_SHAPE


@lru_cache(256)
def parse_kind_and_shape(kind: str, shape: str) -> tuple[Kind, Shape]:
    return (Kind(kind), parse_shape(shape)) if kind in list(Kind) else (Kind.COMMAND, UNREADABLE_SHAPE)


@lru_cache(256)
def _shape_text(shape: Shape) -> str:
    return json.dumps(asdict(shape))


def _record(row: sqlite3.Row) -> RunRecord:
    fields = people.fields(row)
    kind, shape = parse_kind_and_shape(row["kind"], row["shape"])
    fields.update(
        kind=kind,
        state=RunState(row["state"]),
        shape=shape,
        withheld=bool(row["withheld"]),
        cancelled=bool(row["cancelled"]),
        needs_trust=bool(row["needs_trust"]),
        pinned=bool(row["pinned"]),
        attempts=_ATTEMPTS.validate_json(row["attempts"]),
        labels=json.loads(row["labels"]),
        command=row["command"] and json.loads(row["command"]),
        report=row["report"] and _REPORT.validate_json(row["report"]),
    )
    return RunRecord(**fields)


def add(db: Db, run: RunRecord) -> RunRecord:
    """Store a new run. The tenant is charged for its spec now, and for its log, labels and outcome at the end."""
    # A kept sandbox stays its opener's, whoever resumes it.
    kept = run.kind is Kind.SANDBOX and db.one("SELECT token, person FROM sandboxes WHERE id = ?", run.step)
    run = structs.replace(run, opened_by=people.fields(kept)["opened_by"] if kept else people.opener(db))
    given = {column: getattr(run, column) for column in (*_GIVEN, "job", "step", "seal", "state", "spec")}
    command = run.command and json.dumps(run.command, ensure_ascii=False)
    db.insert("runs", **given, **people.columns(run.opened_by), shape=_shape_text(run.shape), command=command)
    for key, value in run.labels.items():
        db.insert(
            "run_labels", run=run.id, key=key, value=value, tenant=run.tenant, created_at=run.created_at
        )
    tenants.charge(db, run.tenant, stored_bytes=len(run.spec))
    return run


def _found(db: Db, select: str) -> str:
    """Add a WHERE clause to `select` for the runs that the caller may see. More conditions can follow it."""
    return f"{select} WHERE {people.own(db, '+runs')}"


def get(db: Db, tenant: str, run_id: str, *, spec: bool = True) -> RunRecord:
    sql = f"{_found(db, _WHOLE if spec else _SUMMARY)} AND id = ? AND tenant = ?"
    if (row := db.one(sql, run_id, tenant)) is None:
        raise not_found("run", run_id)
    return _record(row)


def first_of(db: Db, tenant: str, run_ids: Sequence[str], max_bytes: int) -> list[RunRecord]:
    """Get the first of these runs without their specs: at least one, and as many as hold about `max_bytes`."""
    found = []
    for run_id in run_ids:
        if (row := db.one(f"{_found(db, _SUMMARY)} AND id = ? AND tenant = ?", run_id, tenant)) is None:
            raise not_found("run", run_id)
        found.append(_record(row))
        if (max_bytes := max_bytes - sum(len(value) for value in row if isinstance(value, str))) <= 0:
            break
    return found


def unfinished_among(db: Db, tenant: str, run_ids: Sequence[str]) -> list[str]:
    given = "json_each(?) CROSS JOIN runs ON runs.id = value"
    sql = _found(db, f"SELECT runs.id FROM {given}") + " AND +tenant = ? AND +finished_at IS NULL"
    return [row[0] for row in db.all(sql, json.dumps(run_ids), tenant)]


def of_step(db: Db, tenant: str, job: str, step: str) -> RunRecord | None:
    row = db.one(f"{_found(db, _WHOLE)} AND job = ? AND step = ? AND +tenant = ?", job, step, tenant)
    return None if row is None else _record(row)


def of_job(db: Db, tenant: str, job: str) -> list[RunRecord]:
    sql = (
        _found(db, f"{_SUMMARY} INDEXED BY runs_by_job")
        + " AND job = ? AND tenant = ? ORDER BY created_at, id"
    )
    return [_record(row) for row in db.all(sql, job, tenant)]


def unfinished_of_job(db: Db, tenant: str, job: str) -> list[str]:
    sql = "SELECT id FROM runs WHERE job = ? AND +tenant = ? AND +finished_at IS NULL"
    return [row[0] for row in db.all(sql, job, tenant)]


def page(
    db: Db, tenant: str, cursor: str | None, limit: int, wanted: Filter
) -> tuple[list[RunRecord], str | None]:
    """Return a page of matching runs, newest first, and the next cursor."""
    return _page(db, tenant, cursor, limit, [wanted])


def page_as_shown(
    db: Db, tenant: str, cursor: str | None, limit: int, wanted: Filter
) -> tuple[list[RunRecord], str | None]:
    """As `page`, but the filter's kind is the one that the API shows."""
    each = [replace(wanted, kind=kind) for kind in Kind if kind.shown is wanted.kind]
    return _page(db, tenant, cursor, limit, each or [wanted])


def _page(
    db: Db, tenant: str, cursor: str | None, limit: int, filters: Sequence[Filter]
) -> tuple[list[RunRecord], str | None]:
    # An index gives only one kind in order, so each filter has a statement of its own.
    columns = f"{_COLUMNS}, '' AS spec"
    parts = [db.first(limit, *run_search.select(db, columns, tenant, wanted, cursor)) for wanted in filters]
    found = sorted((row for part, _ in parts for row in part), key=run_search.cursor_after, reverse=True)
    # A part may be cut short by its size. What is older than its end must wait for the next page.
    end = max((run_search.cursor_after(part[-1]) for part, more in parts if more), default="")
    rows = [row for row in found[:limit] if run_search.cursor_after(row) >= end]
    more = bool(end) or len(found) > limit
    return [_record(row) for row in rows], run_search.cursor_after(rows[-1]) if more else None


def unfinished_with(db: Db, tenant: str, labels: Mapping[str, str]) -> list[str]:
    """List the ids of unfinished runs with these labels: the queued ones, oldest first, and then the running ones."""
    found: list[str] = []
    for state in (RunState.QUEUED, RunState.RUNNING):
        wanted = Filter(state=state, labels=list(labels.items()))
        found += reversed([row[0] for row in db.execute(*run_search.select(db, "found", tenant, wanted))])
    return found


def queued(db: Db) -> Iterator[sqlite3.Row]:
    """What the scheduler needs of every tenant's queued runs, oldest first."""
    return db.execute(
        "SELECT id, tenant, kind, runner, shape, cancelled, priority, pool, timeout_seconds, needs_trust, "
        "worker, pinned FROM runs "
        "INDEXED BY runs_unfinished WHERE finished_at IS NULL AND state = 'queued' ORDER BY created_at, id"
    )


def mark_cancelled(db: Db, tenant: str, run_id: str) -> None:
    sql = _found(db, "UPDATE runs SET cancelled = 1") + " AND id = ? AND tenant = ? AND finished_at IS NULL"
    db.run(sql, run_id, tenant)


def set_state(db: Db, run: RunRecord, state: RunState) -> None:
    db.run("UPDATE runs SET state = ? WHERE id = ? AND tenant = ?", state, run.id, run.tenant)


def finish(db: Db, run: RunRecord, state: RunState, report: Report) -> int:
    """Write the one outcome. Returns the bytes that the run has gained since it was added, apart from blobs."""
    charged = db.value(
        "UPDATE runs SET state = ?5, finished_at = ?1, report = ?2, ending = ?6, "
        "charged = length(spec) + length(?2) "
        "+ (SELECT coalesce(sum(length(key) + length(value)), 0) FROM run_labels WHERE run = runs.id) "
        "+ (SELECT coalesce(sum(length(data)), 0) FROM events WHERE stream = runs.id AND seal IS NULL) "
        "WHERE id = ?3 AND tenant = ?4 AND finished_at IS NULL RETURNING charged - length(spec)",
        *(db.now, _REPORT.dump_json(report).decode(), run.id, run.tenant, state, report.exit.ending),
    )
    if charged is None:
        raise RuntimeError(f"{run.id} has an outcome already")
    return int(charged)


def as_finished(
    db: Db, run: RunRecord, attempt_id: str | None, attempt_ending: Ending, report: Report
) -> RunRecord:
    """Return what `get` would after `finish`, without holding the writer to read a large spec and report back."""
    if report.data is not None:  # Readers must get the data as decoded JSON, as they would after a restart.
        return get(db, run.tenant, run.id)
    [(cancelled, withheld)] = db.all(f"SELECT cancelled, {seals.withheld()} FROM runs WHERE id = ?", run.id)
    released = {"released_at": db.now, "ending": attempt_ending}
    return structs.replace(
        run,
        state=RunState.FINISHED,
        finished_at=db.now,
        report=report,
        cancelled=bool(cancelled),
        withheld=bool(withheld),
        attempts=tuple(a.model_copy(update=released) if a.id == attempt_id else a for a in run.attempts),
    )
