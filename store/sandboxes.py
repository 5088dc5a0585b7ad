"""Kept sandboxes."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum

from pinfold.protocols.api.tenants import Opener
from pinfold.protocols.problems import not_found
from pinfold.store import people
from pinfold.store.db import Db


class State(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class SandboxRecord:
    id: str
    tenant: str
    run: str
    #: JSON text that the area reads.
    spec: str
    labels: dict[str, str]
    idle_seconds: float
    created_at: str
    changed_at: str
    state: State = State.ACTIVE
    reason: str | None = None
    detail: str | None = None
    saved: str | None = None
    saved_bytes: int = 0
    expires_at: str | None = None
    opened_by: Opener | None = None


def _record(row: sqlite3.Row) -> SandboxRecord:
    fields = people.fields(row)
    fields.update(state=State(row["state"]), labels=json.loads(row["labels"]))
    return SandboxRecord(**fields)


def add(db: Db, record: SandboxRecord) -> SandboxRecord:
    record = replace(record, opened_by=people.opener(db))
    columns = asdict(record) | {"labels": json.dumps(record.labels)} | people.columns(record.opened_by)
    del columns["opened_by"]
    db.insert("sandboxes", **columns)
    return record


def get(db: Db, tenant: str, sandbox_id: str) -> SandboxRecord:
    sql = f"SELECT * FROM sandboxes WHERE id = ? AND tenant = ? AND {people.own(db, '+sandboxes')}"
    if (row := db.one(sql, sandbox_id, tenant)) is None:
        raise not_found("sandbox", sandbox_id)
    return _record(row)


def is_active(db: Db, sandbox_id: str) -> bool:
    return db.one("SELECT 1 FROM sandboxes WHERE id = ? AND state = 'active'", sandbox_id) is not None


def change(db: Db, record: SandboxRecord, **columns: object) -> SandboxRecord:
    assignments = "".join(f"{name} = ?, " for name in columns)
    sql = f"UPDATE sandboxes SET {assignments}changed_at = ? WHERE id = ? RETURNING *"
    return _record(db.all(sql, *columns.values(), db.now, record.id)[0])


def page(
    db: Db,
    tenant: str,
    cursor: str | None,
    limit: int,
    states: Sequence[str] | None,
    labels: Sequence[tuple[str, str]],
    person: str | None = None,
) -> tuple[list[SandboxRecord], str | None]:
    """Return a page of sandboxes, newest first. An active sandbox is filtered by its run's state."""
    shown = "iif(state = 'active', (SELECT state FROM runs WHERE runs.id = run), state)"
    sql = "SELECT * FROM sandboxes WHERE tenant = ?1 AND (?2 IS NULL OR id < ?2)"
    sql += f" AND {people.own(db, 'sandboxes')} AND (?4 IS NULL OR person = ?4)"
    sql += f" AND (?3 IS NULL OR {shown} IN (SELECT value FROM json_each(?3)))"
    sql += " AND EXISTS (SELECT 1 FROM json_each(labels) WHERE key = ? AND value = ?)" * len(labels)
    wanted = [
        tenant,
        cursor,
        None if states is None else json.dumps(states),
        person,
        *(part for label in labels for part in label),
    ]
    rows, more = db.first(limit, f"{sql} ORDER BY id DESC", wanted)
    return [_record(row) for row in rows], rows[-1]["id"] if more else None


def next_to_expire(db: Db) -> SandboxRecord | None:
    row = db.one("SELECT * FROM sandboxes WHERE expires_at IS NOT NULL ORDER BY expires_at LIMIT 1")
    return None if row is None else _record(row)


def unchanged_since(db: Db, state: State, before: str, limit: int) -> list[SandboxRecord]:
    sql = "SELECT * FROM sandboxes WHERE state = ? AND changed_at < ? LIMIT ?"
    return [_record(row) for row in db.all(sql, state, before, limit)]


def delete(db: Db, record: SandboxRecord) -> None:
    db.run("DELETE FROM sandboxes WHERE id = ?", record.id)
