"""What the worker does once, before any thread, so that it can make sandboxes.

This is the only module that knows whether root started Pinfold. Afterwards both look the same.
"""

import fcntl
import hashlib
import json
import logging
import os
import platform
import re
import resource
import secrets
import shutil
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

from pinfold.isolation.files import safe_paths
from pinfold.isolation.linux import cgroups, hierarchy, syscalls, userns
from pinfold.isolation.linux.cgroups import Cgroup
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.protocols.limits import MB

log = logging.getLogger(__name__)

INIT = Path(__file__).parents[1] / "pinfold-init"
#: This is needed for overlayfs in a user namespace, and for mount_setattr.
OLDEST_KERNEL = (5, 12)
#: A file in the cache and in scratch that records the id map their files were made under. In scratch it also records
#: the guests' cgroups.
RECORD = ".pinfold"
SANDBOXES = "sandboxes"
#: The mount folder covers the first of these that is empty, and only in the worker's own mount namespace.
MOUNT_POINTS = ("/dev/mqueue", "/media", "/mnt", "/srv", "/opt", "/dev/shm")


@dataclass(frozen=True)
class HostEnvironment:
    rootless: bool
    vcpu: float
    memory_mb: int
    cgroup_version: int
    cache_dir: Path
    scratch_dir: Path
    #: The parent of every sandbox's cgroup. It exists while a worker is open.
    cgroup: Cgroup
    #: A private tmpfs on a path that anyone may walk, as the runtime must after it drops to a guest id.
    #: It holds the init, bundles and root filesystems, and shows `sandboxes` under the same name.
    mount_dir: Path

    @cached_property
    def sandboxes(self) -> Path:
        return self.scratch_dir / SANDBOXES


def enter(cache_dir: Path, scratch_dir: Path) -> HostEnvironment:
    """Check the host, and enter the worker's namespaces. Raises UnsupportedHost. No thread may have been started."""
    check_kernel(platform.release())
    check_init()
    own = hierarchy.current()
    own.check()
    ids = userns.id_map()
    try:
        cache_dir, scratch_dir = _own_folder(cache_dir), _own_folder(scratch_dir)
        _lock_scratch(scratch_dir)
        name = _cgroup_name(scratch_dir)
        cgroup = own.beneath(name)
        _kill_leftovers(scratch_dir)
        cgroup.remove()
        (scratch_dir / RECORD).touch()
        folders = sorted(set(cgroup.folders.values()))
        vcpu, memory_mb = own.capacity()
        _prove_limits(own, name, vcpu)

        mapping = list(astuple(ids))
        remapped = _recorded(cache_dir).get("ids", mapping) != mapping
        # The worker goes through the last one's sandboxes itself, since some have files to recover.
        recoverable = _recorded(scratch_dir).get("ids") == mapping
        stale = [path for path in _content(scratch_dir) if not (recoverable and path.name == SANDBOXES)]
        if _recorded(scratch_dir).get("ids", _recorded(cache_dir).get("ids")) == mapping:
            stale = _leave_to_sweep(stale, scratch_dir)
        _enter_and_delete(ids, stale + (_content(cache_dir) if remapped else []))
        _record(scratch_dir, boot_id=_boot_id(), cgroups=folders, ids=mapping)
        _record(cache_dir, ids=mapping)
        host = HostEnvironment(
            ids.rootless, vcpu, memory_mb, own.version, cache_dir, scratch_dir, cgroup, _make_mount_dir()
        )
        _populate_mount_dir(host)
    except OSError as error:
        raise UnsupportedHost(
            f"The daemon could not prepare for sandboxes: {error}.",
            "Check that its account owns that path and that the disk has room, then run `pinfold doctor`.",
        ) from error
    # Each sandbox takes about ten descriptors, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return host


def reset(cache_dir: Path, scratch_dir: Path) -> None:
    """Kill leftovers and empty both folders, which the account alone cannot. Same conditions as `enter`."""
    if scratch_dir.exists():
        _lock_scratch(scratch_dir)
        _kill_leftovers(scratch_dir)
    folders = [folder for folder in (cache_dir, scratch_dir) if folder.exists()]
    _enter_and_delete(userns.id_map(), [path for folder in folders for path in _content(folder)])


def check_kernel(release: str) -> None:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        raise UnsupportedHost(
            f"Linux {release} is too old to mount images without privileges.",
            "Use Linux {}.{} or later: Debian 12 and Ubuntu 22.04 have it.".format(*OLDEST_KERNEL),
        )


def check_init() -> None:
    if not INIT.is_file():
        raise UnsupportedHost(
            f"The sandbox's init, {INIT}, has not been compiled.",
            "Install gcc and libc6-dev, then install Pinfold again with pip.",
        )


def _own_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path.resolve()


