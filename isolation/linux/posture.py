"""What the kernel says of a sandbox, read from outside, where the guest has no say."""

import os
from pathlib import Path

from pinfold.isolation.files.ids import FIRST_GUEST_ID
from pinfold.protocols.worker.facts import Posture

NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")
_SECCOMP_MODE_FILTER = "2"
#: A loaded tunnel module puts one of these in every network namespace. They are down and lead nowhere.
_STUBS = ("tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0")


def read_posture(init_pid: int) -> Posture:
    """Read a sandbox's posture from its init. Every guest process descends from it, and can only have less."""
    proc = Path(f"/proc/{init_pid}")
    status = dict(line.partition(":\t")[::2] for line in (proc / "status").read_text().splitlines())
    mounts = [line.split(" ") for line in (proc / "mountinfo").read_text(errors="replace").splitlines()]
    writable = [fields[4] for fields in mounts if "ro" not in fields[5].split(",")]
    devices = (proc / "net/dev").read_text().splitlines()[2:]
    return Posture(
        user=int(status["Uid"].split()[0]) - FIRST_GUEST_ID,
        capabilities=int(status["CapBnd"], 16),
        no_new_privileges=status["NoNewPrivs"] == "1",
        seccomp=status["Seccomp"] == _SECCOMP_MODE_FILTER,
        read_only_root="/" not in writable,
        namespaces=tuple(
            name
            for name in NAMESPACES
            if os.readlink(proc / "ns" / name) != os.readlink(f"/proc/self/ns/{name}")
        ),
        interfaces=tuple(name for line in devices if (name := line.split(":")[0].strip()) not in _STUBS),
        writable=tuple(path for path in writable if path.split("/")[1] not in ("proc", "dev")),
    )
