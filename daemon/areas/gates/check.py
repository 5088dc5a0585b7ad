"""One round's check in its sandbox, and the probe that asks an image for its Node."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.resources import files
from typing import Any

from pinfold.daemon.areas.gates import sources
from pinfold.daemon.areas.gates.dependencies import MODULES, cache_key
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report, RunRecord
from pinfold.daemon.engine.output import MAX_LOG_BYTES
from pinfold.daemon.services.blobs import Blobs, source_of
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.gate.reports import MAX_REPORT_BYTES
from pinfold.protocols.gate.rounds import CHECKS_FOLDER
from pinfold.protocols.gate.transcript import ENTRY_USER
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadFiles, HostFault, NoSuchFile
from pinfold.protocols.worker.interface import Process, Sandbox, Worker
from pinfold.protocols.worker.specs import (
    DEFAULT_ENV,
    CacheMount,
    File,
    ProcessSpec,
    SandboxSpec,
    Scratch,
    SecurityProfile,
)

#: The platform's `/work`, `/tmp` and `/out` together.
DISK_MB = 1024 + 512 + 16
REPORT = "report.json"
PROBE_SECONDS = 60
MAX_VERSION_BYTES = 100
BELOW_THE_FLOOR = "less than sandbox.min_free_mb is free"
NOT_INSTALLED = (
    "Its worker does not have the dependencies yet. The gate installs them there, and tries again."
)

_WORK, _OUT, _GATE, _TOOLS = "/work", "/out", "/gate", f"/tools/{MODULES}"
_PLATFORM = CHECKS_FOLDER.partition("/")[0]
_PRELOAD = "preload.cjs"
_TMP = Scratch("/tmp", mode=0o1777)
_MOUNTS = (
    Scratch(_WORK, owner=ENTRY_USER),
    # A mount of its own: the entry could rename a plain folder, and put other checks where these were.
    Scratch(f"{_WORK}/{_PLATFORM}", owner=ENTRY_USER),
    Scratch(f"{_WORK}/{CHECKS_FOLDER}", writable=False),
    Scratch(_GATE, writable=False),
    Scratch(_OUT, mode=0o700),
    _TMP,
)


class RoundSpec(Reply):
    round: int
    command: str
    timeout_seconds: float
    entry_tar: str
    base_tar: str
    #: Keys of the dependency cache: the entry's and the base's.
    modules: str | None
    tools: str | None


class RoundDriver(Driver[RoundSpec]):
    """Runs one round's check. If the entry could not be laid out, the report's `data` says why."""

    name = "gate-check"
    kind = Kind.GATE
    spec = RoundSpec
    resumable = True

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def prepare(self, worker: Worker, run: RunRecord, spec: RoundSpec) -> None:
        for key in {spec.modules, spec.tools}:
            if key and not await worker.has_cache(cache_key(run.tenant, key)):
                raise Problem(409, "not_installed", NOT_INSTALLED)

    def sandbox(self, run: RunRecord, spec: RoundSpec) -> SandboxSpec:
        installed = ((spec.modules, f"{_WORK}/{MODULES}"), (spec.tools, _TOOLS))
        cached = (CacheMount(path, cache_key(run.tenant, key)) for key, path in installed if key)
        return SandboxSpec(
            run.tenant, run.runner, run.shape, (*_MOUNTS, *cached), SecurityProfile.GATE, user=0
        )

    async def run(self, attempt: Attempt, box: Sandbox, spec: RoundSpec) -> Report:
        try:
            await box.unpack(_WORK, await attempt.source(spec.entry_tar), ENTRY_USER, sources.MAX_ENTRY_BYTES)
            checks = await sources.checks_tar(self._blobs, await attempt.blob(spec.base_tar))
            await box.unpack(f"{_WORK}/{CHECKS_FOLDER}", source_of(checks), 0, sources.MAX_BASE_BYTES)
        except BadFiles as fault:
            return Report(Exit(Ending.FAILED_TO_START, detail=str(fault)), data=str(fault))
        await box.put([File(_GATE, _PRELOAD, (files(__package__) / _PRELOAD).read_bytes())])
        inherited = DEFAULT_ENV | dict(each.partition("=")[::2] for each in attempt.image.env)
        env = {
            "LAUNCHPAD_GATE_OUT": f"{_OUT}/{REPORT}",
            "LAUNCHPAD_SANDBOXED": "1",
            "LAUNCHPAD_ROUND": str(spec.round),
            "CI": "1",
            "HOME": "/tmp",
            "npm_config_cache": "/tmp/npm",
            "PATH": f"{_TOOLS}/.bin:{inherited['PATH']}",
            "NODE_OPTIONS": f"--require={_GATE}/{_PRELOAD}",
        }
        check = ProcessSpec(
            ("/bin/sh", "-c", spec.command), env, _WORK, spec.timeout_seconds, output_bytes=MAX_LOG_BYTES
        )
        return await self.resume(attempt, box, spec, await attempt.spawn(box, check), {})

    async def resume(
        self, attempt: Attempt, box: Sandbox, spec: RoundSpec, process: Process, checkpoint: Mapping[str, Any]
    ) -> Report:
        exit = await attempt.follow(process)
        # Only the entry's own troubles may reach a transcript. A host's fault loses the attempt, which is retried.
        if exit.host_fault:
            raise HostFault(BELOW_THE_FLOOR)
        try:
            report = await box.read_file(_OUT, REPORT, MAX_REPORT_BYTES)
        except (NoSuchFile, BadFiles):
            return Report(exit)  # An unreadable report counts as one with no tests.
        return Report(exit, evidence=(attempt.keep(REPORT, await self._blobs.stage_bytes(report)),))


class ProbeSpec(Reply):
    pass


class ProbeDriver(Driver[ProbeSpec]):
    """Puts an image's Node version in the report's `data`. Otherwise an image without Node would fail the entry."""

    name = "gate-probe"
    kind = Kind.GATE
    spec = ProbeSpec

    def sandbox(self, run: RunRecord, spec: ProbeSpec) -> SandboxSpec:
        return SandboxSpec(run.tenant, run.runner, run.shape, (_TMP,))

    async def run(self, attempt: Attempt, box: Sandbox, spec: ProbeSpec) -> Report:
        argv = ("/bin/sh", "-c", "node --version >version")
        probe = ProcessSpec(argv, {}, "/tmp", PROBE_SECONDS, output_bytes=MAX_LOG_BYTES)
        exit = await attempt.follow(await attempt.spawn(box, probe))
        if exit.exit_code == 0:
            with suppress(NoSuchFile, BadFiles):
                version = await box.read_file("/tmp", "version", MAX_VERSION_BYTES)
                return Report(exit, data=version.decode(errors="replace").strip())
        return Report(exit)
