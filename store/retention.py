"""Deleting what is old. A run or job stays while something holds it or its seal is not released.

Each function deletes at most `limit` things, so that no transaction is long, and says how many it did.
The events and blobs of a run or job become `leftovers`.
"""

from pinfold.store import blobs, holds, leftovers, seals, tenants
from pinfold.store.db import Db


def _free(table: str) -> str:
    return (
        f"NOT EXISTS (SELECT 1 FROM holds WHERE held = {table}.id) AND NOT {seals.withheld(f'{table}.seal')}"
    )


def _forget(db: Db, tenant: str, owner: str) -> None:
    leftovers.leave(db, tenant, owner)
    holds.let_go(db, tenant, owner)


def delete_run(db: Db, run_id: str) -> None:
    tenant, charged = db.all("DELETE FROM runs WHERE id = ? RETURNING tenant, charged", run_id)[0]
    tenants.charge(db, tenant, stored_bytes=-charged)
    _forget(db, tenant, run_id)


def old_runs(db: Db, before: str, limit: int) -> int:
    """Delete old runs that are in no job. A job's runs are deleted with the job."""
    rows = db.all(
        f"SELECT id FROM runs WHERE finished_at < ? AND job IS NULL AND {_free('runs')} LIMIT ?",
        before,
        limit,
    )
    for row in rows:
        delete_run(db, row["id"])
    return len(rows)


def old_jobs(db: Db, before: str, limit: int) -> int:
    """Delete old jobs, each with all its runs. The runs count towards `limit`."""
    rows = db.all(
        f"SELECT id, tenant FROM jobs WHERE finished_at < ? AND {_free('jobs')} "
        "AND NOT EXISTS (SELECT 1 FROM runs JOIN holds ON held = runs.id WHERE job = jobs.id) LIMIT ?",
        *(before, limit),
    )
    done = 0
    for job_id, tenant in rows:
        for run in db.all("SELECT id FROM runs WHERE job = ?", job_id):
            delete_run(db, run["id"])
            done += 1
        db.run("DELETE FROM jobs WHERE id = ?", job_id)
        _forget(db, tenant, job_id)
        if (done := done + 1) >= limit:
            break
    return done


def old_uploads(db: Db, before: str, limit: int) -> int:
    # The index orders one owner's rows by age. A separate branch avoids scanning the tenants' own uploads, which are
    # the majority.
    old = "SELECT digest, tenant, owner FROM blob_refs WHERE created_at < ?2"
    sql = f"{old} AND owner = ?1 UNION ALL {old} AND owner > ?1 || ':' AND owner < ?1 || ';' LIMIT ?3"
    rows = db.all(sql, blobs.UPLOAD, before, limit)
    for row in rows:
        db.run("DELETE FROM blob_refs WHERE digest = ? AND tenant = ? AND owner = ?", *row)
    return len(rows)


def old_keys(db: Db, before: str, limit: int) -> int:
    return db.run(
        "DELETE FROM idempotency WHERE rowid IN (SELECT rowid FROM idempotency WHERE created_at < ? LIMIT ?)",
        before,
        limit,
    )


def loose_blobs(db: Db, files: list[str], limit: int) -> int:
    """Delete blobs that no tenant refers to. The digests of those that had files are added to `files`."""
    rows = db.all("SELECT digest FROM loose_blobs LIMIT ?", limit)
    for (digest,) in rows:
        db.run("DELETE FROM loose_blobs WHERE digest = ?", digest)
        if not db.one("SELECT 1 FROM blob_refs WHERE digest = ? LIMIT 1", digest) and db.value(
            "DELETE FROM blobs WHERE digest = ? RETURNING content IS NULL", digest
        ):
            files.append(digest)
    return len(rows)
