"""A session is a run and its event stream. What a crash must not lose is in the log."""

import json
from typing import NamedTuple

from pinfold.protocols.acp import events
from pinfold.store import people
from pinfold.store.db import Db


def last_turn(db: Db, tenant: str, session: str) -> tuple[int, bool]:
    """The number of the newest turn, or 0, and whether it is still open."""
    row = db.one(
        "SELECT type, data FROM events WHERE stream = ? AND tenant = ? AND type IN (?, ?) "
        "ORDER BY seq DESC LIMIT 1",
        *(session, tenant, events.TURN_STARTED, events.TURN_ENDED),
    )
    return (
        (0, False) if row is None else (json.loads(row["data"])["turn"], row["type"] == events.TURN_STARTED)
    )


class Opening(NamedTuple):
    """What came of a session's handshake."""

    agent_session: str
    restored: bool


def opening(db: Db, tenant: str, session: str) -> Opening | None:
    """Return the result of a session's handshake, or None if it has never been ready."""
    row = db.one(
        "SELECT json_extract(data, '$.session.sessionId'), json_extract(data, '$.restored_by') FROM events "
        "WHERE stream = ? AND tenant = ? AND type = ? ORDER BY seq LIMIT 1",
        *(session, tenant, events.READY),
    )
    return None if row is None else Opening(row[0], row[1] is not None)


def runs_on_files(db: Db, tenant: str, session: str) -> list[str]:
    """List the runs, whoever opened them, that got a copy of the session's files. Each has its id as its step."""
    sql = "SELECT id FROM runs INDEXED BY runs_by_subject WHERE step = ? AND job IS NULL AND tenant = ?"
    return [row[0] for row in db.all(sql, session, tenant)]


def add_resumption(db: Db, tenant: str, session: str, resumed_from: str, conversation: str) -> None:
    db.insert(
        "resumptions", session=session, tenant=tenant, resumed_from=resumed_from, conversation=conversation
    )


def resumed_by(db: Db, tenant: str, session: str) -> str | None:
    sql = "SELECT max(session) FROM resumptions WHERE resumed_from = ? AND tenant = ?"
    newest: str | None = db.value(f"{sql} AND {people.own_id(db, 'session', 'runs')}", session, tenant)
    return newest


def of_conversation(
    db: Db, tenant: str, conversation: str, cursor: str | None, limit: int
) -> tuple[list[str], str | None]:
    """List a conversation's session ids, newest first. The last is the conversation's id, whose session may be gone."""
    own = people.own_id(db, "session", "runs")
    rows, more = db.first(
        limit,
        "SELECT session FROM (SELECT session FROM resumptions WHERE conversation = ?1 AND tenant = ?2 "
        f"AND {own} UNION SELECT ?1) WHERE ?3 IS NULL OR session < ?3 ORDER BY session DESC",
        (conversation, tenant, cursor),
    )
    return [row[0] for row in rows], rows[-1][0] if more else None
