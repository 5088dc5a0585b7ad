"""Holds: while one names a run, a job or an image digest, collection leaves it alone."""

from pinfold.store.db import Db


def hold(db: Db, tenant: str, holder: str, held: str) -> None:
    """Keep `held` from being collected. If the holder is a job, the hold ends when that job is collected."""
    db.run("INSERT OR IGNORE INTO holds (held, holder, tenant) VALUES (?, ?, ?)", held, holder, tenant)


def let_go(db: Db, tenant: str, holder: str) -> None:
    db.run("DELETE FROM holds WHERE holder = ? AND tenant = ?", holder, tenant)
