"""Finding a session, and showing it. What is live comes from memory, and the rest from its run."""

import trio

from pinfold.daemon.areas.sessions.driver import SessionDriver, end_of
from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.services.events import EventLog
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
from pinfold.protocols.people import is_limited
from pinfold.protocols.problems import Problem, not_found
from pinfold.store import gateway as calls
from pinfold.store import runs, sessions
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord
from pinfold.store.store import Store


def record(db: Db, tenant: str, session_id: str) -> RunRecord:
    try:
        if (run := runs.get(db, tenant, session_id)).kind is Kind.SESSION:
            return run
    except Problem:
        pass
    raise not_found("session", session_id)


def not_ready() -> Problem:
    return Problem(409, "session_not_ready", "The session has not started yet. Get it with ?wait=60 first.")


def refuse_conformance(run: RunRecord) -> None:
    if run.job is not None:
        raise Problem(409, "read_only", f"Conformance {run.job} drives this session. It can only be read.")


def stored(db: Db, run: RunRecord) -> Session:
    spec, end = SessionDriver.read_spec(run), run.report and end_of(run.report)
    pins, earlier = spec.pins, spec.earlier
    opening = sessions.opening(db, run.tenant, run.id) if earlier else None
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
        labels=dict(run.labels),
        opened_by=run.opened_by,
        secrets=pins.secrets,
        idle_seconds=pins.idle_seconds,
        conversation=earlier.conversation if earlier else run.id,
        resumed_from=earlier.session if earlier else None,
        resumed_by=sessions.resumed_by(db, run.tenant, run.id) if end else None,
        memory=("restored" if opening.restored else "lost") if opening else None,
        earlier_tokens=pins.earlier_tokens,
    )


class Sessions:
    def __init__(self, store: Store, events: EventLog, engine: Engine, live_sessions: LiveSessions) -> None:
        self._store = store
        self._events = events
        self._engine = engine
        self._live_sessions = live_sessions

    async def find(self, tenant: str, session_id: str) -> RunRecord:
        return await self._store.read(lambda db: record(db, tenant, session_id))

    async def open_one(self, tenant: str, session_id: str) -> LiveSession:
        """A running session that its tenant may act on."""
        if is_limited():
            await self.find(tenant, session_id)
        if (live := self._live_sessions.get(session_id)) and live.tenant == tenant and live.job is None:
            return live
        end = self._ending(session_id)
        run = await self.find(tenant, session_id)
        refuse_conformance(run)
        if end := end_of(run.report) if run.report else end:
            raise events.ended(end.detail)
        raise not_ready()

    def _ending(self, session_id: str) -> events.End | None:
        """Return the end of a session that is being stopped. One found lost is never live while its files are saved."""
        attempt = self._engine.attempts.get(session_id)
        return events.end_of(attempt.stopped) if attempt and attempt.stopped else None

    def current(self, run: RunRecord, session: Session) -> Session:
        if run.report is None and (wait := self._engine.waiting_for_files(run.id)):
            session = session.model_copy(update={"waiting_for": wait})
        if run.report is not None or (live := self._live_sessions.get(run.id)) is None:
            if run.report is None and self._ending(run.id):
                return session.model_copy(update={"state": "closing"})
            return session.model_copy(update={"waiting_for": self._engine.waiting_for(run)})
        talk = live.talk
        # A resumed session is ready only together with its `memory`, which comes from the log.
        ready = talk.ready and (session.memory or not session.resumed_from)
        state: SessionState = (
            "closing" if talk.end else "starting" if not ready else "busy" if talk.open_turn else "idle"
        )
        questions = [
            PermissionRequest(permission=n, title=q.title, options=[PermissionOption(**o) for o in q.options])
            for n, q in talk.questions.items()
        ]
        return session.model_copy(update={"state": state, "turns": talk.turns, "questions": questions})

    async def show(self, tenant: str, session_id: str, wait: float = 0) -> Session:
        """The session, once it is ready or has ended, or as it is when `wait` has passed."""
        was_live = self._live_sessions.get(session_id)
        run, session = await self._store.read(
            lambda db: (run := record(db, tenant, session_id), stored(db, run))
        )
        if was_live and run.report is None and not self._live_sessions.get(session_id):
            return await self.show(tenant, session_id)  # It ended during the read.
        session = self.current(run, session)
        if not wait or session.state in ("idle", "busy", "ended"):
            return session
        with trio.move_on_after(wait), self._events.follow(tenant, session_id) as follower:
            if session.state == "closing":
                await self._engine.finished(tenant, session_id)
            async for batch in follower:
                if any(event.type == events.READY for event in batch):
                    break
        return await self.show(tenant, session_id)