def _lock_scratch(scratch_dir: Path) -> None:
    """Scratch is cleared at every start, so it must be this worker's alone. The lock is never released."""
    if not (scratch_dir / RECORD).exists() and _content(scratch_dir):
        raise UnsupportedHost(
            f"The scratch folder {scratch_dir} holds files that Pinfold did not put there.",
            "Point scratch_dir at an empty folder: the daemon deletes its content at every start.",
        )
    fd = os.open(scratch_dir, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise UnsupportedHost(
            f"Another daemon is using the scratch folder {scratch_dir}.",
            "Stop it, or give each daemon a scratch_dir of its own.",
        ) from None
    # Guests may leave setuid files, and no other account should reach those.
    os.fchmod(fd, 0o700)


def _content(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name not in (RECORD, f"{RECORD}.new", "lost+found")]


def _cgroup_name(scratch_dir: Path) -> str:
    """Name the worker's cgroup after its scratch folder, which no two daemons share."""
    return "pinfold-" + hashlib.sha256(os.fsencode(scratch_dir.resolve())).hexdigest()[:16]


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _record(folder: Path, **facts: object) -> None:
    (draft := folder / f"{RECORD}.new").write_text(json.dumps(facts))
    draft.rename(folder / RECORD)


def _recorded(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads((folder / RECORD).read_text()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        # Cut short by a crash, so nothing in the folder can be vouched for.
        return {"ids": None}


def _kill_leftovers(scratch_dir: Path) -> None:
    """Kill an earlier worker's guests. Do this before entering the user namespace, from where it cannot be done."""
    match _recorded(scratch_dir):
        case {"boot_id": boot_id, "cgroups": list(folders)} if boot_id == _boot_id():
            # A copy of a state folder carries a record that names the original's cgroups.
            for folder in folders:
                if os.path.basename(folder) == _cgroup_name(scratch_dir):
                    cgroups.destroy(folder)


def _prove_limits(own: hierarchy.Hierarchy, name: str, vcpu: float) -> None:
    parent = own.beneath(name)
    trial = parent.child("trial")
    try:
        own.claim()
        try:
            parent.create()
            trial.create()
            trial.limit(vcpu, 64 * MB, 16)
            trial.read()
        finally:
            trial.remove()
            parent.remove()
    except OSError as error:
        raise UnsupportedHost(
            f"Memory, CPU and process limits cannot all be enforced: {error}.",
            "The kernel needs CONFIG_MEMCG, CONFIG_CFS_BANDWIDTH and CONFIG_CGROUP_PIDS, and swap must be "
            "off or counted (swapaccount=1). The daemon's cgroup must be delegated to its account.",
        ) from error


def _leave_to_sweep(paths: list[Path], scratch_dir: Path) -> list[Path]:
    """Move the paths into a stray sandbox, which the worker deletes while it serves. Return those that stay."""
    if not paths:
        return []
    (stray := scratch_dir / f"stale-{secrets.token_hex(4)}.0").mkdir()
    for path in paths:
        with suppress(OSError):
            path.rename(stray / path.name)
    if (sandboxes := scratch_dir / SANDBOXES) in paths and sandboxes.exists():
        return _content(scratch_dir)
    sandboxes.mkdir(exist_ok=True)
    stray.rename(sandboxes / stray.name)
    return [path for path in paths if path != sandboxes and os.path.lexists(path)]


def _enter_and_delete(ids: userns.IdMap, paths: list[Path]) -> None:
    # Root can delete anything until it enters. An account can delete its guests' files only afterwards.
    if ids.rootless:
        userns.enter(ids)
    for path in paths:
        try:
            if path.is_dir() and not path.is_symlink():
                safe_paths.remove(path)
            else:
                path.unlink()
        except PermissionError:
            aside = path.rename(path.with_name(f"stale-{secrets.token_hex(4)}"))
            log.warning("%s belongs to ids that this account no longer has; delete it as root", aside)
    if not ids.rootless:
        userns.enter(ids)


def _make_mount_dir() -> Path:
    for point in map(Path, MOUNT_POINTS):
        if os.access(point, os.R_OK) and not os.listdir(point) and point.stat().st_mode & 0o001:
            syscalls.mount("pinfold", point, "tmpfs", syscalls.MS_NOSUID | syscalls.MS_NODEV, "mode=711")
            return point.resolve()
    raise UnsupportedHost(
        f"The daemon needs an empty folder to mount on, and none of {', '.join(MOUNT_POINTS)} is one.",
        "Create one of them, with mode 755. Nothing is written there, and only the daemon sees the mount.",
    )


def _populate_mount_dir(host: HostEnvironment) -> None:
    shutil.copyfile(INIT, host.mount_dir / INIT.name)
    (host.mount_dir / INIT.name).chmod(0o555)
    for folder in (
        host.sandboxes,
        *(host.mount_dir / name for name in ("sandboxes", "bundles", "roots")),
    ):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o711)
    syscalls.mount(host.sandboxes, host.mount_dir / "sandboxes", flags=syscalls.MS_BIND)
    # crun refuses a host that has both cgroup versions mounted, even when told to leave cgroups alone.
    unified = cgroups.MOUNT / "unified"
    if host.cgroup_version == 1 and unified.is_dir():
        syscalls.mount("pinfold", unified, "tmpfs", syscalls.MS_RDONLY)
