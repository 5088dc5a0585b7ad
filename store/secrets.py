"""Tenants' secrets, which are encrypted before they come here."""

import sqlite3
from typing import NamedTuple

from pinfold.store.db import Db


class Stored(NamedTuple):
    tenant: str
    name: str
    encrypted: bytes
    created_at: str
    updated_at: str


def put(db: Db, tenant: str, name: str, encrypted: bytes) -> Stored:
    sql = (
        "INSERT INTO secrets VALUES (?1, ?2, ?3, ?4, ?4) "
        "ON CONFLICT DO UPDATE SET encrypted = ?3, updated_at = ?4 RETURNING *"
    )
    return Stored(*db.all(sql, tenant, name, encrypted, db.now)[0])


def find(db: Db, tenant: str, name: str) -> Stored | None:
    row = db.one("SELECT * FROM secrets WHERE tenant = ? AND name = ?", tenant, name)
    return None if row is None else Stored(*row)


def count(db: Db, tenant: str) -> int:
    return int(db.value("SELECT count(*) FROM secrets WHERE tenant = ?", tenant))


def page(db: Db, tenant: str, cursor: str | None, limit: int) -> tuple[list[Stored], str | None]:
    sql = "SELECT * FROM secrets WHERE tenant = ? AND name > ? ORDER BY name LIMIT ?"
    found = [Stored(*row) for row in db.all(sql, tenant, cursor or "", limit + 1)]
    return found[:limit], found[limit - 1].name if len(found) > limit else None


def remove(db: Db, tenant: str, name: str) -> Stored | None:
    row = db.one("DELETE FROM secrets WHERE tenant = ? AND name = ? RETURNING *", tenant, name)
    return None if row is None else Stored(*row)


def in_backup(db: sqlite3.Connection) -> list[Stored]:
    """Every tenant's. A backup by an older release has no such table."""
    if db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'secrets'").fetchone() is None:
        return []
    return [Stored(*row) for row in db.execute("SELECT * FROM secrets ORDER BY tenant, name")]
