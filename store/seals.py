"""Seals. A row that names a seal is withheld from every reader until that seal is released."""

from pinfold.store.db import Db


def withheld(column: str = "seal") -> str:
    """Return SQL that tests whether a row is withheld, given a column that names a seal or is NULL."""
    return f"EXISTS (SELECT 1 FROM seals WHERE seals.id = {column} AND released_at IS NULL)"


def create(db: Db, tenant: str, seal: str) -> None:
    db.run("INSERT OR IGNORE INTO seals (id, tenant) VALUES (?, ?)", seal, tenant)


def release(db: Db, tenant: str, seal: str) -> None:
    db.run(
        "UPDATE seals SET released_at = ? WHERE id = ? AND tenant = ? AND released_at IS NULL",
        db.now,
        seal,
        tenant,
    )


def released_at(db: Db, tenant: str, seal: str) -> str | None:
    moment: str | None = db.value("SELECT released_at FROM seals WHERE id = ? AND tenant = ?", seal, tenant)
    return moment
