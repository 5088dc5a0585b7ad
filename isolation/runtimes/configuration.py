"""A sandbox as the `config.json` that an OCI runtime reads."""

import json
import os
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pinfold.isolation.files.ids import FIRST_GUEST_ID, GUEST_IDS
from pinfold.isolation.linux import cgroups, seccomp
from pinfold.isolation.linux.accounts import Account
from pinfold.isolation.linux.rootfs import GUEST_INIT, HOSTNAME
from pinfold.protocols.limits import MB, Shape
from pinfold.protocols.worker.specs import SandboxSpec, SecurityProfile

CAPABILITIES = {
    SecurityProfile.STRICT: "",
    SecurityProfile.SESSION: "",
    SecurityProfile.GATE: "DAC_OVERRIDE KILL SETGID SETUID",
    SecurityProfile.BUILD: "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID "
    "SYS_CHROOT",
    # These are for the init alone. Each process that it launches is another user, and so has none.
    SecurityProfile.STEPS: "SETGID SETUID KILL",
    SecurityProfile.DEV: "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETUID",
}

# The kernel counts these for the daemon's whole account, so one guest could use up everyone's.
# FSIZE is not among them: it counts holes and files in memory, and .NET starts by making one of 2 TB.
RLIMITS = {"NOFILE": 16384, "SIGPENDING": 1024, "MSGQUEUE": 64 * 1024, "MEMLOCK": MB, "CORE": 0}
MAX_TERMINALS = 64
#: The fraction of a kept sandbox's memory that its `/dev/shm` may hold.
SHARED_FRACTION = 0.5
#: What /proc would show of the host, or of other guests with the same id, to an unprivileged reader.
_MASKED = ("/proc/keys", "/proc/key-users", "/proc/cmdline", "/proc/sched_debug", "/proc/acpi", "/proc/scsi")
_NAMESPACES = ("user", "pid", "mount", "network", "ipc", "uts", "cgroup")


@dataclass(frozen=True, slots=True)
class Mount:
    source: str
    path: str
    writable: bool = False


def configuration(
    root: str, spec: SandboxSpec, account: Account, mounts: Sequence[Mount], *, takes_compiled_filter: bool
) -> str:
    """The text of config.json."""
    by_controller = any(mount.path.startswith(f"{cgroups.MOUNT}/") for mount in mounts)
    own = {
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {"path": root, "readonly": spec.profile is not SecurityProfile.DEV},
        "mounts": [*_kernel_mounts(spec.profile, spec.shape, by_controller), *map(_bind, mounts)],
    }
    return f"{json.dumps(own)[:-1]}, {_confinement(spec.profile, account, takes_compiled_filter)[1:]}"


def _process(profile: SecurityProfile, account: Account) -> dict[str, Any]:
    # A step takes its user and group as it starts, and inherits the other groups.
    user, group = (0, 0) if profile is SecurityProfile.STEPS else (account.user, account.group)
    names = [f"CAP_{name}" for name in CAPABILITIES[profile].split() if user == 0]
    rlimits = []
    for name, wanted in RLIMITS.items():
        _, ceiling = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        rlimits.append({"type": f"RLIMIT_{name}", "soft": value, "hard": value})
    return {
        "args": [GUEST_INIT],
        "env": ["HOME=/"],
        "cwd": "/",
        "user": {"uid": user, "gid": group, "additionalGids": account.other_groups},
        "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), names),
        "noNewPrivileges": True,
        "rlimits": rlimits,
        # When the host runs short, the kernel should take any guest before the daemon.
        "oomScoreAdj": 1000,
    }


def _kernel_mounts(profile: SecurityProfile, shape: Shape, by_controller: bool) -> list[dict[str, Any]]:
    # No kill frees these pages, so with all of its memory in them a sandbox that is to last would lose its init.
    shared_mb = int(shape.memory_mb * SHARED_FRACTION) if profile is SecurityProfile.DEV else shape.memory_mb
    table = [
        ("/proc", "proc", "nosuid nodev noexec" + (" hidepid=2" if profile is SecurityProfile.STEPS else "")),
        ("/dev", "tmpfs", "nosuid noexec mode=755 size=64k nr_inodes=64"),
        ("/dev/pts", "devpts", f"nosuid noexec newinstance ptmxmode=0666 mode=0620 max={MAX_TERMINALS}"),
        # Its pages count as the guest's memory, so that limit is the one that holds.
        ("/dev/shm", "tmpfs", f"nosuid nodev mode=1777 size={shared_mb}m"),
    ]
    if by_controller:
        # .NET knows cgroup v1 by the tmpfs that holds its controllers.
        table.append((str(cgroups.MOUNT), "tmpfs", "ro nosuid nodev noexec mode=755 size=4k"))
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
def _confinement(profile: SecurityProfile, account: Account, takes_compiled_filter: bool) -> str:
    """The larger part of the configuration, which many sandboxes share."""
    program = seccomp.compiled(profile) if takes_compiled_filter else None
    ids = [{"containerID": 0, "hostID": FIRST_GUEST_ID, "size": GUEST_IDS}]
    linux = {
        "namespaces": [{"type": kind} for kind in _NAMESPACES],
        "uidMappings": ids,
        "gidMappings": ids,
        "maskedPaths": [path for path in _MASKED if os.path.exists(path)],
        "readonlyPaths": ["/proc/sys"],
        # The rules are long to parse. Without them it refuses every call, in case the compiled filter is ignored.
        "seccomp": seccomp.document(profile) | ({"syscalls": []} if program else {}),
    }
    annotations = {"run.oci.seccomp_bpf_data": program} if program else {}
    shared = {"process": _process(profile, account), "linux": linux, "annotations": annotations}
    return json.dumps(shared, separators=(",", ":"))
