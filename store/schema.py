"""Forward migrations. `user_version` is the number of the last one applied."""

import sqlite3
from contextlib import closing
from pathlib import Path

MIGRATIONS = Path(__file__).with_name("migrations")


class DatabaseOpenError(Exception):
    """The database cannot be used. The message gives the cause and the fix."""


def migrate(path: Path, migrations: Path = MIGRATIONS) -> None:
    scripts = {int(script.name.partition("_")[0]): script for script in sorted(migrations.glob("*.sql"))}
    try:
        version = _version(path)
        if version > max(scripts):
            raise DatabaseOpenError(
                f"{path} has schema version {version}, from a newer Pinfold; this one reads up to "
                f"{max(scripts)}. Upgrade Pinfold, or restore a backup made by this release."
            )
        pending = [script.read_text() for number, script in scripts.items() if number > version]
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute("PRAGMA journal_mode = WAL")
            if pending:
                # One transaction: an upgrade that fails leaves what the older release can still open.
                db.executescript(
                    "\n".join(["BEGIN;", *pending, f"PRAGMA user_version = {max(scripts)}; COMMIT;"])
                )
    except sqlite3.Error as error:
        raise DatabaseOpenError(
            f"{path} cannot be opened: {error}. Check the disk, or restore a backup."
        ) from error


def _version(path: Path) -> int:
    if not path.exists():
        return 0
    # Read-only, so that a newer release's database is not even checkpointed.
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        return int(db.execute("PRAGMA user_version").fetchone()[0])
