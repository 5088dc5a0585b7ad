"""Events and blob references whose run or job has no row: not yet, or no longer.

A run comes and goes in one small transaction. Its bulk is stored before that, and deleted after it.
"""

import json
from collections.abc import Sequence

from pinfold.store.db import Db


def expect(db: Db, tenant: str, owner: str) -> None:
    db.run("INSERT OR IGNORE INTO leftovers VALUES (?, ?, 0)", owner, tenant)


def arrived(db: Db, owner: str) -> None:
    db.run("DELETE FROM leftovers WHERE owner = ?", owner)


def give_up(db: Db, owners: Sequence[str] | None = None) -> None:
    """Mark for deletion the leftovers of `owners` whose rows are still expected, or with None, of all such owners."""
    if owners is None:
        db.run("UPDATE leftovers SET due = 1 WHERE NOT due")
    else:
        db.run(
            "UPDATE leftovers SET due = 1 WHERE owner IN (SELECT value FROM json_each(?))", json.dumps(owners)
        )


def leave(db: Db, tenant: str, owner: str) -> None:
    db.run("INSERT OR REPLACE INTO leftovers VALUES (?, ?, 1)", owner, tenant)


def delete_some(db: Db, limit: int, owner: str | None = None) -> int:
    """Delete at most `limit` leftover rows, of `owner` or of any owner. Return how many were deleted."""
    left, (whose, *given) = limit, ["1"] if owner is None else ["owner = ?", owner]
    while left and (
        row := db.one(f"SELECT owner, tenant FROM leftovers WHERE due AND {whose} LIMIT 1", *given)
    ):
        # The newest first, so that whoever is still reading sees no gap.
        events = "SELECT rowid FROM events WHERE stream = ? ORDER BY seq DESC LIMIT ?"
        left -= db.run(f"DELETE FROM events WHERE rowid IN ({events})", row["owner"], left)
        digests = "SELECT digest FROM blob_refs WHERE owner = ?1 AND +tenant = ?2 LIMIT ?3"
        sql = f"DELETE FROM blob_refs WHERE owner = ?1 AND tenant = ?2 AND digest IN ({digests})"
        left -= db.run(sql, *row, left)
        if left:
            left -= db.run("DELETE FROM leftovers WHERE owner = ?", row["owner"])
    return limit - left
