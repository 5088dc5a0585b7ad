"""Whether this host and account can run sandboxes, found by running one. Each fault comes with its fix."""

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.linux import bootstrap, hierarchy, userns
from pinfold.isolation.linux.disk import free_bytes
from pinfold.isolation.linux.errors import StartError, UnsupportedHost
from pinfold.isolation.linux.image import Image
from pinfold.isolation.linux.layout import GUEST_USER, Folder, Layout
from pinfold.isolation.linux.posture import NAMESPACES, Posture
from pinfold.isolation.runtimes.runtime import GUEST_INIT, Runtime
from pinfold.isolation.worker.worker import open_host
from pinfold.protocols.limits import MB, Shape

_TRIAL_SHAPE = Shape("trial", vcpu=1, memory_mb=64, disk_mb=1)
_TRIAL_SECONDS = 30
#: What the init exits with when it is not pid 1, which makes it a guest that needs no image.
_TRIAL_EXIT_CODE = 2
_SEALED = Posture(GUEST_USER, 0, True, True, True, NAMESPACES, ("lo",), ("/tmp",))


class Status(StrEnum):
    OK = "ok"
    #: Sandboxes work, but the operator should know.
    NOTE = "note"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Finding:
    topic: str
    status: Status
    detail: str
    fix: str | None = None


def diagnose(state_dir: Path, scratch_dir: Path, runtime: str, min_free_mb: int) -> Iterator[Finding]:
    """Leaves this process in a user namespace, so call it once, before any thread. A daemon may be running."""
    findings = [
        _try("kernel", _kernel),
        _try("init", _init),
        _try("runtime", lambda: f"Containers are made by {Runtime(runtime).path}."),
        _try("subordinate ids", _ids),
        _try("cgroups", _cgroups),
    ]
    yield from findings
    yield _account()
    yield from _disk(_nearest(state_dir), _nearest(scratch_dir), min_free_mb)
    yield from _programs()
    if all(finding.status is Status.OK for finding in findings):
        yield _try("sandbox", lambda: _trial(runtime))
    elif userns.apparmor_restricts():
        yield Finding(
            "sandbox", Status.NOTE, "AppArmor may also forbid user namespaces.", userns.APPARMOR_FIX
        )


def _try(topic: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(topic, Status.OK, check())
    except UnsupportedHost as unfit:
        return Finding(topic, Status.FAILED, unfit.cause, unfit.fix)


def _kernel() -> str:
    bootstrap.check_kernel(platform.release())
    return f"Linux {platform.release()}, which guests share with the host."


def _init() -> str:
    bootstrap.check_init()
    return "The sandbox's init is compiled."


def _ids() -> str:
    return f"Guests run as user ids from {userns.id_map().first_subuid} up."


def _cgroups() -> str:
    own = hierarchy.current()
    own.check()
    vcpu, memory_mb = own.capacity()
    return f"Version {own.version}, with memory, cpu and pids. There is room for {vcpu:g} vCPU and {memory_mb} MB."


def _account() -> Finding:
    if os.geteuid() != 0:
        return Finding("account", Status.OK, "The daemon is rootless.")
    return Finding(
        "account",
        Status.NOTE,
        "Started by root, the daemon is not rootless. Guests still are.",
        "On a host that others rely on, run it as its own account: `sudo scripts/install` sets that up.",
    )


def _nearest(path: Path) -> Path:
    """The folder, or the one that it would be made in."""
    return next(folder for folder in (path, *path.absolute().parents) if os.path.exists(folder))


def _disk(state_dir: Path, scratch_dir: Path, min_free_mb: int) -> Iterator[Finding]:
    free_mb = free_bytes(scratch_dir) // MB
    if free_mb < min_free_mb:
        detail = f"{scratch_dir} has {free_mb} MB free, and no sandbox starts below {min_free_mb} MB."
        yield Finding("disk", Status.FAILED, detail, "Free some space, or set scratch_dir to a larger disk.")
    elif state_dir.stat().st_dev == scratch_dir.stat().st_dev:
        yield Finding(
            "disk",
            Status.NOTE,
            f"The disk limit is watched, not enforced, and guests share {free_mb} MB with the database.",
            "Set scratch_dir to a filesystem of its own, and no guest can ever fill the database's.",
        )
    else:
        detail = (
            f"The disk limit is watched, not enforced, but guests have {free_mb} MB apart from the database."
        )
        yield Finding("disk", Status.OK, detail)
    if os.statvfs(scratch_dir).f_flag & os.ST_NOEXEC:
        detail = f"{scratch_dir} is mounted noexec, so guests cannot run programs that they build."
        yield Finding("disk", Status.NOTE, detail, "Set scratch_dir to a filesystem without that option.")
    if _in_memory(state_dir):
        detail = f"{state_dir} is kept in memory, so a reboot loses every run, tenant and image."
        yield Finding("state", Status.NOTE, detail, "Give --state-dir a folder on a disk.")
    if _in_memory(scratch_dir):
        detail = f"{scratch_dir} is kept in memory, so what a guest writes counts against its memory limit."
        yield Finding("scratch", Status.NOTE, detail, "Set scratch_dir to a folder on a disk.")


def _in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
    return bool(re.search(mount, Path("/proc/self/mountinfo").read_text(errors="replace"), re.MULTILINE))


def _programs() -> Iterator[Finding]:
    for program, package, use in (
        ("git", "git", "gates and builds"),
        ("buildah", "buildah", "builds"),
        ("node", "nodejs npm", "builtin:node and gates"),
    ):
        if not shutil.which(program):
            detail = f"{program} is not installed. Only {use} need it."
            yield Finding(program, Status.NOTE, detail, f"Run: sudo apt-get install {package}")


def _trial(runtime: str) -> str:
    folder = Path(tempfile.mkdtemp(prefix="pinfold-doctor-"))
    try:
        trouble = trio.run(_run_guest, bootstrap.enter(folder / "cache", folder / "scratch"), runtime)
    finally:
        safe_paths.remove(folder)
    if trouble:
        raise UnsupportedHost(
            trouble,
            "If a unit or a container holds the daemon, let it mount a new /proc: drop ProtectKernelTunables, "
            "ProtectKernelLogs, ProcSubset and masked paths. Otherwise try the other runtime, crun or runc.",
        )
    return "A real one ran: no capabilities, no network, a read-only root, seccomp and limits."


async def _run_guest(ground: bootstrap.HostEnvironment, runtime: str) -> str | None:
    async with open_host(ground, runtime, spares=0, min_free_mb=0) as host:
        try:
            box = await host.prepare("doctor", Image("none", ()), _TRIAL_SHAPE, Layout((Folder("/tmp"),)))
            posture = box.posture()
        except StartError as error:
            return error.detail
        await box.start([GUEST_INIT], {}, "/tmp")
        ended = await box.wait(_TRIAL_SECONDS)
    if ended.exit_code != _TRIAL_EXIT_CODE:
        return f"The trial guest did not run: {ended.detail or ended}"
    if posture != _SEALED:
        return f"The runtime did not confine the trial guest as asked: {posture}."
    return None
