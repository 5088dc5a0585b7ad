"""The event log: numbered streams that only grow, and end with one final event."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from pinfold.store import seals
from pinfold.store.db import Db

#: Rows in one INSERT. Each statement hands the GIL over, so a burst should take few.
_ROWS = 128


class NewEvent(NamedTuple):
    type: str
    #: JSON text on one line.
    data: str
    seal: str | None = None
    #: Nothing follows it, so readers stop.
    final: bool = False


class StoredEvent(NamedTuple):
    seq: int
    type: str
    at: str
    data: str
    final: bool


def append(db: Db, tenant: str, stream: str, events: Sequence[NewEvent]) -> list[StoredEvent]:
    first = (db.value("SELECT max(seq) FROM events WHERE stream = ?", stream) or 0) + 1
    for start in range(0, len(events), _ROWS):
        some = events[start : start + _ROWS]
        values: list[object] = []
        for seq, event in enumerate(some, first + start):
            values += (stream, seq, tenant, event.type, db.now, event.seal, event.final, event.data)
        db.execute("INSERT INTO events VALUES " + ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(some)), values)
    return [StoredEvent(seq, e.type, db.now, e.data, e.final) for seq, e in enumerate(events, first)]


def after(
    db: Db, tenant: str, stream: str, seq: int, limit: int = 1000, max_bytes: int = 1 << 20
) -> list[StoredEvent]:
    """The visible events that follow `seq`: at least one if there is any, and about `max_bytes` at most."""
    found = []
    rows = db.execute(
        "SELECT seq, type, at, data, final FROM events WHERE stream = ? AND seq > ? AND tenant = ? "
        f"AND NOT {seals.withheld()} ORDER BY seq LIMIT ?",
        (stream, seq, tenant, limit),
    )
    for row in rows:
        found.append(StoredEvent(row[0], row[1], row[2], row[3], bool(row[4])))
        if (max_bytes := max_bytes - len(row[3])) <= 0:
            break
    rows.close()
    return found


def ended(db: Db, tenant: str, stream: str) -> bool:
    sql = "SELECT final FROM events WHERE stream = ? AND tenant = ? ORDER BY seq DESC LIMIT 1"
    return bool(db.value(sql, stream, tenant))


def last_of_type(db: Db, tenant: str, stream: str, type: str) -> int:
    """The number of the newest such event, or 0."""
    sql = "SELECT seq FROM events WHERE stream = ? AND tenant = ? AND type = ? ORDER BY seq DESC LIMIT 1"
    return int(db.value(sql, stream, tenant, type) or 0)


def newest_of_type(db: Db, tenant: str, stream: str, type: str, characters: int) -> list[str]:
    """The data of as many of the newest such events as hold `characters` between them, oldest first."""
    found = []
    sql = "SELECT data FROM events WHERE stream = ? AND tenant = ? AND type = ? ORDER BY seq DESC"
    with closing(db.execute(sql, (stream, tenant, type))) as rows:
        while characters > 0 and (row := rows.fetchone()):
            found.append(row[0])
            characters -= len(row[0])
    return found[::-1]
