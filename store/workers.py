"""The workers that the operator has enrolled."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pinfold.protocols.api.workers import MAX_WORKERS, Contact
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem
from pinfold.store.db import Db


class WorkerRecord(NamedTuple):
    id: str
    name: str
    pools: list[str]
    trusted: bool
    draining: bool
    removed: bool
    created_at: str
    contact: Contact | None


def _record(row: sqlite3.Row) -> WorkerRecord:
    return WorkerRecord(
        row["id"],
        row["name"],
        json.loads(row["pools"]),
        bool(row["trusted"]),
        bool(row["draining"]),
        bool(row["removed"]),
        row["created_at"],
        Contact.model_validate_json(row["contact"]) if row["contact"] else None,
    )


def get(db: Db, name: str) -> WorkerRecord:
    row = db.one("SELECT * FROM workers WHERE name = ? AND NOT removed", name)
    if row is None:
        raise Problem(404, "not_found", f"There is no worker {name!r}. `pinfold worker list` names them.")
    return _record(row)


def add(db: Db, name: str, pools: Iterable[str], trusted: bool) -> WorkerRecord:
    if db.one("SELECT 1 FROM workers WHERE name = ? AND NOT removed", name):
        detail = f"There is a worker {name!r} already. For a new join token, remove it and add it again."
        raise Problem(409, "worker_exists", detail)
    if db.value("SELECT count(*) FROM workers WHERE NOT removed") >= MAX_WORKERS:
        detail = f"A daemon takes at most {MAX_WORKERS} workers. Remove one, or start a second daemon."
        raise Problem(409, "too_many_workers", detail)
    listed = json.dumps(sorted(set(pools)))
    db.insert("workers", id=new_id("wrk"), name=name, pools=listed, trusted=trusted, created_at=db.now)
    return get(db, name)


def set_draining(db: Db, name: str, draining: bool) -> WorkerRecord:
    db.run("UPDATE workers SET draining = ? WHERE name = ? AND NOT removed", draining, name)
    return get(db, name)


def remove(db: Db, name: str) -> WorkerRecord:
    record = get(db, name)
    db.run("UPDATE workers SET removed = 1 WHERE id = ?", record.id)
    return record


def forget(db: Db, ids: Iterable[str]) -> None:
    db.executemany("DELETE FROM workers WHERE id = ? AND removed", ((id,) for id in ids))


def note_contacts(db: Db, by_id: Mapping[str, Contact]) -> None:
    changes = ((contact.model_dump_json(), id) for id, contact in by_id.items())
    db.executemany("UPDATE workers SET contact = ? WHERE id = ?", changes)


def enrolled(db: Db) -> list[WorkerRecord]:
    return [_record(row) for row in db.all("SELECT * FROM workers WHERE NOT removed ORDER BY name")]


def accounts(db: Db) -> dict[str, bool]:
    """Map each worker's id to whether its account is to be revoked. The revoked ones come first."""
    return {id: bool(gone) for id, gone in db.all("SELECT id, removed FROM workers ORDER BY removed DESC")}
