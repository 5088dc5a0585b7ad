"""Pinfold's own cgroup: where it is, what it allows, and how Pinfold comes to control it."""

import atexit
import os
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pinfold.isolation.linux.cgroups import MOUNT, Cgroup, CgroupV1, CgroupV2
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.protocols.limits import MB

CONTROLLERS = ("memory", "cpu", "pids")
#: On v2, where Pinfold's own processes are, beside the cgroup that holds its sandboxes.
LEAF = "pinfold-main"
#: Set across the re-execution, so that a scope that does not help is tried only once.
_DELEGATED = "PINFOLD_DELEGATED"

_DELEGATE_FIX = (
    "Start it from a login session of a systemd host (after `su` or `sudo -u`, first run "
    "`sudo loginctl enable-linger USER`), or as a service with Delegate=yes, as systemd/pinfold.service is. "
    "In a container, give it a writable cgroup of its own."
)


@dataclass(frozen=True, slots=True)
class Hierarchy:
    version: int
    #: The daemon's own cgroup, by controller.
    own: dict[str, Path]

    def beneath(self, name: str) -> Cgroup:
        if self.version == 2:
            return CgroupV2(str(self.own["memory"] / name))
        return CgroupV1({controller: str(folder / name) for controller, folder in self.own.items()})

    def capacity(self) -> tuple[float, int]:
        """The vCPUs and megabytes that the machine and every cgroup above the daemon allow."""
        vcpu = float(len(os.sched_getaffinity(0)))
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for folder in (self.own["cpu"], *self.own["cpu"].parents):
            match _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
                case [quota, period] if quota.isdigit():
                    vcpu = min(vcpu, int(quota) / int(period))
        for folder in (self.own["memory"], *self.own["memory"].parents):
            match _words(folder, "memory.max", "memory.limit_in_bytes"):
                case [limit] if limit.isdigit():
                    memory = min(memory, int(limit))
        return vcpu, memory // MB

    def check(self) -> None:
        """Raises UnsupportedHost unless the daemon can make cgroups with all three limits. Changes nothing."""
        for folder in self.own.values():
            if not os.access(folder, os.W_OK):
                fix = _DELEGATE_FIX if self.version == 2 else self._v1_fix()
                raise UnsupportedHost(
                    f"This account may not make cgroups in {folder}, so it cannot set limits.", fix
                )
        if self.version == 1:
            return
        own = self.own["memory"]
        if missing := [name for name in CONTROLLERS if name not in _words(own, "cgroup.controllers")]:
            raise UnsupportedHost(
                f"The {' and '.join(missing)} controller is not delegated to {own}.",
                "For a login, put the lines `[Service]` and `Delegate=cpu memory pids` in "
                "/etc/systemd/system/user@.service.d/delegate.conf, run `sudo systemctl daemon-reload` "
                "and log in again. For a service, set Delegate=yes.",
            )
        if self._shared():
            raise UnsupportedHost(
                f"Other processes share the cgroup {own}, so it cannot be divided.", _DELEGATE_FIX
            )

    def _shared(self) -> bool:
        own = self.own["memory"]
        return not _is_top(own) and _words(own, "cgroup.procs") not in ([], [str(os.getpid())])

    def grants(self) -> list[Path]:
        """On v1, the cgroups that root must give this account. They lie beneath its own, whose limits still hold."""
        closed = {own for own in self.own.values() if self.version == 1 and not os.access(own, os.W_OK)}
        return sorted(own / f"pinfold-user-{os.geteuid()}" for own in closed)

    def _v1_fix(self) -> str:
        folders = shlex.join(map(str, self.grants()))
        return (
            f"On cgroup v1, root must give it some: `sudo mkdir -p {folders} && "
            f"sudo chown -R {os.geteuid()} {folders}`. Or run the daemon as root, "
            "or boot with systemd.unified_cgroup_hierarchy=1."
        )

    def claim(self) -> None:
        """On v2, move this process into a leaf, since a cgroup holds processes or hands out controllers, never both.

        Children start in the leaf, and find nothing left to do.
        """
        if self.version == 1:
            return
        own = self.own["memory"]
        if not _is_top(own) and _words(own, "cgroup.procs"):
            leaf = own / LEAF
            leaf.mkdir(exist_ok=True)
            (leaf / "cgroup.procs").write_text("0")
            atexit.register(_step_back, leaf)
        (own / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in CONTROLLERS))


