"""One sandbox's cgroup, on v1 or v2. A write that fails always raises: a run without limits looks healthy."""

import errno
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pinfold.isolation.linux.cgroup_files import Cpu, CpuAcct, Descriptors, Memory, Pids, Unified

MOUNT = Path("/sys/fs/cgroup")
PERIOD_US = 100_000
#: The kernel takes no smaller quota.
MIN_QUOTA_US = 1000
#: The usual CPU weight and a hundredth of it, which is the least that v2 takes.
V1_SHARES, V1_LOW_SHARES = 1024, 10
V2_WEIGHT, V2_LOW_WEIGHT = 100, 1
#: A killed process may first have to finish a disk write, or free many gigabytes.
KILL_SECONDS = 20


@dataclass(frozen=True, slots=True)
class CgroupStats:
    cpu_ns: int
    #: None before Linux 5.19 on v2.
    peak_bytes: int | None
    #: Processes that the kernel killed for memory, whoever's limit it was.
    oom_kills: int
    #: Whether this cgroup's own limit ever left the kernel with nothing to reclaim.
    own_oom: bool
    #: What it holds of files and of the kernel's records. Shared memory is not among that.
    cache_bytes: int = 0


def _quota(vcpu: float) -> int:
    return max(MIN_QUOTA_US, int(vcpu * PERIOD_US))


def _host_swaps() -> bool:
    with suppress(FileNotFoundError):
        return len(Path("/proc/swaps").read_text().splitlines()) > 1
    return False


class Cgroup(ABC):
    #: A process joins by writing 0 to this file.
    _JOIN_FILE: ClassVar[str]

    def __init__(self, folders: Mapping[str, str]) -> None:
        #: By controller. Several controllers may share a folder; on v2 all do.
        self.folders = folders
        #: While it is throttled, it also gives way to the cgroups beside it. Set this before `limit`.
        self.low_weight = False
        self._distinct = list(dict.fromkeys(folders.values()))
        self._descriptors = Descriptors()
        self._pids = Pids(folders["pids"], self._descriptors)

    def create(self) -> None:
        for folder in self._distinct:
            with suppress(FileExistsError):
                os.mkdir(folder)
            # Whatever the umask: the runtime mounts it as the guest's root, and the guest reads it.
            os.chmod(folder, 0o755)

    def open_counts(self) -> CgroupStats:
        """Read its counts, and keep their files open until `close_files`, so that the last reading is quick."""
        self._descriptors.keeping = True
        return self.read()

    def close_files(self) -> None:
        """Close the files that are kept open. Its counts can still be read."""
        self._descriptors.close()

    def close(self) -> None:
        """Let go of its descriptors, and leave the rest to the removal of its parent."""
        self.close_files()

    def remove(self) -> None:
        """Kill whatever is inside, and remove the cgroup, which need not exist. Blocks."""
        self.close()
        for folder in self._distinct:
            destroy(folder)

    def children(self) -> set[str]:
        return {os.path.basename(item) for folder in self._distinct for item in _subfolders(folder)}

    def pids(self) -> list[int]:
        """List the pids in the cgroup, including those in its parts."""
        top = self.folders["pids"]
        return [pid for folder in (top, *_subfolders(top)) for pid in _pids(folder)]

    def kill(self) -> None:
        """Kill the processes that are in the cgroup now. One that is being forked may be missed."""
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def is_empty(self) -> bool:
        """Whether the cgroup has no process. A dead one counts until it is reaped."""
        return not self._pids.current

    def let_join(self, owner: int) -> None:
        """Let a process of `owner` join it, given the descriptors of `join_files`."""
        for folder in self._distinct:
            os.chown(f"{folder}/{self._JOIN_FILE}", owner, owner)
        self.join_files()

    def join_files(self) -> list[int]:
        """The descriptors are good until `close_files`."""
        paths = (os.fsencode(f"{folder}/{self._JOIN_FILE}") for folder in self._distinct)
        return [self._descriptors.keep(path, os.O_PATH) for path in paths]

    @abstractmethod
    def child(self, name: str) -> "Cgroup": ...

    @abstractmethod
    def divide(self, init_pid: int, owner: int) -> "Cgroup":
        """Prepare for parts, which the init's children can join while they are `owner`. Return the init's cgroup."""

    @abstractmethod
    def part(self, name: str) -> "Cgroup":
        """A child of a sandbox's cgroup. An OOM of the sandbox counts as the part's own."""

    @abstractmethod
    def shim_options(self) -> list[str]:
        """How the shim starts the runtime in here."""

    @abstractmethod
    def guest_mounts(self) -> dict[str, str]:
        """Where a guest looks for its limits, and the folder that has them."""

    @abstractmethod
    def limit(self, vcpu: float, memory_bytes: int, pids: int) -> None: ...

    @abstractmethod
    def forget_ooms(self) -> None:
        """Count no OOM so far as its own. `limit` does this too."""

    @abstractmethod
    def throttle(self, vcpu: float | None) -> None:
        """Set the CPU quota and any low weight, or lift both with None."""

    @abstractmethod
    def cpu_ns(self) -> int: ...

    @abstractmethod
    def held_bytes(self) -> int:
        """Its anonymous and shared memory at this moment."""

    @abstractmethod
    def read(self) -> CgroupStats: ...


