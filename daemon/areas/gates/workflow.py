"""A gate: install what the trees need, run each round's check, and write the transcript.

Whatever the entry or the checks did wrong is in the transcript. A fault of the machinery fails the job
instead, so that it is never a finding about the entry.

Dependencies are in one worker's cache, which a round prefers. A round that goes to another finds none, and is run
again there after an install. So a busy worker's gates spread over the fleet.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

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
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.store import blobs
from pinfold.store.blobs import Blob
from pinfold.store.runs import Report, RunRecord
from pinfold.store.store import Store

INSTALL_TRIES = 2
#: How many times a step may find its dependencies gone, as workers come and go, before the gate fails.
MAX_MISSES = 10
#: How much of npm's output a check's reason quotes. The run's log has the rest.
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


@dataclass(frozen=True, slots=True)
class _Wanted:
    """The dependencies that one tree needs installed."""

    whose: str
    package: Package
    key: str
    registry: str


@dataclass(frozen=True, slots=True)
class _Installed:
    #: The entry's dependencies and the base's.
    wanted: list[_Wanted | None]
    worker: str | None


def _never_kept() -> Problem:
    detail = "No worker kept the installed dependencies for long enough. Try again, or tell the operator."
    return Problem(503, "sandbox_failed", detail)


def shape(scheduler: Scheduler, tenant: str, disk_mb: int) -> Shape:
    largest = scheduler.largest(tenant, Kind.GATE)
    vcpu = min(transcript.CPUS, largest.vcpu) if largest else transcript.CPUS
    return Shape("gate", vcpu, transcript.MEMORY_GB * 1024, disk_mb, transcript.PIDS)


def _report(run: RunRecord) -> Report:
    """Return a run's report. Raise Problem if the sandbox failed, or someone cancelled the run."""
    report = run.report
    if report is None or report.exit.ending is Ending.CANCELLED:
        raise Problem(409, CANCELLED.code, CANCELLED.detail)
    if report.exit.ending in _MACHINERY and report.data is None:
        raise Problem(503, "sandbox_failed", f"{run.step}: {report.exit.describe('The sandbox')}")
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
        #: Each image's version of Node, by runtime digest.
        self._node_versions: dict[str, str] = {}
        self._default_registry: str | None = None
        #: By tenant, key and the worker that was found to lack it, so that gates which start together install once.
        self._installing = ByKey[tuple[str, str, str | None], trio.Lock](trio.Lock)
        #: One semaphore for each tenant. A working gate holds its package files and tests in memory, and a waiting gate
        #: holds nothing. More than `max_leases` gates could not all hold a lease.
        self._working = ByKey[str, trio.Semaphore](lambda: trio.Semaphore(engine.policy.max_leases))
        #: Held to read a report, which takes many times its size.
        self._reading = trio.Lock()

    def _run(
        self, job: Job, spec: GateSpec, driver: Drivers, run: BaseModel, disk_mb: int, *inputs: Blob
    ) -> NewRun:
        return NewRun(
            driver,
            run,
            spec.image,
            shape(self._engine.scheduler, job.tenant, disk_mb),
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

        async def settle(each: Check, installed: _Installed | _Fault) -> None:
            status, tests, reason, run = await self._check(job, spec, each, installed, allowance)
            name, reason = well_formed(each.name), reason and well_formed(reason)
            summary = GateCheck(
                round=each.round, name=name, status=status, tests=len(tests), reason=reason, run=run
            )
            found[each.round] = Checked(each.round, each.name, status, tests), summary
            await job.emit(f"round {each.round}", "check", summary.model_dump())

        with ExitStack() as pins:
            installed = await self._dependencies(job, spec, plan, pins)
            async with trio.open_nursery() as nursery:
                for each in plan.checks:
                    nursery.start_soon(settle, each, installed)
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
                "node --version", self._run(job, spec, check.ProbeDriver, check.ProbeSpec(), check.DISK_MB)
            )
            if not (version := _report(run).data):
                raise Problem(
                    422, "no_node", f"The image {spec.image} has no working node. Use one that has."
                )
            self._node_versions[spec.runner] = version
        return self._node_versions[spec.runner]

    async def _dependencies(
        self, job: Job, spec: GateSpec, plan: sources.Plan, pins: ExitStack
    ) -> _Installed | _Fault:
        if plan.refusal:
            return _Fault(plan.refusal)
        wanted: list[_Wanted | None] = []
        for whose, package in plan.packages.items():
            if package is None:
                wanted.append(None)
                continue
            registry = await self._registry()
            key = hashlib.sha256(f"{package.digest} {spec.runner} {registry}".encode()).hexdigest()
            pins.enter_context(self._cache.pinned(job.tenant, key))
            wanted.append(_Wanted(whose, package, key, registry))
        return await self._provide(job, spec, wanted, None, "")

    async def _provide(
        self, job: Job, spec: GateSpec, wanted: list[_Wanted | None], lacking: str | None, suffix: str
    ) -> _Installed | _Fault:
        """Install all the dependencies on one worker: `lacking` if it is given, or any.

        `suffix` ends the steps' names.
        """
        worker = lacking
        for each in filter(None, wanted):
            async with self._installing[job.tenant, each.key, lacking]:
                found = await self._install(job, spec, each, worker, suffix)
            if isinstance(found, _Fault):
                return _Fault(f"{each.whose}: {found.reason}", found.run)
            worker = found
        return _Installed(wanted, worker)

    async def _registry(self) -> str:
        if registry := self._settings().registry or self._default_registry:
            return registry
        self._default_registry = await install.npm_default_registry()
        return self._default_registry

    async def _holder(self, job: Job, spec: GateSpec, key: str, worker: str | None) -> str | None:
        """Find a worker that has the dependencies. If `worker` is given and can take a round now, ask only it."""
        scheduler = self._engine.scheduler
        size = shape(scheduler, job.tenant, check.DISK_MB)
        ticket = Ticket(job.id, job.tenant, Kind.GATE, spec.runner, size, worker=worker, pinned=True)
        return await self._cache.holder(job.tenant, key, scheduler.could_take(ticket))

    async def _install(
        self, job: Job, spec: GateSpec, wanted: _Wanted, worker: str | None, suffix: str
    ) -> str | _Fault:
        """Install one tree's dependencies, and return the worker that has them."""
        package, key, number, failures = wanted.package, wanted.key, 0, 0
        # After a restart, a step that succeeded may find its cache emptied. The next one fills it again.
        while (holder := await self._holder(job, spec, key, worker)) is None:
            if (number := number + 1) > MAX_MISSES:
                raise _never_kept()
            step = f"install {key[:12]} {number}{suffix}"
            lockfile = await in_bulk_thread(relocated, package.lockfile, wanted.registry)
            contents = {MANIFEST: package.manifest, package.lockfile_name: lockfile}
            files = {name: await self._blobs.stage_bytes(content) for name, content in contents.items()}
            asked = install.InstallSpec(
                key=key, registry=wanted.registry, files={n: b.digest for n, b in files.items()}
            )
            new = self._run(job, spec, install.InstallDriver, asked, install.DISK_MB, *files.values())
            run = await job.start(step, replace(new, worker=worker, pinned=worker is not None))
            await job.emit(step, "install", {"run": run.id})
            report = _report(run := await self._engine.finished(job.tenant, run.id))
            if report.exit.ending is Ending.TIMEOUT:
                return _Fault(f"the install timed out after {install.SECONDS} s", run.id)
            if report.exit.ending is Ending.EXITED and not (report.exit.exit_code or report.data):
                worker = run.attempts[-1].worker
            elif (failures := failures + 1) == INSTALL_TRIES:
                return _Fault(
                    f"the install failed: {await self._failure_reason(job, run.id, report)}", run.id
                )
        return holder

    async def _failure_reason(self, job: Job, run_id: str, report: Report) -> str:
        log = await self._store.read(lambda db: read_log(db, job.tenant, run_id))
        return str(report.data or report.exit.detail or log[:QUOTED_BYTES].decode(errors="replace").strip())

    async def _round(
        self, job: Job, spec: GateSpec, asked: check.RoundSpec, installed: _Installed
    ) -> RunRecord | _Fault:
        new, step = self._run(job, spec, check.RoundDriver, asked, check.DISK_MB), f"round {asked.round}"
        for misses in range(MAX_MISSES):
            run = await job.run(step, replace(new, worker=installed.worker, pinned=misses > 0))
            if run.report is None or run.report.exit.detail != check.NOT_INSTALLED:
                return run
            step = f"round {asked.round}, try {misses + 2}"
            again = await self._provide(job, spec, installed.wanted, run.attempts[-1].worker, f" for {step}")
            if isinstance(again, _Fault):
                return again
            installed = again
        raise _never_kept()

    async def _check(
        self, job: Job, spec: GateSpec, each: Check, installed: _Installed | _Fault, allowance: Allowance
    ) -> tuple[Status, list[Reported], str | None, str | None]:
        """Run one round's check, and return its status, tests, reason and run."""
        if isinstance(installed, _Fault):
            return Status.ERROR, [], installed.reason, installed.run
        if each.fault:
            return Status.ERROR, [], each.fault, None
        if not each.timeout_seconds:
            return Status.TIMEOUT, [], "timeoutSeconds in check.json is not a positive number", None
        modules, tools = (wanted.key if wanted else None for wanted in installed.wanted)
        asked = check.RoundSpec(
            round=each.round,
            command=each.command,
            timeout_seconds=each.timeout_seconds,
            entry_tar=spec.request.entry_tar,
            base_tar=spec.request.base_tar,
            modules=modules,
            tools=tools,
        )
        if isinstance(run := await self._round(job, spec, asked, installed), _Fault):
            return Status.ERROR, [], run.reason, run.run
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
