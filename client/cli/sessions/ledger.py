"""What this machine remembers of the folders that it mirrors, so that a later process can go on."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.protocols.problems import Problem
from pinfold.protocols.workspace.privacy import Privacy

KEEP_DAYS = 90
MAX_TITLE_CHARACTERS = 100

_TABLE = """
CREATE TABLE IF NOT EXISTS mirrors (
    conversation TEXT, folder BLOB, agent TEXT, title TEXT, used INTEGER, session TEXT, state TEXT,
    PRIMARY KEY (conversation, folder)
)"""


@dataclass(slots=True)
class Entry:
    conversation: str
    folder: Path
    agent: str | None = None
    title: str | None = None
    #: Nanoseconds since 1970.
    used: int = 0
    #: The session whose workspace `base` was agreed with.
    session: str | None = None
    base: dict[str, str] = field(default_factory=dict)
    privacy: Privacy = field(default_factory=Privacy)


def place() -> Path:
    """Return the ledger's path. It is outside the daemon's directory, which may be another account's, or be reset."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "pinfold-client/mirrors.db")


@contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    try:
        place().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(place(), timeout=30)) as db, db:
            db.execute(_TABLE)
            yield db
    except (OSError, sqlite3.Error) as error:
        detail = f"{place()} cannot be used: {error}. Remove it, or set XDG_STATE_HOME to a folder of yours."
        raise Problem(500, "ledger_unusable", detail) from None


def _key(folder: Path) -> bytes:
    return os.fsencode(folder.resolve())


def find(conversation: str, folder: Path) -> Entry:
    """Return the entry for a conversation and a folder. It is empty if the two have never been mirrored."""
    if not os.path.exists(place()):
        return Entry(conversation, folder)
    with _opened() as db:
        row = db.execute(
            "SELECT agent, title, used, session, state FROM mirrors WHERE conversation = ? AND folder = ?",
            (conversation, _key(folder)),
        ).fetchone()
    if row is None:
        return Entry(conversation, folder)
    agent, title, used, session, text = row
    state = json.loads(text)
    privacy = Privacy(set(state["private"]), state["rules"])
    return Entry(conversation, folder, agent, title, used, session, state["base"], privacy)


def save(entry: Entry) -> None:
    state = {"base": entry.base, "private": sorted(entry.privacy.paths), "rules": entry.privacy.rules}
    title = entry.title and entry.title[:MAX_TITLE_CHARACTERS].encode(errors="replace").decode()
    now = time.time_ns()
    with _opened() as db:
        db.execute("DELETE FROM mirrors WHERE used < ?", (now - KEEP_DAYS * 86400 * 10**9,))
        db.execute(
            "REPLACE INTO mirrors VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                entry.conversation,
                _key(entry.folder),
                entry.agent,
                title,
                now,
                entry.session,
                json.dumps(state),
            ),
        )


def recent(agent: str, folder: Path | None) -> list[Entry]:
    """Return one entry for each of the agent's conversations, newest first, without their lists of files."""
    if not os.path.exists(place()):
        return []
    with _opened() as db:
        rows = db.execute(
            "SELECT conversation, folder, title, max(used) FROM mirrors "
            "WHERE agent = ? AND folder = coalesce(?, folder) GROUP BY conversation ORDER BY 4 DESC",
            (agent, folder and _key(folder)),
        ).fetchall()
    return [Entry(name, Path(os.fsdecode(key)), agent, title, used) for name, key, title, used in rows]
