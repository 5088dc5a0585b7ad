"""What runs in one sandbox: its init, the processes that the init launches, and their limits.

A limit is kept and an ending recorded whether or not the daemon is there. The times are the init's own, so a
worker that is late to look changes no result.
"""

import os
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import trio

from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux.cgroups import CgroupStats
from pinfold.isolation.linux.disk import POLL_SECONDS, DiskQuota
from pinfold.isolation.worker import endings
from pinfold.isolation.worker.container import Container
from pinfold.isolation.worker.control import MAX_PROCESSES, Kind, Message
from pinfold.isolation.worker.process import GuestProcess
from pinfold.protocols.endings import Ending, Exit, Usage
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import StartError
from pinfold.protocols.worker.specs import DEFAULT_ENV, ProcessSpec, SecurityProfile

#: An init that has not killed a late process by then is starved by its guest, and is killed with it.
KILL_SECONDS = 1
_BLOCK_BYTES = 512
_UNKNOWN = Exit(Ending.LOST, detail="The sandbox was removed while the process ran.")


@dataclass(slots=True)
class _Launch:
    process: GuestProcess
    #: The cgroup's counts when it began.
    before: CgroupStats
    #: Set by the init's last report on it, or by the init's death.
    reported: trio.Event = field(default_factory=trio.Event)
    end: Message | None = None
    #: Why it never ran, or why the worker killed it.
    exit: Exit | None = None


