"""The OCI runtime: the configuration that it is given, and the command that starts it."""

import fcntl
import json
import os
import resource
import shutil
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pinfold.isolation.files.ids import FIRST_GUEST_ID, GUEST_IDS
from pinfold.isolation.linux import cgroups, seccomp
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.isolation.linux.layout import Layout, SecurityProfile
from pinfold.protocols.limits import MB, Shape

GUEST_INIT = "/.pinfold-init"
HOSTNAME = "sandbox"
#: The keeper's descriptors.
CONTROL_FD, PROGRAM_FD, FIRST_FREE_FD = 3, 4, 5

CAPABILITIES = {
    SecurityProfile.STRICT: "",
    SecurityProfile.GATE: "DAC_OVERRIDE KILL SETGID SETUID",
    SecurityProfile.BUILD: "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID "
    "SYS_CHROOT",
}

# The kernel counts these for the daemon's whole account, so one guest could use up everyone's.
RLIMITS = {"NOFILE": 16384, "SIGPENDING": 1024, "MSGQUEUE": 64 * 1024, "MEMLOCK": MB, "CORE": 0}
MAX_TERMINALS = 64
#: A sandbox gets this fraction of the account's inotify instances and watches.
INOTIFY_SHARE = 8
#: A build nests a few namespaces for each step, and the kernel frees them a moment later.
MAX_BUILD_NAMESPACES = 256

#: What /proc would show of the host, or of other guests with the same id, to an unprivileged reader.
_MASKED = ("/proc/keys", "/proc/key-users", "/proc/cmdline", "/proc/sched_debug", "/proc/acpi", "/proc/scsi")
_NAMESPACES = ("user", "pid", "mount", "network", "ipc", "uts", "cgroup")


@dataclass(frozen=True, slots=True)
class Mount:
    source: str
    path: str
    writable: bool = False


