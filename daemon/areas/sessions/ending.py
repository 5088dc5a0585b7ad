"""The last events of a session's log, which are written however the session ended."""

from functools import partial

from pinfold.daemon.areas.sessions.driver import end_of
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.services.events import EventLog
from pinfold.protocols.acp.events import last_records
from pinfold.protocols.limits import Kind
from pinfold.store import sessions
from pinfold.store.db import Db
from pinfold.store.events import NewEvent
from pinfold.store.runs import RunRecord


def record_end(events: EventLog, live_sessions: LiveSessions, db: Db, run: RunRecord) -> None:
    """Write a session's last events. This is called in the transaction that finishes any run."""
    if run.kind is not Kind.SESSION:
        return
    assert run.report is not None
    turn, is_open = sessions.last_turn(db, run.tenant, run.id)
    records = last_records(end_of(run.report), turn if is_open else None)
    events.append(db, run.tenant, run.id, [NewEvent(*record) for record in records])
    db.on_commit(partial(live_sessions.remove, run.id))
