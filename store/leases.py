"""Leases: each is the durable right of one attempt to hold one sandbox and to write its run's outcome."""

import sqlite3
from collections.abc import Iterable, Mapping

from pinfold.protocols.api.runs import AttemptSummary
from pinfold.protocols.endings import Ending
from pinfold.store import people
from pinfold.store.db import Db


def grant(
    db: Db,
    run_id: str,
    number: int,
    attempt_id: str,
    pool: str,
    expires_at: str,
    worker: str,
    process: str | None,
) -> AttemptSummary:
    db.insert("attempts", run=run_id, number=number, id=attempt_id, leased_at=db.now, worker=worker)
    db.insert(
        "leases",
        run=run_id,
        attempt=attempt_id,
        pool=pool,
        leased_at=db.now,
        expires_at=expires_at,
        worker=worker,
        worker_process=process,
    )
    return AttemptSummary(id=attempt_id, leased_at=db.now, worker=worker)


def renew(db: Db, attempt_ids: Iterable[str], expires_at: str) -> None:
    db.executemany(
        "UPDATE leases SET expires_at = ? WHERE attempt = ?", [(expires_at, a) for a in attempt_ids]
    )


def save_checkpoint(db: Db, run_id: str, changes: Mapping[str, str | None]) -> None:
    """Update a run's checkpoint, where None removes a key. The checkpoint is deleted with the lease."""
    for key, value in changes.items():
        if value is None:
            db.run("DELETE FROM checkpoints WHERE run = ? AND key = ?", run_id, key)
        else:
            upsert = (
                "INSERT INTO checkpoints VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
            )
            db.run(upsert, run_id, key, value)


def checkpoint(db: Db, run_id: str) -> dict[str, str]:
    return {
        row["key"]: row["value"] for row in db.all("SELECT key, value FROM checkpoints WHERE run = ?", run_id)
    }


def begin_epoch(db: Db) -> int:
    """Count one more start of the daemon."""
    return int(db.value("UPDATE epoch SET number = number + 1 RETURNING number"))


def release(db: Db, run_id: str, attempt_id: str, ending: Ending) -> bool:
    """Release a lease. Return False if the attempt does not hold it, in which case it may write nothing."""
    if not db.run("DELETE FROM leases WHERE run = ? AND attempt = ?", run_id, attempt_id):
        return False
    db.run(
        "UPDATE attempts SET released_at = ?, ending = ? WHERE run = ? AND id = ?",
        db.now,
        ending,
        run_id,
        attempt_id,
    )
    return True


def revoke(db: Db, run_id: str, attempt_id: str) -> bool:
    """Release a lease and forget the attempt, so that it does not count against the run's attempts."""
    if not db.run("DELETE FROM leases WHERE run = ? AND attempt = ?", run_id, attempt_id):
        return False
    db.run("DELETE FROM attempts WHERE run = ? AND id = ?", run_id, attempt_id)
    return True


def latest_placements(db: Db, runs: int) -> list[sqlite3.Row]:
    """List where the latest runs' attempts ran, oldest first, for every tenant."""
    return db.all(
        "SELECT runs.id, tenant, kind, runner, shape, attempts.worker FROM runs CROSS JOIN attempts ON run = runs.id "
        "WHERE runs.rowid > (SELECT max(rowid) FROM runs) - ? ORDER BY runs.rowid, number",
        runs,
    )


def held(db: Db, tenant: str | None) -> list[sqlite3.Row]:
    """List a tenant's leases, or with None, every tenant's."""
    return db.all(
        "SELECT leases.*, tenant, kind, step, runner, shape FROM leases CROSS JOIN runs ON runs.id = run "
        f"WHERE (?1 IS NULL OR tenant = ?1) AND {people.own(db, 'runs')} ORDER BY attempt",
        tenant,
    )
