"""A session is a run and its event stream. It has no table: what a crash must not lose is in the log."""

import json

from pinfold.protocols.acp import events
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