class Runtime:
    def __init__(self, name: str) -> None:
        """`name` is a program on PATH, or a path. Raises UnsupportedHost."""
        path = shutil.which(name, path=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin")
        if path is None:
            raise UnsupportedHost(
                f"The container runtime {name!r} is not installed.", "Run: sudo apt-get install crun"
            )
        self.path = os.path.abspath(path)
        self._is_runc = Path(path).name.startswith("runc")
        self._lock = threading.Lock()
        self._copy: int | None = None
        self._copied: tuple[int, int] | None = None

    def open_program(self) -> int:
        """A new descriptor of a sealed copy of the runtime, which is renewed when the runtime is upgraded.

        So that no guest can overwrite it, a runtime first copies itself and starts again, unless it is
        running from such a copy already. That is a fifth of its whole cost.
        """
        status = os.stat(self.path)
        with self._lock:
            if self._copy is None or self._copied != (status.st_ino, status.st_ctime_ns):
                self.close()
                self._copy, self._copied = _sealed_copy(self.path), (status.st_ino, status.st_ctime_ns)
            return fcntl.fcntl(self._copy, fcntl.F_DUPFD_CLOEXEC, FIRST_FREE_FD)

    def close(self) -> None:
        if self._copy is not None:
            os.close(self._copy)
            self._copy = None

    def arguments(self, name: str, bundle: str, profile: SecurityProfile) -> list[str]:
        """What follows the keeper's cgroup options."""
        words = ["pid-file", f"{bundle}/pid", *_counters(profile)]
        if self._is_runc:
            # runc cannot be told to leave cgroups alone, but it gives up quietly where they are read-only.
            words += ["seal", str(cgroups.MOUNT), "--", self.path, "--rootless=true"]
        else:
            words += ["--", self.path, "--cgroup-manager=disabled"]
        words += [f"--root={bundle}/state", "run", "--detach", "--no-new-keyring", "--preserve-fds=1"]
        return [*words, f"--bundle={bundle}", f"--pid-file={bundle}/pid", name]


def _sealed_copy(path: str) -> int:
    # Where vm.memfd_noexec forbids running this, the keeper falls back to the path.
    copy = os.memfd_create(os.path.basename(path), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    with open(path, "rb") as source, open(copy, "wb", closefd=False) as target:
        shutil.copyfileobj(source, target)
    seals = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE
    fcntl.fcntl(copy, fcntl.F_ADD_SEALS, seals)
    return copy


@cache
def _counters(profile: SecurityProfile) -> list[str]:
    limits = {"max_user_namespaces": MAX_BUILD_NAMESPACES if profile is SecurityProfile.BUILD else 0}
    if profile is SecurityProfile.BUILD:
        kinds = ("mnt", "pid", "net", "ipc", "uts", "cgroup")
        limits |= {f"max_{kind}_namespaces": MAX_BUILD_NAMESPACES for kind in kinds}
    for noun in ("instances", "watches"):
        account = int(Path(f"/proc/sys/fs/inotify/max_user_{noun}").read_text())
        limits[f"max_inotify_{noun}"] = account // INOTIFY_SHARE
    return [word for name, value in limits.items() for word in ("counter", f"{name}={value}")]


def configuration(root: str, shape: Shape, layout: Layout, mounts: Iterable[Mount]) -> str:
    """The text of config.json."""
    own = {
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {"path": root, "readonly": True},
        "mounts": [*_kernel_mounts(shape), *map(_bind, mounts)],
    }
    return f"{json.dumps(own)[:-1]}, {_confinement(layout.profile, layout.user, shape)[1:]}"


def _process(profile: SecurityProfile, user: int, shape: Shape) -> dict[str, Any]:
    names = [f"CAP_{name}" for name in CAPABILITIES[profile].split() if user == 0]
    rlimits = []
    for name, wanted in {**RLIMITS, "FSIZE": shape.disk_mb * MB}.items():
        _, ceiling = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        rlimits.append({"type": f"RLIMIT_{name}", "soft": value, "hard": value})
    return {
        "args": [GUEST_INIT],
        "env": ["HOME=/"],
        "cwd": "/",
        "user": {"uid": user, "gid": user},
        "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), names),
        "noNewPrivileges": True,
        "rlimits": rlimits,
        # When the host runs short, the kernel should take any guest before the daemon.
        "oomScoreAdj": 1000,
    }


def _kernel_mounts(shape: Shape) -> list[dict[str, Any]]:
    table = (
        ("/proc", "proc", "nosuid nodev noexec"),
        ("/dev", "tmpfs", "nosuid noexec mode=755 size=64k nr_inodes=64"),
        ("/dev/pts", "devpts", f"nosuid noexec newinstance ptmxmode=0666 mode=0620 max={MAX_TERMINALS}"),
        # Its pages count as the guest's memory, so that limit is the one that holds.
        ("/dev/shm", "tmpfs", f"nosuid nodev mode=1777 size={shape.memory_mb}m"),
    )
    return [
        {"destination": path, "type": kind, "source": kind, "options": options.split()}
        for path, kind, options in table
    ]


def _bind(mount: Mount) -> dict[str, Any]:
    options = ["rbind", "nosuid", "nodev", "rw" if mount.writable else "ro"]
    if mount.source.startswith(str(cgroups.MOUNT)):
        # A remount may not clear a flag that the host's mount has.
        options.append("noexec")
    return {"destination": mount.path, "type": "bind", "source": mount.source, "options": options}


@lru_cache
def _confinement(profile: SecurityProfile, user: int, shape: Shape) -> str:
    """The larger part of the configuration, which many sandboxes share."""
    ids = [{"containerID": 0, "hostID": FIRST_GUEST_ID, "size": GUEST_IDS}]
    linux = {
        "namespaces": [{"type": kind} for kind in _NAMESPACES],
        "uidMappings": ids,
        "gidMappings": ids,
        "maskedPaths": [path for path in _MASKED if os.path.exists(path)],
        "readonlyPaths": ["/proc/sys"],
        # Always given: runc ignores the annotation below, and would otherwise run with no filter.
        "seccomp": seccomp.document(profile),
    }
    program = seccomp.compiled(profile)
    annotations = {"run.oci.seccomp_bpf_data": program} if program else {}
    shared = {"process": _process(profile, user, shape), "linux": linux, "annotations": annotations}
    return json.dumps(shared, separators=(",", ":"))
