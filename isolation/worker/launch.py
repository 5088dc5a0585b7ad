"""One process that an init was told to start, and the meter of what it uses."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from pinfold.isolation.linux.accounts import Account
from pinfold.isolation.linux.cgroups import Cgroup, CgroupStats
from pinfold.isolation.worker.control import Message
from pinfold.protocols.endings import Exit, Usage
from pinfold.protocols.worker.specs import ProcessSpec

#: Memory is sampled each time the process's age grows by this share, but within these bounds.
SAMPLE_SHARE, MIN_SAMPLE_SECONDS, MAX_SAMPLE_SECONDS = 0.05, 0.01, 1.0
#: The kernel counts CPU time in ticks of about this length.
MIN_CPU_POLL_SECONDS = 0.002
_CORES = os.cpu_count() or 1
_BLOCK_BYTES = 512


@dataclass(frozen=True, slots=True)
class OwnLimits:
    """The limits of a process that has a user and a cgroup to itself, with all that it starts."""

    user: int
    memory_mb: int
    pids: int
    cpu_seconds: float | None = None
    umask: int = 0o022
    #: With the profile DEV, this replaces `user`.
    account: Account | None = None


@dataclass(slots=True)
class Launch:
    spec: ProcessSpec
    #: The init's number for it.
    number: int
    #: Its own if it has `own` limits, and otherwise the sandbox's.
    cgroup: Cgroup
    #: The cgroup's counts when it began.
    before: CgroupStats
    own: OwnLimits | None = None
    started_at: float = field(default_factory=time.monotonic)
    #: Set by the init's last report on it, or by the init's death.
    reported: trio.Event = field(default_factory=trio.Event)
    end: Message | None = None
    #: Why it never ran, or why the worker killed it.
    exit: Exit | None = None
    exec_failed: bool = False
    sampled_bytes: int = 0
    #: The worker has asked for its death.
    killed: bool = False
    on_start: Callable[[int], None] = lambda pid: None

    @property
    def wall_seconds(self) -> float:
        return self.end.wall_ns / 1e9 if self.end else time.monotonic() - self.started_at

    @property
    def written_bytes(self) -> int:
        return self.end.written_blocks * _BLOCK_BYTES if self.end else 0

    async def watch(self) -> None:
        """Returns once it has ended, or has used up its wall time or its CPU time."""
        cpu_limit = self.own.cpu_seconds if self.own else None
        cpu_used = 0.0
        while not self.reported.is_set() and (age := self.wall_seconds) < self.spec.wall_seconds:
            pause = min(max(MIN_SAMPLE_SECONDS, SAMPLE_SHARE * age), MAX_SAMPLE_SECONDS)
            if self.spec.wall_seconds == math.inf and cpu_limit is None:
                pause = math.inf  # It may idle for days, so its peak is left to the cgroup's count.
            elif cpu_limit is not None:
                if cpu_used >= cpu_limit:
                    return
                # Within one period of its quota, a process can use every core.
                pause = min(pause, max(MIN_CPU_POLL_SECONDS, (cpu_limit - cpu_used) / _CORES))
            with trio.move_on_after(min(pause, self.spec.wall_seconds - age)):
                await self.reported.wait()
            if self.reported.is_set():
                return
            # The worker may be short of descriptors for a moment. The counts at the end decide the ending.
            with suppress(OSError):
                self.sampled_bytes = max(self.sampled_bytes, self.cgroup.held_bytes())
                cpu_used = 0 if cpu_limit is None else self.cgroup.cpu_ns() / 1e9

    def usage(self, stats: CgroupStats) -> Usage:
        """Work out what the process used, from the cgroup's `stats` at its end."""
        if stats.peak_bytes is None:
            peak = self.end.max_rss_kib * 1024 if self.end else 0
        else:
            # The cgroup's peak includes files. It held about as much of those as it holds now, or as it wrote.
            peak = stats.peak_bytes - max(stats.cache_bytes, self.written_bytes)
        cpu_ms = round((stats.cpu_ns - self.before.cpu_ns) / 1e6)
        return Usage(round(self.wall_seconds * 1000), cpu_ms, max(peak, self.sampled_bytes))
