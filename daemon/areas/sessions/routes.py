"""Routes for sessions."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import trio
from quart import Response

from pinfold.daemon.areas.sessions import views
from pinfold.daemon.areas.sessions.driver import SessionDriver
from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.engine.drivers import UnreadableRun
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.http.streams import EventStreams
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.workspaces import check_tar
from pinfold.protocols.acp.pins import Pins
from pinfold.protocols.api.pages import EventQuery, Page, PageQuery, WaitQuery
from pinfold.protocols.api.sessions import (
    AgentRequest,
    Answer,
    NewSession,
    Prompt,
    SentRequest,
    Session,
    Turn,
)
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import not_found
from pinfold.store import runs
from pinfold.store.db import Db
from pinfold.store.run_search import Filter
from pinfold.store.runs import RunRecord

#: How long a close waits for the drain, the kill and the saved workspace, before it answers `closing`.
CLOSE_SECONDS = 60
#: A retry waits this long for the first request's commit, even if its sender has hung up.
REMEMBER_SECONDS = 10

R = TypeVar("R", bound=Reply)


async def _once_logged(call: Call, live: LiveSession, reply: R) -> R:
    """Store the idempotency key with what the agent is to be sent, so that no retry sends it twice."""
    with trio.move_on_after(REMEMBER_SECONDS, shield=True):
        await live.commit_with(lambda db: call.record(db, reply))
        call.stored_reply = reply
        return reply
    await live.commit()
    return reply


def routes(
    engine: Engine,
    blobs: Blobs,
    sessions: Sessions,
    live_sessions: LiveSessions,
    event_streams: EventStreams,
    pins_of_agent: Callable[[str, str], Awaitable[Pins]],
    shape_table: Callable[[], Sequence[Shape]],
) -> Routes:
    api = Routes("Sessions")

    async def _await_ready(call: Call, session: Session, query: WaitQuery) -> Session:
        return await sessions.show(call.tenant, session.id, query.wait)

    @api.post("/v1/sessions", refresh=_await_ready)
    async def create_session(call: Call, body: NewSession, query: WaitQuery) -> Session:
        """Open a session with a published agent. `wait` holds the reply until it is ready or has ended."""
        engine.check_room(call.tenant)
        pins = await pins_of_agent(call.tenant, body.agent)
        [tar] = await blobs.take(call.tenant, {"workspace": body.workspace}) if body.workspace else [None]
        new = SessionDriver.new_run(shape_table(), pins, tar)
        if tar is not None:
            await check_tar(blobs, tar, new.shape)
        admission = await engine.admit(call.tenant, new)
        with engine.reserve_or_lease(admission):
            session = await call.commit(lambda db: views.stored(db, engine.add(db, admission)))
        return await _await_ready(call, session, query)

    @api.get("/v1/sessions")
    async def list_sessions(call: Call, query: PageQuery) -> Page[Session]:
        """List sessions, newest first."""

        def read(db: Db) -> tuple[list[tuple[RunRecord, Session]], str | None]:
            found, following = runs.page(
                db, call.tenant, query.cursor, query.limit, Filter(kind=Kind.SESSION)
            )
            pairs = []
            for run in found:
                with suppress(UnreadableRun):  # It is still among the runs, where its outcome says why.
                    pairs.append((run, views.stored(db, runs.get(db, call.tenant, run.id))))
            return pairs, following

        pairs, following = await call.read(read)
        return Page(items=[sessions.current(*pair) for pair in pairs], next_cursor=following)

    @api.get("/v1/sessions/<session_id>")
    async def get_session(call: Call, session_id: str, query: WaitQuery) -> Session:
        """Get a session. `wait` holds the reply while it is queued, starting or closing."""
        return await sessions.show(call.tenant, session_id, query.wait)

    @api.get("/v1/sessions/<session_id>/events", download=streams.EVENT_STREAM)
    async def follow_session(call: Call, session_id: str, query: EventQuery) -> Response:
        """Follow a session: every ACP message and line of stderr, its turns, and last `finished`."""
        await sessions.find(call.tenant, session_id)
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

    return api
