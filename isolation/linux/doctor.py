"""Whether this host and account can run sandboxes, found by running one. Each fault comes with its fix."""

import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux import bootstrap, hierarchy, userns
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.protocols.limits import MB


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


def diagnose(
    state_dir: Path, scratch_dir: Path, floor: DiskFloor, runtime: Callable[[], str], trial: Callable[[], str]
) -> Iterator[Finding]:
    """Run the host's checks, even beside a daemon.

    `runtime` and `trial` say what they found, or raise UnsupportedHost.
    """
    findings = [
        _try("kernel", _kernel),
        _try("init", _init),
        _try("runtime", runtime),
        _try("subordinate ids", _ids),
        _try("cgroups", _cgroups),
    ]
    yield from findings
    yield _account()
    yield from _disk(_nearest(state_dir), _nearest(scratch_dir), floor)
    yield from _programs()
    if all(finding.status is Status.OK for finding in findings):
        yield _try("sandbox", trial)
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


def _disk(state_dir: Path, scratch_dir: Path, floor: DiskFloor) -> Iterator[Finding]:
    free_mb = floor.mb + floor.spare_bytes(scratch_dir) // MB
    if floor.reached(scratch_dir):
        detail = f"{scratch_dir} has {free_mb} MB free, and no sandbox starts below {floor.mb} MB."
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
        ("git", "git", "gates, builds and git in sessions"),
        ("buildah", "buildah", "builds"),
        ("node", "nodejs npm", "builtin:node and gates"),
    ):
        if not shutil.which(program):
            detail = f"{program} is not installed. Only {use} need it."
            yield Finding(program, Status.NOTE, detail, f"Run: sudo apt-get install {package}")
