"""A session as a run: one sandbox, from its files going in to its files coming out."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import trio

from pinfold.daemon.areas.sandboxes import processes
from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.areas.sessions import workspaces
from pinfold.daemon.areas.sessions.endpoints import SessionEndpoints
from pinfold.daemon.areas.sessions.live import POSITION_KEY, LiveSession, Position
from pinfold.daemon.areas.sessions.registry import STOPPING, LiveSessions
from pinfold.daemon.areas.sessions.specs import SessionSpec, new_token
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.config.sessions import SessionSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Blob, Driver, NewRun, Report, RunRecord, StorageUnavailable
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.gateway.gateway import Gateway
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.secrets import Secrets
from pinfold.daemon.services.workspaces import lay_tar
from pinfold.protocols.acp import events
from pinfold.protocols.acp.conversation import Bounds, Conversation
from pinfold.protocols.acp.events import End, Reason, TurnOutcome
from pinfold.protocols.acp.framing import dump
from pinfold.protocols.acp.pins import HOME, WORKSPACE, Pins
from pinfold.protocols.api.runs import Evidence
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.people import working_for
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.interface import Process, Sandbox
from pinfold.protocols.worker.specs import Pipe, ProcessSpec, SandboxSpec, Scratch, SecurityProfile
from pinfold.protocols.worker.steps import STREAMS
from pinfold.scheduler import shapes

log = logging.getLogger(__name__)

_MOUNTS = (Scratch(WORKSPACE), Scratch("/tmp", mode=0o1777), Scratch(HOME, mode=0o700), STREAMS)
_LAUNCH_KEY = "launch"
#: The conversation enforces the session's time limit. The sandbox's own limit is this much later, as a backstop.
BACKSTOP_SECONDS = 10
#: How long `run_script` has to read what a dead agent wrote last.
LAST_WORD_SECONDS = 1
#: The pause between tries at saving a workspace on a full disk.
RETRY_SECONDS = 1
_BROKEN = End(Reason.LOST, "The session could not go on.", TurnOutcome.LOST)


class _Launch(Reply):
    """What the agent was given. It is stored before the agent starts, for a daemon that resumes the session."""

    token: str
    hosts: list[str]
    posture: dict[str, Any]


def end_of(report: Report) -> End:
    """Its detail also names the files that were not kept, so that nobody first learns of it when resuming."""
    data = report.data or {}
    if stored := data.get("end"):
        end = End(Reason(stored["reason"]), stored["detail"], TurnOutcome(stored["turn"]))
    else:
        end = events.end_of(report.exit)
    for key, files in (("workspace_error", "The workspace"), ("home_error", "The agent's home")):
        if why := data.get(key):
            detail = f"{end.detail} {files} was not kept. {why.removeprefix('workspace: ')}"
            end = End(end.reason, detail, end.turn)
    return end


class SessionDriver(Driver[SessionSpec]):
    name = "session"
    kind = Kind.SESSION
    spec = SessionSpec
    resumable = True
    keeps_files = True

    def __init__(
        self,
        blobs: Blobs,
        events: EventLog,
        gateway: Gateway,
        secrets: Secrets,
        live_sessions: LiveSessions,
        readiness: Readiness,
        settings: Callable[[], SessionSettings],
        egress: Callable[[], EgressSettings],
    ) -> None:
        self._blobs = blobs
        self._events = events
        self._gateway = gateway
        self._secrets = secrets
        self._live_sessions = live_sessions
        self._readiness = readiness
        self._settings = settings
        self._egress = egress

    @classmethod
    def new_run(cls, shape_table: Sequence[Shape], pins: Pins) -> NewRun:
        spec, shape = SessionSpec(pins=pins), shapes.named(shape_table, pins.shape)
        return NewRun(cls, spec, pins.image, shape, id_prefix="ses", runner=pins.runtime_digest)

    @classmethod
    def needs_trust(cls, spec: SessionSpec) -> bool:
        return bool(spec.pins.secrets or (spec.earlier and spec.earlier.private))

    def bounds(self, pins: Pins) -> Bounds:
        return self._settings().bounds

    async def run_script(self, live: LiveSession, pins: Pins, data: dict[str, Any]) -> None:
        """Runs beside the conversation, and is cancelled when that ends. It may add to the report's data."""

    def sandbox(self, run: RunRecord, spec: SessionSpec) -> SandboxSpec:
        return SandboxSpec(
            *(run.tenant, run.runner, run.shape, _MOUNTS, SecurityProfile.SESSION),
            keep_files=self.keeps_files,
            low_weight=True,
        )

    async def run(self, attempt: Attempt, box: Sandbox, spec: SessionSpec) -> Report:
        await workspaces.give_identity(box, spec.pins)
        for folder, digest in zip((WORKSPACE, HOME), spec.files, strict=True):
            if digest:
                await lay_tar(box, await attempt.source(digest), attempt.run.shape, folder)
                attempt.allow(0)
        launch = _Launch(
            token=spec.token or new_token(),
            hosts=list(self._egress().session_for(attempt.tenant)),
            posture=asdict(await box.inspect()),
        )
        await attempt.save([], checkpoint := {_LAUNCH_KEY: dict(launch)})
        return await self._converse(attempt, box, spec.pins, None, checkpoint)

    async def resume(
        self,
        attempt: Attempt,
        box: Sandbox,
        spec: SessionSpec,
        process: Process,
        checkpoint: Mapping[str, Any],
    ) -> Report:
        return await self._converse(attempt, box, spec.pins, process, checkpoint)

    async def salvage(self, attempt: Attempt, box: Sandbox, spec: SessionSpec, exit: Exit) -> Report:
        data: dict[str, Any] = {}
        return Report(exit, evidence=await self._keep_files(attempt, box, data), data=data)

    async def _converse(
        self,
        attempt: Attempt,
        box: Sandbox,
        pins: Pins,
        process: Process | None,
        checkpoint: Mapping[str, Any],
    ) -> Report:
        """Hold the conversation with the agent, starting it first if there is no `process`."""
        launch, bounds = _Launch(**checkpoint[_LAUNCH_KEY]), self.bounds(pins)
        endpoints = SessionEndpoints(self._gateway.usage, pins, launch.token, launch.hosts)
        talk = Conversation(pins, bounds, endpoints.mcp_servers, trio.current_time())
        talk.records.insert(0, (events.STARTED, dump({"posture": launch.posture})))
        if process and POSITION_KEY in checkpoint:
            await self._restore(talk, attempt.run, process, checkpoint)

        async def environment() -> dict[str, str]:
            with working_for(attempt.run.opened_by):  # Whoever calls, the secrets are the opener's.
                return pins.env | await self._secrets.variables(attempt.tenant, pins.secrets) | env

        run, data = attempt.run, dict[str, Any]()
        inside = LiveSandbox(run.id, run.tenant, run.shape, box, environment)
        live = LiveSession(attempt, inside, self._live_sessions.readers[run.id], talk, checkpoint)
        try:
            async with trio.open_nursery() as logger:
                async with endpoints.open(live, resumed=bool(process)) as env, trio.open_nursery() as company:
                    if process:
                        await processes.adopt(box, company)
                    else:
                        process = await attempt.spawn(box, _agent(pins, bounds, await environment()))
                    await process.status()  # The log begins only once the agent has surely been spawned.
                    logger.start_soon(live.keep_log, process)
                    self._live_sessions.add(live)
                    attempt.resumed.set()
                    if self._readiness.draining:
                        talk.close(trio.current_time(), STOPPING)
                    company.start_soon(self.run_script, live, pins, data)
                    exit = await live.converse(process)
                    # Stop whatever was started beside the agent since it died.
                    box.stop(Ending.CANCELLED, None)
                    company.cancel_scope.deadline = trio.current_time() + LAST_WORD_SECONDS
                await live.commit()
                logger.cancel_scope.cancel()
            attempt.allow(0)
            async with live.workspace_lock:
                evidence = await self._keep_files(attempt, box, data) if self.keeps_files else ()
        finally:
            live.gone = True
            talk.close(trio.current_time(), _BROKEN)
            async with live.workspace_lock:
                pass  # Whoever is reading the workspace finishes before the engine removes it.
        assert talk.end is not None
        if talk.end.reason is Reason.LOST:  # The session is lost even if the agent exited cleanly.
            exit = Exit(Ending.LOST, usage=exit.usage, detail=talk.end.detail)
        return Report(exit, evidence=evidence, data=data | {"end": asdict(talk.end)})

    async def _restore(
        self, talk: Conversation, run: RunRecord, process: Process, checkpoint: Mapping[str, Any]
    ) -> None:
        """Restore the conversation. Input that was logged but has not reached the agent is read from the log again."""
        status = await process.status()
        missing = Position(**checkpoint[POSITION_KEY]).stdin - status.stdin_offset
        sent = "".join(
            f"{line}\n" for line in await self._events.newest(run.tenant, run.id, events.SENT, missing)
        )
        talk.restore(
            checkpoint, sent[len(sent) - missing :].encode(), status.seconds_since_start, trio.current_time()
        )

    async def _keep_files(self, attempt: Attempt, box: Sandbox, data: dict[str, Any]) -> tuple[Evidence, ...]:
        """Keep the workspace and the home. The home is not evidence, which any reader may download: it holds tokens."""
        if (workspace := await self._keep(attempt, box, WORKSPACE, data, "workspace_error")) is None:
            return ()
        evidence = attempt.keep(workspaces.KEPT_NAME, workspace)
        attempt.allow(0)
        if home := await self._keep(attempt, box, HOME, data, "home_error"):
            attempt.kept.append(home)
            data[workspaces.HOME_KEY] = home.digest
        return (evidence,)

    async def _keep(
        self, attempt: Attempt, box: Sandbox, folder: str, data: dict[str, Any], error_key: str
    ) -> Blob | None:
        """Keep one folder. If the disk is full, wait one step's time for room, since the sandbox has the only copy."""
        last_try = attempt.deadline - 2 * RETRY_SECONDS
        while True:
            try:
                return await workspaces.keep(self._blobs, box, folder, attempt.run.shape)
            except Problem as problem:
                if not isinstance(problem, StorageUnavailable) or trio.current_time() > last_try:
                    data[error_key] = problem.detail.encode(errors="replace").decode()
                    return None
            log.warning("waiting for the disk, to save %s", folder, extra={"fields": {"run": attempt.run.id}})
            attempt.allow(0)
            await trio.sleep(RETRY_SECONDS)


def _agent(pins: Pins, bounds: Bounds, env: dict[str, str]) -> ProcessSpec:
    return ProcessSpec(
        tuple(pins.command),
        env,
        pins.working_directory,
        pins.total_seconds + bounds.grace_seconds + BACKSTOP_SECONDS,
        stdin=Pipe(),
        separate_stderr=True,
        # An agent outlives a tool of its own that runs out of memory.
        survives_oom_kills=True,
    )
