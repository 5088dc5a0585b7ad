"""The command that starts an OCI runtime. What differs between runtimes is in one method."""

import fcntl
import os
import shutil
import threading
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path

from pinfold.isolation.linux import cgroups
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.protocols.worker.specs import SecurityProfile

#: The shim's descriptors.
CONTROL_FD, PROGRAM_FD, FIRST_FREE_FD = 3, 4, 5
#: A sandbox gets this fraction of the account's inotify instances and watches.
INOTIFY_SHARE = 8
#: A build nests a few namespaces for each step, and the kernel frees them a moment later.
MAX_BUILD_NAMESPACES = 256


class Runtime(ABC):
    def __init__(self, path: str) -> None:
        self.path = path
        #: Other runtimes may take crun's options, but none takes its compiled seccomp filter.
        self.takes_compiled_filter = os.path.basename(path).startswith("crun")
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

    @abstractmethod
    def _without_cgroups(self) -> tuple[list[str], list[str]]:
        """Return the shim's and the runtime's options that keep the runtime out of cgroups, which the worker makes."""

    def arguments(self, name: str, bundle: str, profile: SecurityProfile) -> list[str]:
        """What follows the shim's cgroup options."""
        for_shim, for_runtime = self._without_cgroups()
        return [
            *("pid-file", f"{bundle}/pid", *_counters(profile), *for_shim, "--"),
            *(self.path, *for_runtime, f"--root={bundle}/state"),
            *("run", "--detach", "--no-new-keyring", "--preserve-fds=1"),
            *(f"--bundle={bundle}", f"--pid-file={bundle}/pid"),
            # Not the cgroup's name. On v2 runc would take that cgroup for its own, and fail to write to it.
            f"{name}-container",
        ]


class Crun(Runtime):
    def _without_cgroups(self) -> tuple[list[str], list[str]]:
        return [], ["--cgroup-manager=disabled"]


class Runc(Runtime):
    def _without_cgroups(self) -> tuple[list[str], list[str]]:
        # runc cannot be told to leave cgroups alone, but it gives up quietly where they are read-only.
        return ["read-only", str(cgroups.MOUNT)], ["--rootless=true"]


def find_runtime(name: str) -> Runtime:
    """Find a runtime by its name on PATH, or by its path. Raises UnsupportedHost."""
    path = shutil.which(name, path=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin")
    if path is None:
        raise UnsupportedHost(
            f"The container runtime {name!r} is not installed.", "Run: sudo apt-get install crun"
        )
    return (Runc if Path(path).name.startswith("runc") else Crun)(os.path.abspath(path))


def _sealed_copy(path: str) -> int:
    # Where vm.memfd_noexec forbids running this, the shim falls back to the path.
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
