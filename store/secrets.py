"""Secrets, which are encrypted before they come here. What a limited token sets is its person's alone."""

import sqlite3
from typing import NamedTuple

from pinfold.store import people
from pinfold.store.db import Db

_USABLE = f"FROM secrets WHERE tenant = ? AND {people.usable('secrets')}"


class Stored(NamedTuple):
    tenant: str
    name: str
    encrypted: bytes
    created_at: str
    updated_at: str
    #: Empty if the secret is the whole tenant's.
    person: str = ""


def put(db: Db, tenant: str, name: str, encrypted: bytes, person: str) -> Stored:
    sql = (
        "INSERT INTO secrets VALUES (?1, ?2, ?3, ?4, ?4, ?5) "
        "ON CONFLICT DO UPDATE SET encrypted = ?3, updated_at = ?4 RETURNING *"
    )
    return Stored(*db.all(sql, tenant, name, encrypted, db.now, person)[0])


def find(db: Db, tenant: str, name: str) -> Stored | None:
    """Find a secret by name. The person's own is preferred to the tenant's."""
    row = db.one(f"SELECT * {_USABLE} AND name = ? ORDER BY person DESC", tenant, name)
    return None if row is None else Stored(*row)


def count(db: Db, tenant: str, person: str) -> int:
    return int(db.value("SELECT count(*) FROM secrets WHERE tenant = ? AND person = ?", tenant, person))


def page(db: Db, tenant: str, cursor: str | None, limit: int) -> tuple[list[Stored], str | None]:
    """Return a page of secrets. For each name, it has the secret that `find` returns."""
    # Beside `max`, SQLite takes the other columns from the same row.
    columns = "tenant, name, encrypted, created_at, updated_at, max(person)"
    sql = f"SELECT {columns} {_USABLE} AND name > ? GROUP BY name ORDER BY name LIMIT ?"
    found = [Stored(*row) for row in db.all(sql, tenant, cursor or "", limit + 1)]
    return found[:limit], found[limit - 1].name if len(found) > limit else None


def remove(db: Db, tenant: str, name: str) -> Stored | None:
    if (stored := find(db, tenant, name)) is None:
        return None
    if people.limited_to(db) and not stored.person:
        raise people.shared("secrets")
    db.run("DELETE FROM secrets WHERE tenant = ? AND name = ? AND person = ?", tenant, name, stored.person)
    return stored


def in_backup(db: sqlite3.Connection) -> list[Stored]:
    """List every tenant's secrets in a backup. A backup by an older release has no such table."""
    if db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'secrets'").fetchone() is None:
        return []
    return [Stored(*row) for row in db.execute("SELECT * FROM secrets ORDER BY tenant, name")]
