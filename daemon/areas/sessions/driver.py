"""A session as a run: one sandbox, from its workspace going in to its workspace coming out."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import trio

from pinfold.daemon.areas.sessions import workspaces
from pinfold.daemon.areas.sessions.endpoints import SessionEndpoints
from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.areas.sessions.registry import STOPPING, LiveSessions
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.config.sessions import SessionSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Blob, Driver, NewRun, Report
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.gateway.gateway import Gateway
from pinfold.daemon.services.readiness import Readiness
from pinfold.isolation.linux.layout import Folder, Layout
from pinfold.protocols.acp import events
from pinfold.protocols.acp.conversation import Bounds, Conversation
from pinfold.protocols.acp.events import End, Reason, TurnOutcome
from pinfold.protocols.acp.framing import dump
from pinfold.protocols.acp.pins import HOME, WORKSPACE, Pins
from pinfold.protocols.api.runs import Evidence
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem
from pinfold.scheduler import shapes

_LAYOUT = Layout((Folder(WORKSPACE), Folder("/tmp", mode=0o1777), Folder(HOME, mode=0o700)), interactive=True)
#: The conversation keeps the session's time. The sandbox's own limit is this much later, as a backstop.
BACKSTOP_SECONDS = 10
#: For `run_script` to read what a dead agent wrote last.
LAST_WORD_SECONDS = 1
_BROKEN = End(Reason.LOST, "The session could not go on.", TurnOutcome.LOST)


class SessionSpec(Reply):
    pins: Pins
    #: The digest of the tar that went in.
    workspace: str | None = None


def end_of(report: Report) -> End:
    if stored := (report.data or {}).get("end"):
        return End(Reason(stored["reason"]), stored["detail"], TurnOutcome(stored["turn"]))
    return events.end_of(report.exit)


class SessionDriver(Driver[SessionSpec]):
    name = "session"
    kind = Kind.SESSION
    spec = SessionSpec

    def __init__(
        self,
        blobs: Blobs,
        events: EventLog,
        gateway: Gateway,
        live_sessions: LiveSessions,
        readiness: Readiness,
        settings: Callable[[], SessionSettings],
        egress: Callable[[], EgressSettings],
    ) -> None:
        self._blobs = blobs
        self._events = events
        self._gateway = gateway
        self._live_sessions = live_sessions
        self._readiness = readiness
        self._settings = settings
        self._egress = egress

    @classmethod
    def new_run(cls, shape_table: Sequence[Shape], pins: Pins, workspace: Blob | None = None) -> NewRun:
        spec = SessionSpec(pins=pins, workspace=workspace.digest if workspace else None)
        shape = shapes.named(shape_table, pins.shape)
        return NewRun(cls, spec, pins.image, shape, [workspace] if workspace else [], id_prefix="ses")

    def bounds(self, pins: Pins) -> Bounds:
        return self._settings().bounds

    async def run_script(self, live: LiveSession, pins: Pins, data: dict[str, Any]) -> None:
        """Runs beside the conversation, and is cancelled when that ends. It may add to the report's data."""

    async def collect(self, attempt: Attempt, live: LiveSession, data: dict[str, Any]) -> list[Evidence]:
        try:
            return [attempt.keep(workspaces.KEPT_NAME, await workspaces.keep(self._blobs, live))]
        except Problem as problem:
            data["workspace_error"] = problem.detail.encode(errors="replace").decode()
            return []

    async def run(self, attempt: Attempt, spec: SessionSpec) -> Report:
        pins, bounds = spec.pins, self.bounds(spec.pins)
        endpoints = SessionEndpoints(self._gateway.usage, self._egress().session_for(attempt.tenant), pins)
        box = await attempt.sandbox(_LAYOUT)
        if spec.workspace:
            await workspaces.fill(self._blobs, box, await attempt.blob(spec.workspace))
        talk = Conversation(pins, bounds, endpoints.mcp_servers, trio.current_time())
        talk.records.insert(0, (events.STARTED, dump({"posture": asdict(box.posture())})))
        live = LiveSession(attempt, box, talk, self._events)
        self._live_sessions.add(live)
        timeout = pins.total_seconds + bounds.grace_seconds + BACKSTOP_SECONDS
        data: dict[str, Any] = {}
        try:
            async with trio.open_nursery() as logger:
                logger.start_soon(live.keep_log)
                async with endpoints.open(live) as environment, trio.open_nursery() as company:
                    await attempt.start(pins.command, environment, pins.working_directory, timeout)
                    if self._readiness.draining:
                        talk.close(trio.current_time(), STOPPING)
                    company.start_soon(self.run_script, live, pins, data)
                    exit = await live.converse(timeout)
                    company.cancel_scope.deadline = trio.current_time() + LAST_WORD_SECONDS
                await live.commit()
                logger.cancel_scope.cancel()
            attempt.allow(0)
            evidence = await self.collect(attempt, live, data)
        finally:
            live.gone = True
            talk.close(trio.current_time(), _BROKEN)
            async with live.workspace_lock:
                pass  # Whoever is reading the workspace finishes before the engine removes it.
        assert talk.end is not None
        return Report(exit, evidence=tuple(evidence), data=data | {"end": asdict(talk.end)})