class Guest:
    def __init__(
        self,
        container: Container,
        quota: DiskQuota,
        scratch: Path,
        floor: DiskFloor,
        nursery: trio.Nursery,
        on_lasting: Callable[[], None],
    ) -> None:
        """The container's init is waiting. `on_lasting` is called if the guest's run is not a brief one."""
        self._container = container
        self._quota = quota
        self._scratch = scratch
        self._floor = floor
        self._nursery = nursery
        self._on_lasting = on_lasting
        #: By the init's number for each, until it has ended.
        self._running: dict[int, _Launch] = {}
        #: The cgroup's counts before any process, until the first is spawned.
        self._unused: CgroupStats | None = CgroupStats(container.cgroup.cpu_ns(), None, 0, own_oom=False)
        self._stopped: Exit | None = None
        self._busy = False
        self._watching = trio.CancelScope()
        #: Set once the init and every other process has died, or the sandbox is being removed.
        self.dead = trio.Event()

    @property
    def alive(self) -> bool:
        return not (self._stopped or self.dead.is_set())

    @property
    def busy(self) -> bool:
        """Whether any process may be running, the init aside."""
        return self._busy and self.alive

    def stop(self, exit: Exit) -> None:
        """Kill everything. The first ending wins, and one that the init has reported wins over any."""
        if self.alive:
            self._stopped = exit
            self._container.kill_init()

    async def follow(self) -> None:
        """Take the init's reports until it dies."""
        try:
            while message := await self._container.control.receive():
                if launch := self._running.get(message.process):
                    self._note(launch, message)
            await self._container.wait_for_init()
        finally:
            self.dead.set()
        self._watching.cancel()
        for launch in self._running.values():
            launch.reported.set()
        self._running.clear()

    def _note(self, launch: _Launch, message: Message) -> None:
        if message.kind == Kind.ENDED:
            launch.end = message
            launch.reported.set()
            del self._running[message.process]
            self._busy = bool(self._running) or not launch.process.spec.kill_others_on_exit
        else:
            spec = launch.process.spec
            what = f"enter {spec.cwd!r}" if message.kind == Kind.NO_FOLDER else f"run {spec.argv[0]!r}"
            launch.exit = Exit(
                Ending.FAILED_TO_START, detail=f"Could not {what}: {os.strerror(message.value)}."
            )

    def spawn(self, spec: ProcessSpec, input: BinaryIO | None) -> GuestProcess:
        """Raises OSError if the worker has no descriptors left."""
        container = self._container
        number = next((number for number in range(MAX_PROCESSES) if number not in self._running), None)
        if number is None:
            raise StartError(f"A sandbox runs at most {MAX_PROCESSES} commands at once.")

        def send_signal(signal_number: int) -> None:
            if self._running.get(number) is launch:
                container.control.signal(number, signal_number)

        before = self._unused or container.cgroup.read()
        launch = _Launch(process := GuestProcess(spec, input, send_signal), before)
        try:
            if self.dead.is_set():
                launch.reported.set()
            else:
                self._launch(number, process)
                self._running[number], self._busy = launch, True
        except (ValueError, OSError) as error:
            launch.exit = Exit(Ending.FAILED_TO_START, detail=f"Could not start: {error}.")
            launch.reported.set()
        process.close_guest_ends()
        self._nursery.start_soon(self._see_through, launch)
        if self._unused:
            self._nursery.start_soon(self._watch_disk)
        self._unused = None
        return process

    def _launch(self, number: int, process: GuestProcess) -> None:
        container, spec = self._container, process.spec
        inherited = dict(entry.partition("=")[::2] for entry in container.image.env)
        container.control.launch(
            number,
            spec.argv,
            DEFAULT_ENV | inherited | spec.env,
            spec.cwd,
            process.guest_ends,
            umask=0 if container.spec.profile is SecurityProfile.GATE else 0o022,
            kill_others=spec.kill_others_on_exit,
        )

    async def _see_through(self, launch: _Launch) -> None:
        process = launch.process
        try:
            async with trio.open_nursery() as streams:
                process.start_streams(streams)
                with trio.move_on_after(process.spec.wall_seconds):
                    await launch.reported.wait()
                if not launch.reported.is_set():
                    await self._kill_late(launch)
                if process.spec.kill_others_on_exit or self.dead.is_set():
                    # Every writer is dead, though a descriptor in flight on a socket may keep a pipe open.
                    streams.cancel_scope.cancel()
                with trio.CancelScope(shield=True):
                    process.end(await self._conclude(launch))
        finally:
            process.end(self._stopped or _UNKNOWN)
            process.close()

    async def _kill_late(self, launch: _Launch) -> None:
        container, late = self._container, endings.timeout(launch.process.spec.wall_seconds)
        if self.alive:
            launch.exit = launch.exit or late
        if is_last := launch.process.spec.kill_others_on_exit:
            container.unthrottle()
        await launch.process.signal(signal.SIGKILL)
        with trio.move_on_after(KILL_SECONDS):
            await launch.reported.wait()
        if not launch.reported.is_set():
            self.stop(late)
            await launch.reported.wait()
        elif is_last and self.alive:
            try:
                container.throttle()
            except OSError as error:
                self.stop(Exit(Ending.LOST, detail=f"Could not limit the sandbox's CPU: {error}"))

    async def _conclude(self, launch: _Launch) -> Exit:
        end, spec = launch.end, launch.process.spec
        if launch.exit and launch.exit.ending is Ending.FAILED_TO_START:
            return launch.exit
        try:
            stats = self._container.cgroup.read()
            wall = end.wall_ns / 1e9 if end else time.monotonic() - launch.process.started_at
            peak = stats.peak_bytes or (end.max_rss_kib * 1024 if end else 0)
            usage = Usage(round(wall * 1000), round((stats.cpu_ns - launch.before.cpu_ns) / 1e6), peak)
            if end is None and (stopped := launch.exit or self._stopped):
                return replace(stopped, usage=usage)
            found = endings.interpret(
                end.value if end else None,
                stats.oom_kills - launch.before.oom_kills,
                own_oom=stats.own_oom,
                survives_oom_kills=spec.survives_oom_kills,
            )
            killed_late = end and end.flags and launch.exit and found.signal == signal.SIGKILL
            if end and (wall >= spec.wall_seconds or killed_late):
                found = endings.timeout(spec.wall_seconds)
            elif end and found.ending in (Ending.EXITED, Ending.SIGNALED):
                found = await self._check_disk(found, end)
            return replace(found, usage=usage)
        except OSError as error:
            return Exit(Ending.LOST, detail=f"Could not read how the sandbox ended: {error}")

    async def _check_disk(self, found: Exit, end: Message) -> Exit:
        if reason := await self._quota.check_remains():
            return replace(found, ending=Ending.OUT_OF_DISK, detail=reason)
        if found.signal == signal.SIGXFSZ:
            # Anyone can send that signal, so a file must show it too, or else the writes to a deleted one.
            disk_mb = self._container.spec.shape.disk_mb
            wrote_it = end.written_blocks * _BLOCK_BYTES >= disk_mb * MB
            if wrote_it or await trio.to_thread.run_sync(self._quota.holds_full_file):
                return replace(
                    found, ending=Ending.OUT_OF_DISK, detail="It made a file larger than its disk."
                )
            return replace(
                found, detail=f"The kernel sends SIGXFSZ if a file would be over the disk's {disk_mb} MB."
            )
        if found.exit_code and self._floor.reached(self._scratch):
            return replace(found, host_fault=True)
        return found

    async def _watch_disk(self) -> None:
        quota, scratch, floor = self._quota, self._scratch, self._floor
        with self._watching:
            # Most runs have ended by then, and never need a watch.
            await trio.sleep(POLL_SECONDS)
            self._on_lasting()
            async with trio.open_nursery() as nursery:
                cpu_ns = self._container.cgroup.cpu_ns
                nursery.start_soon(self._enforce, lambda: quota.watch(scratch, floor, cpu_ns), False)
                nursery.start_soon(self._enforce, lambda: quota.watch_floor(scratch, floor), True)

    async def _enforce(self, watch: Callable[[], Awaitable[str]], host_fault: bool) -> None:
        try:
            self.stop(Exit(Ending.OUT_OF_DISK, detail=await watch(), host_fault=host_fault))
        except OSError as error:
            self.stop(Exit(Ending.LOST, detail=f"Could not watch the sandbox's disk: {error}"))