def _step_back(leaf: Path) -> None:
    # If this fails, systemd removes the leaf with the unit.
    with suppress(OSError):
        (leaf.parent / "cgroup.subtree_control").write_text(" ".join(f"-{name}" for name in CONTROLLERS))
        (leaf.parent / "cgroup.procs").write_text("0")
        leaf.rmdir()


def _is_top(folder: Path) -> bool:
    return not (folder / "cgroup.type").exists()


def _words(folder: Path, *names: str) -> list[str]:
    return [
        word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()
    ]


def locate(memberships: str, mountinfo: str) -> Hierarchy:
    """Find this process's cgroup from the text of /proc/self/cgroup and /proc/self/mountinfo."""
    paths = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    folders = {}
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, point = map(Path, mount.split(" ")[3:5])
        kind, *_, options = filesystem.split(" ")
        if kind in ("cgroup", "cgroup2") and point.is_relative_to(MOUNT):
            for name in options.split(",") if kind == "cgroup" else [""]:
                if name in paths and paths[name].is_relative_to(root):
                    folders[name] = point / paths[name].relative_to(root)
    if "" in folders and "memory" not in paths:
        own = folders[""].parent if folders[""].name == LEAF else folders[""]
        return Hierarchy(2, dict.fromkeys(CONTROLLERS, own))
    wanted = (*CONTROLLERS, "cpuacct")
    if missing := [name for name in wanted if name not in folders]:
        raise UnsupportedHost(
            f"No {' or '.join(missing)} cgroup controller is mounted under {MOUNT}.",
            "Boot with systemd.unified_cgroup_hierarchy=1 and without cgroup_disable.",
        )
    return Hierarchy(1, {name: folders[name] for name in wanted})


def current() -> Hierarchy:
    mountinfo = Path("/proc/self/mountinfo").read_text(errors="surrogateescape")
    return locate(Path("/proc/self/cgroup").read_text(), mountinfo)


def delegate() -> None:
    """Move to a delegated systemd scope, or to v1's grants, if needed and possible. Otherwise `enter` explains."""
    if os.environ.pop(_DELEGATED, None):
        return
    hierarchy = None
    with suppress(UnsupportedHost):
        hierarchy = current()
        return hierarchy.check()
    for folder in hierarchy.grants() if hierarchy else ():
        with suppress(OSError):
            (folder / "cgroup.procs").write_text("0")
    systemd_run = shutil.which("systemd-run")
    if not hierarchy or hierarchy.version == 1 or not systemd_run:
        return
    if hierarchy.own["memory"].suffix == ".service" and not hierarchy._shared():
        # Leaving its own unit would take the daemon out of the operator's limits and supervision.
        return
    env = {**os.environ, _DELEGATED: "1"}
    command = [systemd_run, "--scope", "--quiet", "--collect", "--property=Delegate=yes"]
    manager = Path("/run")
    if os.geteuid() != 0:
        manager = Path(f"/run/user/{os.geteuid()}")
        env["XDG_RUNTIME_DIR"] = str(manager)
        command.append("--user")
    if os.access(manager / "systemd/private", os.W_OK):
        sys.stdout.flush()
        sys.stderr.flush()
        os.execve(systemd_run, [*command, "--", sys.executable, *sys.orig_argv[1:]], env)


def take_over() -> None:
    """Before `pinfold serve` starts a process, get a cgroup that its worker can divide. Raises UnsupportedHost."""
    delegate()
    own = current()
    own.check()
    try:
        own.claim()
    except OSError as error:
        raise UnsupportedHost(f"The cgroup cannot be divided: {error}.", _DELEGATE_FIX) from error
