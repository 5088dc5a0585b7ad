"""Replies kept by idempotency key. Each tenant has its own keys, as has each participant and limited person."""

from typing import NamedTuple

from pinfold.store.db import Db


class Key(NamedTuple):
    tenant: str
    subject: str
    key: str


class Remembered(NamedTuple):
    fingerprint: str
    reply: str


def find(db: Db, key: Key) -> Remembered | None:
    row = db.one(
        "SELECT fingerprint, reply FROM idempotency WHERE tenant = ? AND subject = ? AND key = ?", *key
    )
    return None if row is None else Remembered(*row)


def remember(db: Db, key: Key, fingerprint: str, reply: str) -> None:
    db.run("INSERT OR REPLACE INTO idempotency VALUES (?, ?, ?, ?, ?, ?)", *key, fingerprint, reply, db.now)
