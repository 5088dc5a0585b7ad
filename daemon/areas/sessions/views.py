"""Finding a session, and showing it. What is live comes from memory, and the rest from its run."""

import trio

from pinfold.daemon.areas.sessions.driver import SessionDriver, SessionSpec, end_of
from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.core import Core
from pinfold.protocols.acp import events
from pinfold.protocols.api.runs import RunState
from pinfold.protocols.api.sessions import (
    PermissionOption,
    PermissionRequest,
    Session,
    SessionEnd,
    SessionState,
)
from pinfold.protocols.limits import Kind
from pinfold.protocols.problems import Problem, not_found
from pinfold.store import gateway as calls
from pinfold.store import runs, sessions
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord


def drivers(core: Core) -> list[SessionDriver]:
    return [driver for driver in core.engine.drivers.values() if isinstance(driver, SessionDriver)]


def live_of(core: Core, run_id: str) -> LiveSession | None:
    return next((driver.live[run_id] for driver in drivers(core) if run_id in driver.live), None)


def record(db: Db, tenant: str, session_id: str) -> RunRecord:
    try:
        if (run := runs.get(db, tenant, session_id)).kind is Kind.SESSION:
            return run
    except Problem:
        pass
    raise not_found("session", session_id)


async def find(core: Core, tenant: str, session_id: str) -> RunRecord:
    return await core.store.read(lambda db: record(db, tenant, session_id))


async def open_one(core: Core, tenant: str, session_id: str) -> LiveSession:
    """A running session that its tenant may act on."""
    driver = core.engine.drivers[SessionDriver.name]
    assert isinstance(driver, SessionDriver)
    if (live := driver.live.get(session_id)) and live.tenant == tenant:
        return live
    run = await find(core, tenant, session_id)
    refuse_conformance(run)
    if run.report is not None:
        raise Problem(409, "session_ended", f"{end_of(run.report).detail} Open a new session.")
    raise not_ready()


def not_ready() -> Problem:
    return Problem(409, "session_not_ready", "The session has not started yet. Get it with ?wait=60 first.")


def refuse_conformance(run: RunRecord) -> None:
    if run.job is not None:
        raise Problem(409, "read_only", f"Conformance {run.job} drives this session. It can only be read.")


def stored(db: Db, run: RunRecord) -> Session:
    pins, end = SessionSpec.model_validate_json(run.spec).pins, run.report and end_of(run.report)
    return Session(
        id=run.id,
        state="ended" if end else "queued" if run.state is RunState.QUEUED else "starting",
        **pins.model_dump(include={"agent", "profile", "profile_version", "release", "image", "permissions"}),
        conformance=run.job,
        shape=run.shape.name,
        model=pins.route,
        turns=sessions.last_turn(db, run.tenant, run.id)[0] if end else 0,
        questions=[],
        usage=calls.session_usage(db, run.tenant, run.id),
        waiting_for=None,
        created_at=run.created_at,
        ended_at=run.finished_at,
        end=SessionEnd(reason=end.reason, detail=end.detail) if end else None,
    )


def current(core: Core, run: RunRecord, session: Session) -> Session:
    if run.report is not None or (live := live_of(core, run.id)) is None:
        return session.model_copy(update={"waiting_for": core.engine.waiting_for(run)})
    talk = live.talk
    state: SessionState = (
        "closing" if talk.end else "starting" if not talk.ready else "busy" if talk.open_turn else "idle"
    )
    questions = [
        PermissionRequest(permission=n, title=q.title, options=[PermissionOption(**o) for o in q.options])
        for n, q in talk.questions.items()
    ]
    return session.model_copy(update={"state": state, "turns": talk.turns, "questions": questions})


async def show(core: Core, tenant: str, session_id: str, wait: float = 0) -> Session:
    """The session, once it is ready or has ended, or as it is when `wait` has passed."""
    was_live = live_of(core, session_id)
    run, session = await core.store.read(lambda db: (run := record(db, tenant, session_id), stored(db, run)))
    if was_live and run.report is None and not live_of(core, session_id):
        return await show(core, tenant, session_id)  # It ended during the read.
    session = current(core, run, session)
    if not wait or session.state in ("idle", "busy", "ended"):
        return session
    with trio.move_on_after(wait), core.events.follow(tenant, session_id) as follower:
        if session.state == "closing":
            await core.engine.finished(tenant, session_id)
        async for batch in follower:
            if any(event.type == events.READY for event in batch):
                break
    return await show(core, tenant, session_id)