class CgroupV1(Cgroup):
    """A v1 cgroup. It hears of its ancestors' OOMs too, so its own are those that its parent did not hear."""

    _JOIN_FILE = "tasks"

    def __init__(self, folders: Mapping[str, str], parent: "CgroupV1 | None" = None) -> None:
        super().__init__(folders)
        self._memory = Memory(folders["memory"], self._descriptors)
        self._cpu = Cpu(folders["cpu"], self._descriptors)
        self._cpuacct = CpuAcct(folders["cpuacct"], self._descriptors)
        self._parent = parent
        self._oom_events: int | None = None
        self._ooms = 0
        self._parent_ooms_before = 0

    def child(self, name: str) -> Cgroup:
        return CgroupV1(self._beneath(name), self)

    def _beneath(self, name: str) -> dict[str, str]:
        return {controller: f"{folder}/{name}" for controller, folder in self.folders.items()}

    def divide(self, init_pid: int, owner: int) -> Cgroup:
        """Do nothing, since on v1 a cgroup may hold both processes and children."""
        return self

    def part(self, name: str) -> Cgroup:
        return CgroupV1(self._beneath(name), self._parent)

    def create(self) -> None:
        super().create()
        self._oom_events = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        with open(f"{self.folders['memory']}/memory.oom_control", "rb", buffering=0) as source:
            self._memory.event_control = f"{self._oom_events} {source.fileno()}"

    def close(self) -> None:
        super().close()
        if self._oom_events is not None:
            os.close(self._oom_events)
            self._oom_events = None

    def _ooms_heard(self) -> int:
        if self._oom_events is not None:
            with suppress(BlockingIOError):
                self._ooms += os.eventfd_read(self._oom_events)
        return self._ooms

    def _ancestors_ooms(self) -> int:
        return self._parent._ooms_heard() if self._parent else 0

    def shim_options(self) -> list[str]:
        return [word for folder in self._distinct for word in ("tasks", f"{folder}/tasks")]

    def guest_mounts(self) -> dict[str, str]:
        own = {f"{MOUNT}/{name}": self.folders[name] for name in ("memory", "cpu", "cpuacct", "pids")}
        # A JVM reads none of its limits unless it finds cpuset mounted too. One file of the host's will do.
        cpuset = f"{MOUNT}/cpuset/cpuset.cpus"
        return own | ({cpuset: cpuset} if os.path.exists(cpuset) else {})

    def limit(self, vcpu: float, memory_bytes: int, pids: int) -> None:
        self._memory.limit_in_bytes = memory_bytes
        try:
            self._memory.memsw_limit_in_bytes = memory_bytes
        except FileNotFoundError:
            # The kernel does not count swap. This keeps the limit from pushing pages there.
            self._memory.swappiness = 0
        # Forget the runtime's peak.
        self._memory.max_usage_in_bytes = 0
        self.throttle(vcpu)
        self._pids.max = pids
        self.forget_ooms()

    def forget_ooms(self) -> None:
        self._parent_ooms_before = self._ancestors_ooms() - self._ooms_heard()

    def throttle(self, vcpu: float | None) -> None:
        self._cpu.cfs_quota_us = None if vcpu is None else _quota(vcpu)
        if self.low_weight:
            self._cpu.shares = V1_SHARES if vcpu is None else V1_LOW_SHARES

    def cpu_ns(self) -> int:
        return int(self._cpuacct.usage)

    def held_bytes(self) -> int:
        stat = self._memory.stat
        return int(stat("rss") + stat("shmem"))

    def read(self) -> CgroupStats:
        kills = self._memory.oom_control["oom_kill"]
        own = bool(kills) and self._ooms_heard() > self._ancestors_ooms() - self._parent_ooms_before
        stat = self._memory.stat
        cache = stat("cache") - stat("shmem")
        with suppress(FileNotFoundError):  # A kernel may be built not to count its own.
            cache += self._memory.kernel_bytes
        return CgroupStats(self.cpu_ns(), self._memory.max_usage_in_bytes, kills, own, cache)


