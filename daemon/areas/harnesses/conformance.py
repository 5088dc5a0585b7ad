"""Conformance: a job that runs one exercised session, judges its log, and signs the findings."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from pinfold.daemon.areas.harnesses import launch
from pinfold.daemon.areas.harnesses.driver import ExerciseDriver
from pinfold.daemon.areas.sessions.driver import end_of
from pinfold.daemon.engine.drivers import RETRIED_ATTEMPTS
from pinfold.daemon.engine.jobs import Job, Workflow, read_spec
from pinfold.daemon.services.events import EventLog
from pinfold.isolation.sharing.turns import in_bulk_thread
from pinfold.protocols.acp import capabilities, events, grammar
from pinfold.protocols.acp.capabilities import Trial
from pinfold.protocols.acp.events import Reason
from pinfold.protocols.acp.framing import Json
from pinfold.protocols.acp.pins import Permissions, Pins
from pinfold.protocols.api.agents import CallQuery
from pinfold.protocols.api.harnesses import EVIDENCE_TYPE, Conformance, Findings, Subject
from pinfold.protocols.api.host import Signed
from pinfold.protocols.gateway import mcp
from pinfold.protocols.limits import Shape
from pinfold.protocols.model import Number, Reply, timestamp
from pinfold.protocols.problems import Problem
from pinfold.protocols.signatures import Signer
from pinfold.store import gateway as calls
from pinfold.store import harnesses
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord
from pinfold.store.store import Store

#: The exercise has fewer steps than this, and each has the timeout.
MAX_STEPS = 20
STDERR_CHARACTERS = 4000


class ConformanceSpec(Reply):
    subject: Subject
    timeout_seconds: Number


def _pins(spec: ConformanceSpec) -> Pins:
    subject = spec.subject
    return Pins(
        **launch.pins(subject.contract),
        profile=subject.name,
        profile_version=subject.version,
        release=subject.release,
        runtime_digest=subject.contract.runtime_digest if subject.release else None,
        configuration=subject.configuration,
        shape=subject.shape,
        route=subject.model,
        grants=(f"{mcp.PROBE_SERVER}/{mcp.PROBE_TOOL}",) if subject.contract.mcp else (),
        permissions=Permissions.ALLOW,
        turn_seconds=spec.timeout_seconds,
        total_seconds=MAX_STEPS * spec.timeout_seconds,
    )


def _findings(job: Job, subject: Subject, run: RunRecord, stored: list[tuple[str, str]]) -> Findings:
    assert run.report is not None
    log = [(kind, json.loads(data)) for kind, data in stored]
    first: dict[str, Json] = dict(reversed(log))
    if events.STARTED not in first:
        raise Problem(503, "failed_to_start", end_of(run.report).detail)
    declared = capabilities.declared(first.get(events.READY, {}).get("initialize", {}))
    trials = {name: Trial(**fields) for name, fields in (run.report.data or {}).get("trials", {}).items()}
    shown, broken = capabilities.summarise(declared, trials)
    rules = grammar.judge(log, broken)
    passed = all(rule.passed for rule in rules)
    stderr = "" if passed else "\n".join(data["text"] for kind, data in log if kind == events.STDERR)
    return Findings(
        conformance=job.id,
        subject=subject,
        passed=passed,
        rules=rules,
        capabilities=shown,
        posture=first[events.STARTED]["posture"],
        session=run.id,
        stderr=stderr[-STDERR_CHARACTERS:],
        issued_at=timestamp(datetime.now(UTC)),
    )


class ConformanceWorkflow(Workflow[ConformanceSpec]):
    name = "harness conformance"
    id_prefix = "hconf"
    spec = ConformanceSpec

    def __init__(
        self, store: Store, events: EventLog, signer: Signer, shape_table: Callable[[], Sequence[Shape]]
    ) -> None:
        self._store = store
        self._events = events
        self._signer = signer
        self._shape_table = shape_table

    async def run(self, job: Job, spec: ConformanceSpec) -> Signed:
        run = await self._session(job, spec)
        with self._events.follow(job.tenant, run.id) as follower:
            stored = [(event.type, event.data) async for batch in follower for event in batch]
        findings = await in_bulk_thread(_findings, job, spec.subject, run, stored)
        if not findings.passed:
            await self._blame_provider(run, spec.subject.model)
        return self._signer.sign(EVIDENCE_TYPE, findings.model_dump(mode="json"))

    async def _session(self, job: Job, spec: ConformanceSpec) -> RunRecord:
        for number in range(1, RETRIED_ATTEMPTS + 1):
            run = await job.run(f"session {number}", ExerciseDriver.new_run(self._shape_table(), _pins(spec)))
            assert run.report is not None
            if run.cancelled:
                raise Problem(409, "cancelled", "Its session was cancelled.")
            if (end := end_of(run.report)).reason is not Reason.LOST:
                return run
        raise Problem(503, "lost", end.detail)

    async def _blame_provider(self, run: RunRecord, route: str) -> None:
        """Raise Problem if the model's provider served none of the calls. That is not a finding about the harness."""
        page = await self._store.read(lambda db: calls.model_calls(db, run.tenant, CallQuery(session=run.id)))
        if page.items and all(
            c.status is None or c.status in (401, 403, 429) or c.status >= 500 for c in page.items
        ):
            detail = (
                f"Model route {route!r} served none of the harness's calls. Fix it, or leave out --model."
            )
            raise Problem(502, "provider_unavailable", detail)

    def on_finish(self, db: Db, job: JobRecord) -> None:
        if job.result is None:
            return
        done = show(job)
        if done.state == "passed" and done.evidence and done.subject.profile and done.subject.version:
            harnesses.mark_verified(db, job.tenant, done.subject.profile, done.subject.version, done.evidence)


def show(job: JobRecord) -> Conformance:
    evidence = Signed.model_validate_json(job.result) if job.result else None
    findings = Findings.model_validate(evidence.payload) if evidence else None
    return Conformance(
        id=job.id,
        state=("passed" if findings.passed else "failed")
        if findings
        else "error"
        if job.error
        else "running",
        subject=read_spec(ConformanceSpec, job).subject,
        created_at=job.created_at,
        finished_at=job.finished_at,
        error=job.error,
        findings=findings,
        evidence=evidence,
    )
