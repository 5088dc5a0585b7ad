"""A gate: install what the trees need, run each round's check, and write the transcript.

Whatever the entry or the checks did wrong is in the transcript. A fault of the machinery fails the job
instead, so that it is never a finding about the entry.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import trio
from pydantic import BaseModel

from pinfold.daemon.areas.gates import check, install, sources
from pinfold.daemon.areas.gates.dependencies import Dependencies
from pinfold.daemon.config.gates import GateSettings
from pinfold.daemon.engine.drivers import RETRIED_ATTEMPTS, NewRun
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.jobs import CANCELLED, Job, Workflow
from pinfold.daemon.engine.output import read_log
from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.sharing.turns import in_bulk_thread, in_thread
from pinfold.protocols.api.gates import GateCheck, GateOutcome, GateRequest
from pinfold.protocols.endings import Ending
from pinfold.protocols.gate import transcript
from pinfold.protocols.gate.javascript import well_formed
from pinfold.protocols.gate.packages import MANIFEST, Package, relocated
from pinfold.protocols.gate.reports import Allowance, Reported, Status, judge, read_report
from pinfold.protocols.gate.rounds import Check
from pinfold.protocols.gate.transcript import Checked, Transcript
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable
from pinfold.scheduler.policy import Policy
from pinfold.store import blobs
from pinfold.store.blobs import Blob
from pinfold.store.runs import Report, RunRecord
from pinfold.store.store import Store

INSTALL_TRIES = 2
#: Of npm's output, for a check's reason. The run's log has the rest.
QUOTED_BYTES = 600
_MACHINERY = (Ending.LOST, Ending.FAILED_TO_START)

Drivers = type[check.RoundDriver | check.ProbeDriver | install.InstallDriver]


class GateSpec(Reply):
    request: GateRequest
    #: The pinned reference, and its runtime digest.
    image: str
    runner: str


@dataclass(frozen=True, slots=True)
class _Fault:
    """Why every check is `error`."""

    reason: str
    run: str | None = None


def shape(policy: Policy, disk_mb: int) -> Shape:
    vcpu = min(transcript.CPUS, policy.vcpu)
    return Shape("gate", vcpu, transcript.MEMORY_GB * 1024, disk_mb, transcript.PIDS)


def _report(run: RunRecord) -> Report:
    """Raises if the machinery failed, or someone cancelled the run."""
    report = run.report
    if report is None or report.exit.ending is Ending.CANCELLED:
        raise Problem(409, CANCELLED.code, CANCELLED.detail)
    if report.exit.ending in _MACHINERY and report.data is None:
        raise Problem(503, "sandbox_failed", f"The sandbox of {run.step} failed. {report.exit.detail}")
    return report


class GateWorkflow(Workflow[GateSpec]):
    name = "gate"
    id_prefix = "gat"
    spec = GateSpec

    def __init__(
        self,
        store: Store,
        engine: Engine,
        blobs: Blobs,
        cache: Dependencies,
        settings: Callable[[], GateSettings],
    ) -> None:
        self._store = store
        self._engine = engine
        self._blobs = blobs
        self._cache = cache
        self._settings = settings
        #: By runtime digest.
        self._node_versions: dict[str, str] = {}
        self._default_registry: str | None = None
        #: By tenant and key, so that gates which start together install once.
        self._installing = ByKey[tuple[str, str], trio.Lock](trio.Lock)
        #: By tenant. A gate at work holds its package files and tests in memory; one that waits here, nothing.
        #: More than `max_leases` could not all hold a lease.
        self._working = ByKey[str, trio.Semaphore](lambda: trio.Semaphore(engine.policy.max_leases))
        #: Held to read a report, which takes many times its size.
        self._reading = trio.Lock()

    def _run(self, spec: GateSpec, driver: Drivers, run: BaseModel, disk_mb: int, *inputs: Blob) -> NewRun:
        return NewRun(
            driver,
            run,
            spec.image,
            shape(self._engine.policy, disk_mb),
            inputs,
            max_attempts=RETRIED_ATTEMPTS,
        )

    async def run(self, job: Job, spec: GateSpec) -> GateOutcome:
        async with self._working[job.tenant]:
            return await self._perform(job, spec)

    async def _perform(self, job: Job, spec: GateSpec) -> GateOutcome:
        request, allowance = spec.request, Allowance()
        entry, base = [
            await self._blobs.get(job.tenant, tar) for tar in (request.entry_tar, request.base_tar)
        ]
        plan = await sources.read_plan(self._blobs, entry, base, request.round)
        version = await self._node_version(job, spec)
        found: dict[int, tuple[Checked, GateCheck]] = {}

        async def settle(each: Check, keys: list[str | None] | _Fault) -> None:
            status, tests, reason, run = await self._check(job, spec, each, keys, allowance)
            name, reason = well_formed(each.name), reason and well_formed(reason)
            summary = GateCheck(
                round=each.round, name=name, status=status, tests=len(tests), reason=reason, run=run
            )
            found[each.round] = Checked(each.round, each.name, status, tests), summary
            await job.emit(f"round {each.round}", "check", summary.model_dump())

        with ExitStack() as pins:
            keys = await self._dependencies(job, spec, plan, pins)
            async with trio.open_nursery() as nursery:
                for each in plan.checks:
                    nursery.start_soon(settle, each, keys)
        ordered = [found[each.round] for each in plan.checks]
        written = Transcript(
            project=request.project,
            round=request.round,
            base=request.base,
            commit=request.commit,
            tree=request.tree,
            harness_digest=plan.harness_digest,
            harness_touched=request.checks_touched,
            image=spec.image,
            checks=[checked for checked, _ in ordered],
        )
        blob = await self._blobs.stage_bytes(await in_thread(written.encode))
        with self._blobs.keeping([blob]):
            await self._store.write_with_retry(lambda db: blobs.refer(db, job.tenant, blob, job.id))
        checks = [summary for _, summary in ordered]
        return GateOutcome(result=written.result, transcript=blob.digest, node_version=version, checks=checks)

    async def _node_version(self, job: Job, spec: GateSpec) -> str:
        if spec.runner not in self._node_versions:
            run = await job.run(
                "node --version", self._run(spec, check.ProbeDriver, check.ProbeSpec(), check.DISK_MB)
            )
            if not (version := _report(run).data):
                raise Problem(
                    422, "no_node", f"The image {spec.image} has no working node. Use one that has."
                )
            self._node_versions[spec.runner] = version
        return self._node_versions[spec.runner]

    async def _dependencies(
        self, job: Job, spec: GateSpec, plan: sources.Plan, pins: ExitStack
    ) -> list[str | None] | _Fault:
        """The cache keys of the entry's and the base's."""
        if plan.refusal:
            return _Fault(plan.refusal)
        keys: list[str | None] = []
        for whose, package in plan.packages.items():
            if package is None:
                keys.append(None)
                continue
            registry = await self._registry()
            key = hashlib.sha256(f"{package.digest} {spec.runner} {registry}".encode()).hexdigest()
            pins.enter_context(self._cache.pinned(job.tenant, key))
            async with self._installing[job.tenant, key]:
                if fault := await self._install(job, spec, package, key, registry):
                    return _Fault(f"{whose}: {fault.reason}", fault.run)
            keys.append(key)
        return keys

    async def _registry(self) -> str:
        if registry := self._settings().registry or self._default_registry:
            return registry
        self._default_registry = await install.npm_default_registry()
        return self._default_registry

    async def _install(
        self, job: Job, spec: GateSpec, package: Package, key: str, registry: str
    ) -> _Fault | None:
        number, failures = 0, 0
        # After a restart, a step that succeeded may find its cache emptied. The next one fills it again.
        while not await self._cache.installed(job.tenant, key):
            step = f"install {key[:12]} {(number := number + 1)}"
            lockfile = await in_bulk_thread(relocated, package.lockfile, registry)
            contents = {MANIFEST: package.manifest, package.lockfile_name: lockfile}
            files = {name: await self._blobs.stage_bytes(content) for name, content in contents.items()}
            asked = install.InstallSpec(
                key=key, registry=registry, files={n: b.digest for n, b in files.items()}
            )
            run = await job.start(
                step, self._run(spec, install.InstallDriver, asked, install.DISK_MB, *files.values())
            )
            await job.emit(step, "install", {"run": run.id})
            report = _report(await self._engine.finished(job.tenant, run.id))
            if report.exit.ending is Ending.TIMEOUT:
                return _Fault(f"the install timed out after {install.SECONDS} s", run.id)
            failures += report.exit.ending is not Ending.EXITED or bool(report.exit.exit_code or report.data)
            if failures == INSTALL_TRIES:
                return _Fault(
                    f"the install failed: {await self._failure_reason(job, run.id, report)}", run.id
                )
        return None

    async def _failure_reason(self, job: Job, run_id: str, report: Report) -> str:
        log = await self._store.read(lambda db: read_log(db, job.tenant, run_id))
        return str(report.data or report.exit.detail or log[:QUOTED_BYTES].decode(errors="replace").strip())

    async def _check(
        self, job: Job, spec: GateSpec, each: Check, keys: list[str | None] | _Fault, allowance: Allowance
    ) -> tuple[Status, list[Reported], str | None, str | None]:
        """Its status, tests, reason and run."""
        if isinstance(keys, _Fault):
            return Status.ERROR, [], keys.reason, keys.run
        if each.fault:
            return Status.ERROR, [], each.fault, None
        if not each.timeout_seconds:
            return Status.TIMEOUT, [], "timeoutSeconds in check.json is not a positive number", None
        asked = check.RoundSpec(
            round=each.round,
            command=each.command,
            timeout_seconds=each.timeout_seconds,
            entry_tar=spec.request.entry_tar,
            base_tar=spec.request.base_tar,
            modules=keys[0],
            tools=keys[1],
        )
        run = await job.run(f"round {each.round}", self._run(spec, check.RoundDriver, asked, check.DISK_MB))
        report, tests, unreadable = _report(run), [], ""
        if report.data:
            return Status.ERROR, [], f"the trees cannot be unpacked. {report.data}", run.id
        for file in report.evidence:
            blob = await self._blobs.get(job.tenant, file.content_hash)
            async with self._reading:
                try:
                    tests = await in_bulk_thread(read_report, await self._blobs.read(blob))
                except Unreadable as fault:
                    unreadable = f" (the report {fault})"
                allowance.spend(tests)
        status, reason = judge(report.exit.ending, report.exit.exit_code, tests, each.expected)
        return status, tests, reason and reason + unreadable, run.id
