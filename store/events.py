"""The event log: numbered streams that only grow, and end with one final event."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache
from itertools import chain, groupby
from operator import attrgetter

from msgspec import Struct

from pinfold.store import people, seals
from pinfold.store.db import Db

#: Each INSERT hands the GIL over, so a burst should take few. Each size is compiled apart, so there are few sizes:
#: those below the step, and its multiples up to the most.
_MOST_ROWS, _STEP_ROWS = 512, 32


class NewEvent(Struct, frozen=True, gc=False):
    type: str
    #: JSON text on one line.
    data: str
    seal: str | None = None
    #: Nothing follows it, so readers stop.
    final: bool = False


class StoredEvent(Struct, frozen=True, gc=False):
    seq: int
    type: str
    at: str
    #: Empty if the data was too large to return. Read it with `piece` then.
    data: str
    final: bool


@cache
def _insert(rows: int) -> str:
    """Return SQL that takes what the rows share, and then each one's type and data."""
    values = ", ".join(f"(?1, ?2 + {n}, ?3, ?4, ?5, ?6, ?, ?)" for n in range(rows))
    return f"INSERT INTO events (stream, seq, tenant, at, seal, final, type, data) VALUES {values}"


def append(db: Db, tenant: str, stream: str, events: Sequence[NewEvent]) -> int:
    """Return the number that the first event got."""
    first = next_seq = (db.value("SELECT max(seq) FROM events WHERE stream = ?", stream) or 0) + 1
    for (seal, final), alike in groupby(events, attrgetter("seal", "final")):
        values = list(chain.from_iterable(map(attrgetter("type", "data"), alike)))
        while left := len(values) // 2:
            rows = min(left - left % _STEP_ROWS or left, _MOST_ROWS)
            db.execute(_insert(rows), (stream, next_seq, tenant, db.now, seal, final, *values[: 2 * rows]))
            del values[: 2 * rows]
            next_seq += rows
    return first


def _own(db: Db) -> str:
    """Return SQL that tests whether the caller may see the stream in the statement's first parameter."""
    return people.own_id(db, "?1", "runs", "jobs")


def after(
    db: Db,
    tenant: str,
    stream: str,
    seq: int,
    limit: int = 1000,
    max_bytes: int = 1 << 20,
    *,
    large: bool = True,
) -> list[StoredEvent]:
    """The visible events that follow `seq`: at least one if there is any, and about `max_bytes` at most.

    Unless `large`, an event that alone has more comes without its data.
    """
    found = []
    data = "data" if large else f"iif(length(CAST(data AS BLOB)) > {max_bytes:d}, '', data)"
    rows = db.execute(
        f"SELECT seq, type, at, {data}, final FROM events WHERE stream = ?1 AND seq > ? AND tenant = ? "
        f"AND {_own(db)} AND NOT {seals.withheld()} ORDER BY seq LIMIT ?",
        (stream, seq, tenant, limit),
    )
    for row in rows:
        found.append(StoredEvent(row[0], row[1], row[2], row[3], bool(row[4])))
        if (max_bytes := max_bytes - len(row[3])) <= 0 or not row[3]:
            break
    rows.close()
    return found


def piece(db: Db, tenant: str, stream: str, seq: int, start: int, size: int) -> bytes:
    """Read part of an event's data without loading the rest. Empty past its end, or if the event was deleted."""
    sql = f"SELECT rowid FROM events WHERE stream = ?1 AND seq = ? AND tenant = ? AND {_own(db)}"
    if (row := db.value(sql, stream, seq, tenant)) is None:
        return b""
    with db.blobopen("events", "data", row, readonly=True) as data:
        data.seek(start)
        return data.read(size)


def ended(db: Db, tenant: str, stream: str) -> bool:
    """Whether a stream has ended. It also has if its run or job is deleted, or is not the reader's."""
    sql = "SELECT final FROM events WHERE stream = ? AND tenant = ? ORDER BY seq DESC LIMIT 1"
    work = "SELECT 1 FROM runs WHERE id = ?1 UNION ALL SELECT 1 FROM jobs WHERE id = ?1"
    return bool(
        db.value(sql, stream, tenant) or not db.value(f"SELECT EXISTS ({work}) AND {_own(db)}", stream)
    )


def last_of_type(db: Db, tenant: str, stream: str, type: str) -> int:
    """The number of the newest such event, or 0."""
    sql = f"SELECT seq FROM events WHERE stream = ?1 AND tenant = ? AND type = ? AND {_own(db)}"
    return int(db.value(f"{sql} ORDER BY seq DESC LIMIT 1", stream, tenant, type) or 0)


def newest_of_type(db: Db, tenant: str, stream: str, type: str, characters: int) -> list[str]:
    """Return the data of the newest events of this type, enough to hold `characters` in all, oldest first."""
    found = []
    sql = f"SELECT data FROM events WHERE stream = ?1 AND tenant = ? AND type = ? AND {_own(db)} ORDER BY seq DESC"
    with closing(db.execute(sql, (stream, tenant, type))) as rows:
        while characters > 0 and (row := rows.fetchone()):
            found.append(row[0])
            characters -= len(row[0])
    return found[::-1]
