"""Deleting a session. Its record of calls stays, since the tenant's budget is counted from that."""

from contextlib import suppress
from functools import partial

import trio

from pinfold.daemon.areas.sessions import views
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http.call import Call
from pinfold.daemon.services import bulk
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.people import working_for
from pinfold.protocols.problems import Problem
from pinfold.store import leftovers, people, retention, runs, sessions
from pinfold.store.db import Db
from pinfold.store.store import StorageUnavailable

#: How long it waits for a running session to end.
END_SECONDS = 60
_NOT_ENDED = "The session has been told to stop, but has not ended yet. Delete it again."


async def remove(call: Call, engine: Engine, session_id: str) -> Session:
    """Delete a session and return its last state. Runs that got a copy of its files go too, whoever opened them."""
    tenant, deleted = call.tenant, list[str]()

    def parts(db: Db) -> list[str]:
        views.refuse_conformance(views.record(db, tenant, session_id))
        return [session_id, *sessions.runs_on_files(db, tenant, session_id)]

    def stop(db: Db) -> list[str]:
        run_ids = parts(db)
        with people.unlimited(db):
            for run_id in (unfinished := runs.unfinished_among(db, tenant, run_ids)):
                engine.discard(db, tenant, run_id)
        return unfinished

    def delete(db: Db) -> Session:
        deleted[:] = parts(db)
        session = views.stored(db, views.record(db, tenant, session_id))
        with people.unlimited(db):
            if runs.unfinished_among(db, tenant, deleted):
                raise Problem(409, "session_not_ended", _NOT_ENDED, retry_after=5)
        for run_id in deleted:
            retention.delete_run(db, run_id)
        return session

    stopping = await call.write(stop)
    with trio.move_on_after(END_SECONDS), working_for(None):
        for run_id in stopping:
            await engine.finished(tenant, run_id)
    session = await call.commit(delete)
    with suppress(StorageUnavailable):  # Nothing leads to the rest, and the next sweep deletes it.
        for run_id in deleted:
            await bulk.write_until_done(
                call, partial(leftovers.delete_some, limit=bulk.STEP_ROWS, owner=run_id)
            )
    return session
