"""One round's check in its sandbox, and the probe that asks an image for its Node."""

import os
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import trio

from pinfold.daemon.areas.gates import blame, sources
from pinfold.daemon.areas.gates.cache import MODULES, DependencyCache
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Blob, Driver, Report
from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.files import safe_paths, trees
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux.layout import Bind, Folder, Layout, SecurityProfile
from pinfold.isolation.worker.sandbox import DEFAULT_ENV, Sandbox
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.gate.reports import MAX_REPORT_BYTES
from pinfold.protocols.gate.rounds import CHECKS_FOLDER
from pinfold.protocols.gate.transcript import ENTRY_USER
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import Reply

#: The platform's `/work`, `/tmp` and `/out` together.
DISK_MB = 1024 + 512 + 16
REPORT = "report.json"
PROBE_SECONDS = 60
MAX_VERSION_BYTES = 100

_WORK, _OUT, _GATE, _TOOLS = "/work", "/out", "/gate", f"/tools/{MODULES}"
_PLATFORM, _CHECKS = CHECKS_FOLDER.split("/")
_PRELOAD = "preload.cjs"
_TMP = Folder("/tmp", mode=0o1777)
_FOLDERS = (
    Folder(_WORK, owner=ENTRY_USER),
    # A mount of its own: the entry could rename a plain folder, and put other checks where these were.
    Folder(f"{_WORK}/{_PLATFORM}", owner=ENTRY_USER),
    Folder(f"{_WORK}/{CHECKS_FOLDER}", writable=False),
    Folder(_GATE, writable=False),
    Folder(_OUT, mode=0o700),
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
    """The report's `data` is why the entry could not be laid out, if it could not."""

    name = "gate-check"
    kind = Kind.GATE
    spec = RoundSpec

    def __init__(self, blobs: Blobs, cache: DependencyCache, floor: DiskFloor, scratch_dir: Path) -> None:
        self._blobs = blobs
        self._cache = cache
        self._floor = floor
        self._scratch_dir = scratch_dir

    async def run(self, attempt: Attempt, spec: RoundSpec) -> Report:
        installed = ((spec.modules, f"{_WORK}/{MODULES}"), (spec.tools, _TOOLS))
        binds = tuple(Bind(self._cache.modules(attempt.tenant, key), at) for key, at in installed if key)
        box = await attempt.sandbox(Layout(_FOLDERS, SecurityProfile.GATE, user=0, binds=binds))
        entry, base = await attempt.blob(spec.entry_tar), await attempt.blob(spec.base_tar)
        try:
            with blame.writing():
                await trio.to_thread.run_sync(self._fill, box, spec, entry, base)
        except trees.BadTree as fault:
            return Report(Exit(Ending.FAILED_TO_START, detail=str(fault)), data=str(fault))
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
        exit = await attempt.execute(["/bin/sh", "-c", spec.command], env, _WORK, spec.timeout_seconds)
        blame.check_ending(exit, self._floor, self._scratch_dir)
        # An unreadable report is one with no tests.
        with (
            suppress(FileNotFoundError, safe_paths.UnsafePath),
            safe_paths.open_file(box.folder(_OUT), REPORT, MAX_REPORT_BYTES) as file,
        ):
            return Report(exit, evidence=(attempt.keep(REPORT, await self._blobs.stage_file(file)),))
        return Report(exit)

    def _fill(self, box: Sandbox, spec: RoundSpec, entry: Blob, base: Blob) -> None:
        def covered(names: list[str]) -> bool:
            """A mount point, or beneath one. Replacing one here would take the mount from the guest."""
            if names[:1] == [MODULES]:
                return spec.modules is not None
            return names == [_PLATFORM] or names[:2] == [_PLATFORM, _CHECKS]

        work = box.folder(_WORK)
        with self._blobs.open(entry) as tar:
            trees.unpack(tar, work, owner=ENTRY_USER, max_bytes=sources.MAX_ENTRY_BYTES, skip=covered)
        for name in os.listdir(work / _PLATFORM):
            os.rename(work / _PLATFORM / name, box.folder(f"{_WORK}/{_PLATFORM}") / name)
        checks = trees.Tree(box.folder(f"{_WORK}/{CHECKS_FOLDER}"), 0)
        with self._blobs.open(base) as tar:
            for path, _, content in sources.base_members(tar):
                if path.startswith(f"{CHECKS_FOLDER}/"):
                    checks.write(path.removeprefix(f"{CHECKS_FOLDER}/"), content, 0o644)
        (box.folder(_GATE) / _PRELOAD).write_bytes((files(__package__) / _PRELOAD).read_bytes())


class ProbeSpec(Reply):
    pass


class ProbeDriver(Driver[ProbeSpec]):
    """The report's `data` is the version. Without this, an image that lacks Node would fail the entry."""

    name = "gate-probe"
    kind = Kind.GATE
    spec = ProbeSpec

    async def run(self, attempt: Attempt, spec: ProbeSpec) -> Report:
        box = await attempt.sandbox(Layout((_TMP,)))
        exit = await attempt.execute(["/bin/sh", "-c", "node --version >version"], {}, "/tmp", PROBE_SECONDS)
        with suppress(FileNotFoundError, safe_paths.UnsafePath):
            version = safe_paths.read_file(box.folder("/tmp"), "version", MAX_VERSION_BYTES)
            return Report(
                exit, data=version.decode(errors="replace").strip() if exit.exit_code == 0 else None
            )
        return Report(exit)