class CgroupV2(Cgroup):
    _JOIN_FILE = "cgroup.procs"

    def __init__(self, folder: str, *, leaf: bool = False, sandbox: "CgroupV2 | None" = None) -> None:
        super().__init__(dict.fromkeys(("memory", "cpu", "pids"), folder))
        self._folder = folder
        self._leaf = leaf
        self._files: Any = Unified(folder, self._descriptors)
        self._sandbox = sandbox
        self._sandbox_ooms_before = 0

    def _sandbox_ooms(self) -> int:
        return self._sandbox._files.memory_events["oom"] if self._sandbox else 0

    def child(self, name: str) -> Cgroup:
        return CgroupV2(f"{self._folder}/{name}", leaf=True)

    def create(self) -> None:
        super().create()
        if not self._leaf:
            self._enable_children()

    def _enable_children(self) -> None:
        Path(self._folder, "cgroup.subtree_control").write_text("+memory +cpu +pids")

    def divide(self, init_pid: int, owner: int) -> Cgroup:
        # A cgroup with children holds no process. The init moves only now, so this stays its namespace's root.
        (own := self.child("init")).create()
        Path(self._folder, "init", self._JOIN_FILE).write_text(str(init_pid))
        self._enable_children()
        # To move between two cgroups takes the right to write to their parent.
        os.chown(f"{self._folder}/{self._JOIN_FILE}", owner, owner)
        return own

    def part(self, name: str) -> Cgroup:
        return CgroupV2(f"{self._folder}/{name}", leaf=True, sandbox=self)

    def shim_options(self) -> list[str]:
        return ["cgroup", self._folder]

    def guest_mounts(self) -> dict[str, str]:
        return {str(MOUNT): self._folder}

    def limit(self, vcpu: float, memory_bytes: int, pids: int) -> None:
        self._files.memory_max = memory_bytes
        try:
            self._files.memory_swap_max = 0
        except FileNotFoundError:
            if _host_swaps():
                raise
        self.throttle(vcpu)
        self._files.pids_max = pids
        self.forget_ooms()

    def forget_ooms(self) -> None:
        self._sandbox_ooms_before = self._sandbox_ooms()

    def throttle(self, vcpu: float | None) -> None:
        self._files.cpu_max = "max" if vcpu is None else f"{_quota(vcpu)} {PERIOD_US}"
        if self.low_weight:
            self._files.cpu_weight = V2_WEIGHT if vcpu is None else V2_LOW_WEIGHT

    def cpu_ns(self) -> int:
        return int(self._files.cpu_stat["usage_usec"]) * 1000

    def held_bytes(self) -> int:
        stat = self._files.memory_stat
        return int(stat("anon") + stat("shmem"))

    def read(self) -> CgroupStats:
        events, stat = self._files.memory_events, self._files.memory_stat
        try:
            peak = self._files.memory_peak
        except FileNotFoundError:
            peak = None
        own = events["oom"] > 0 or self._sandbox_ooms() > self._sandbox_ooms_before
        cache = stat("file") - stat("shmem") + stat("slab")
        return CgroupStats(self.cpu_ns(), peak, events["oom_kill"], own, cache)


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as listing:
            return [item.path for item in listing if item.is_dir()]
    except FileNotFoundError:
        return []


def _pids(folder: str) -> list[int]:
    try:
        listed = Path(folder, "cgroup.procs").read_bytes().split()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
        return []
    # A process of another pid namespace is listed as 0, which to kill(2) means our own group.
    return [pid for pid in map(int, listed) if pid > 0]


def destroy(folder: str) -> None:
    """Kill everything in and beneath a cgroup, and remove it. Blocks."""
    deadline = time.monotonic() + KILL_SECONDS
    while True:
        try:
            return os.rmdir(folder)
        except FileNotFoundError:
            return
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        for child in (children := _subfolders(folder)):
            destroy(child)
        for pid in _pids(folder):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if not children:
            time.sleep(0.005)
