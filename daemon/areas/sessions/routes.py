"""Routes for sessions."""

from contextlib import ExitStack, suppress
from typing import TypeVar

import trio
from quart import Response

from pinfold.daemon.areas.sessions import removal, views
from pinfold.daemon.areas.sessions.drafts import Drafts
from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.http.streams import EventStreams
from pinfold.protocols.api import labels
from pinfold.protocols.api.pages import EventQuery, Page, WaitQuery
from pinfold.protocols.api.sessions import (
    AgentRequest,
    Answer,
    NewSession,
    Prompt,
    SentRequest,
    Session,
    SessionQuery,
    Turn,
)
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem, not_found
from pinfold.store import runs
from pinfold.store import sessions as rows
from pinfold.store.db import Db
from pinfold.store.run_search import Filter
from pinfold.store.runs import RunRecord

#: How long a close waits for the drain, the kill and the saved workspace, before it answers `closing`.
CLOSE_SECONDS = 60
#: A retry waits this long for the first request's commit, even if its sender has hung up.
REMEMBER_SECONDS = 10

R = TypeVar("R", bound=Reply)


async def _once_logged(call: Call, live: LiveSession, reply: R) -> R:
    """Commit, storing the idempotency key with the message for the agent, so that no retry sends it twice."""
    with trio.move_on_after(REMEMBER_SECONDS, shield=True):
        await live.commit_with(lambda db: call.record(db, reply))
        call.stored_reply = reply
        return reply
    await live.commit()
    return reply


def routes(
    engine: Engine,
    drafts: Drafts,
    sessions: Sessions,
    live_sessions: LiveSessions,
    event_streams: EventStreams,
) -> Routes:
    api = Routes("Sessions")

    async def _await_ready(call: Call, session: Session, query: WaitQuery) -> Session:
        return await sessions.show(call.tenant, session.id, query.wait)

    @api.post("/v1/sessions", refresh=_await_ready)
    async def create_session(call: Call, body: NewSession, query: WaitQuery) -> Session:
        """Open a session, or resume one that has ended. `wait` holds the reply until it is ready or has ended."""
        engine.check_room(call.tenant)
        new, earlier = await drafts.of(call.tenant, body)
        admission = await engine.admit(call.tenant, new)

        def add(db: Db) -> Session:
            run = engine.add(db, admission)
            if earlier:
                rows.add_resumption(db, run.tenant, run.id, earlier.session, earlier.conversation)
            return views.stored(db, run)

        with engine.reserve_or_lease(admission):
            session = await call.commit(add)
        return await _await_ready(call, session, query)

    @api.get("/v1/sessions")
    async def list_sessions(call: Call, query: SessionQuery) -> Page[Session]:
        """List sessions, newest first."""
        wanted = Filter(
            kind=Kind.SESSION,
            labels=[labels.split(selector) for selector in query.label],
            person=query.person,
        )

        def read(db: Db) -> tuple[list[tuple[RunRecord, Session]], str | None]:
            if query.conversation:
                ids, following = rows.of_conversation(
                    db, call.tenant, query.conversation, query.cursor, query.limit
                )
            else:
                found, following = runs.page(db, call.tenant, query.cursor, query.limit, wanted)
                ids = [run.id for run in found]
            pairs = []
            for session_id in ids:
                # A session that cannot be read is still listed among the runs, where its outcome says why.
                with suppress(Problem):
                    run = views.record(db, call.tenant, session_id)
                    person = run.opened_by and run.opened_by.person
                    if set(wanted.labels) <= run.labels.items() and query.person in (None, person):
                        pairs.append((run, views.stored(db, run)))
            return pairs, following

        pairs, following = await call.read(read)
        return Page(items=[sessions.current(*pair) for pair in pairs], next_cursor=following)

    @api.get("/v1/sessions/<session_id>")
    async def get_session(call: Call, session_id: str, query: WaitQuery) -> Session:
        """Get a session. `wait` holds the reply while it is queued, starting or closing."""
        return await sessions.show(call.tenant, session_id, query.wait)

    @api.get("/v1/sessions/<session_id>/events", download=streams.EVENT_STREAM)
    async def follow_session(call: Call, session_id: str, query: EventQuery) -> Response:
        """Follow a session's events: every ACP message and line of stderr, its turns, and finally `finished`."""
        await sessions.find(call.tenant, session_id)
        reading = ExitStack()
        reading.enter_context(live_sessions.readers[session_id].in_use())
        call.afterwards(reading.close)
        return event_streams.follow(call, session_id, query)

    @api.post("/v1/sessions/<session_id>/prompts", status=202)
    async def prompt_session(call: Call, session_id: str, body: Prompt) -> Turn:
        """Start a turn. Its output, and its one `turn.ended`, are on the event stream."""
        live = await sessions.open_one(call.tenant, session_id)
        blocks = body.prompt or [{"type": "text", "text": body.text}]
        turn = live.talk.prompt(blocks, trio.current_time())
        return await _once_logged(call, live, Turn(session=session_id, turn=turn))

    @api.post("/v1/sessions/<session_id>/cancel", status=202)
    async def cancel_turn(call: Call, session_id: str) -> Session:
        """Cancel the open turn, if there is one. An agent that does not stop is killed after the grace period."""
        live = await sessions.open_one(call.tenant, session_id)
        await live.act(lambda talk, now: talk.cancel(now))
        return await sessions.show(call.tenant, session_id)

    @api.post("/v1/sessions/<session_id>/permissions/<permission>", status=200)
    async def answer_permission(call: Call, session_id: str, permission: str, body: Answer) -> Session:
        """Answer a permission request."""
        live = await sessions.open_one(call.tenant, session_id)
        if not (permission.isascii() and permission.isdigit() and len(permission) < 20):
            raise not_found("permission request", permission)
        await live.act(lambda talk, now: talk.answer(int(permission), body.option_id, now))
        return await sessions.show(call.tenant, session_id)

    @api.post("/v1/sessions/<session_id>/requests", status=202)
    async def send_request(call: Call, session_id: str, body: AgentRequest) -> SentRequest:
        """Send the agent any other ACP request, such as `session/set_mode` or `_pinfold/steer`."""
        live = await sessions.open_one(call.tenant, session_id)
        request_id = live.talk.request(body.method, body.params, trio.current_time())
        return await _once_logged(call, live, SentRequest(id=request_id))

    @api.post("/v1/sessions/<session_id>/close", status=200)
    async def close_session(call: Call, session_id: str) -> Session:
        """Close the agent's input, kill it after the grace period, and keep its workspace."""
        views.refuse_conformance(await sessions.find(call.tenant, session_id))
        if live := live_sessions.get(session_id):
            await live.act(lambda talk, now: talk.close(now))
        else:
            await call.write(lambda db: engine.cancel(db, call.tenant, session_id))
        await engine.finished(call.tenant, session_id, CLOSE_SECONDS)
        return await sessions.show(call.tenant, session_id)

    @api.delete("/v1/sessions/<session_id>")
    async def remove_session(call: Call, session_id: str) -> Session:
        """Delete a session, with its log, workspace and home. One that is running is killed first.

        Sessions that it resumes, or that resume it, stay as they are. So does what it has spent.
        """
        return await removal.remove(call, engine, session_id)

    return api
