"""Routes for sessions."""

import trio
from quart import Response

from pinfold.daemon.areas.agents import bindings
from pinfold.daemon.areas.sessions import files, views, workspaces
from pinfold.daemon.areas.sessions.driver import STOPPING, SessionDriver
from pinfold.daemon.features import Feature
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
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
from pinfold.protocols.limits import Kind
from pinfold.protocols.problems import not_found
from pinfold.store import runs
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord

routes = Routes("Sessions")

#: How long a close waits for the drain, the kill and the saved workspace, before it answers `closing`.
CLOSE_SECONDS = 60
#: A prompt that is in the log gets its idempotency key stored, even if its sender hangs up meanwhile.
REMEMBER_SECONDS = 10


async def _await_ready(call: Call, session: Session, query: WaitQuery) -> Session:
    return await views.show(call.core, call.tenant, session.id, query.wait)


@routes.post("/v1/sessions", refresh=_await_ready)
async def create_session(call: Call, body: NewSession, query: WaitQuery) -> Session:
    """Open a session with a published agent. `wait` holds the reply until it is ready or has ended."""
    core = call.core
    core.engine.check_room(call.tenant)
    pins = await bindings.pins_for_session(core, call.tenant, body.agent)
    [tar] = await core.blobs.take(call.tenant, {"workspace": body.workspace}) if body.workspace else [None]
    new = SessionDriver.new_run(core, pins, tar)
    if tar is not None:
        await workspaces.check(core, tar, new.shape)
    admission = await core.engine.admit(call.tenant, new)
    with core.engine.eagerly(admission):
        session = await call.commit(lambda db: views.stored(db, core.engine.add(db, admission)))
    return await _await_ready(call, session, query)


@routes.get("/v1/sessions")
async def list_sessions(call: Call, query: PageQuery) -> Page[Session]:
    """List sessions, newest first."""

    def read(db: Db) -> tuple[list[tuple[RunRecord, Session]], str | None]:
        found, following = runs.page(
            db, call.tenant, query.cursor, query.limit, kind=Kind.SESSION, state=None, job=None
        )
        return [(run, views.stored(db, runs.get(db, call.tenant, run.id))) for run in found], following

    pairs, following = await call.read(read)
    return Page(items=[views.current(call.core, *pair) for pair in pairs], next_cursor=following)


@routes.get("/v1/sessions/<session_id>")
async def get_session(call: Call, session_id: str, query: WaitQuery) -> Session:
    """Get a session. `wait` holds the reply while it is queued, starting or closing."""
    return await views.show(call.core, call.tenant, session_id, query.wait)


@routes.get("/v1/sessions/<session_id>/events", download=streams.EVENT_STREAM)
async def follow_session(call: Call, session_id: str, query: EventQuery) -> Response:
    """Follow a session: every ACP message and line of stderr, its turns, and last `finished`."""
    await views.find(call.core, call.tenant, session_id)
    return streams.event_stream(call, session_id, query)


@routes.post("/v1/sessions/<session_id>/prompts", status=202)
async def prompt_session(call: Call, session_id: str, body: Prompt) -> Turn:
    """Start a turn. Its output, and its one `turn.ended`, are on the event stream."""
    live = await views.open_one(call.core, call.tenant, session_id)
    blocks = body.prompt or [{"type": "text", "text": body.text}]
    with trio.move_on_after(REMEMBER_SECONDS, shield=True):
        turn = Turn(session=session_id, turn=live.talk.prompt(blocks, trio.current_time()))
        await live.commit()
        return await call.commit(lambda _: turn) if call.key else turn
    await live.commit()
    return turn


@routes.post("/v1/sessions/<session_id>/cancel", status=202)
async def cancel_turn(call: Call, session_id: str) -> Session:
    """Cancel the open turn, if there is one. An agent that does not stop is killed after the grace period."""
    live = await views.open_one(call.core, call.tenant, session_id)
    await live.act(lambda talk, now: talk.cancel(now))
    return await views.show(call.core, call.tenant, session_id)


@routes.post("/v1/sessions/<session_id>/permissions/<permission>", status=200)
async def answer_permission(call: Call, session_id: str, permission: str, body: Answer) -> Session:
    """Answer a permission request."""
    live = await views.open_one(call.core, call.tenant, session_id)
    if not (permission.isascii() and permission.isdigit() and len(permission) < 20):
        raise not_found("permission request", permission)
    await live.act(lambda talk, now: talk.answer(int(permission), body.option_id, now))
    return await views.show(call.core, call.tenant, session_id)


@routes.post("/v1/sessions/<session_id>/requests", status=202)
async def send_request(call: Call, session_id: str, body: AgentRequest) -> SentRequest:
    """Send the agent any other ACP request, such as `session/set_mode` or `_pinfold/steer`."""
    live = await views.open_one(call.core, call.tenant, session_id)
    return SentRequest(id=await live.act(lambda talk, now: talk.request(body.method, body.params, now)))


@routes.post("/v1/sessions/<session_id>/close", status=200)
async def close_session(call: Call, session_id: str) -> Session:
    """Close the agent's input, kill it after the grace period, and keep its workspace."""
    core = call.core
    views.refuse_conformance(await views.find(core, call.tenant, session_id))
    if live := views.live_of(core, session_id):
        await live.act(lambda talk, now: talk.close(now))
    else:
        await core.store.write(lambda db: core.engine.cancel(db, call.tenant, session_id))
    await core.engine.finished(call.tenant, session_id, CLOSE_SECONDS)
    return await views.show(core, call.tenant, session_id)


class Sessions(Feature):
    routes = (routes, files.routes)
    drivers = (SessionDriver,)

    async def drain(self) -> None:
        for driver in views.drivers(self.core):
            for live in driver.live.values():
                self.core.spawn(live.act, lambda talk, now: talk.close(now, STOPPING))
