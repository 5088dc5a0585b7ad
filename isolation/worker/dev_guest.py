"""What runs in a sandbox with the profile DEV, which outlasts whatever its processes do.

Each process has a cgroup of its own. What it leaves behind lives on there, unless it was killed. A full disk ends
the processes and not the sandbox, so that files can still be fetched and removed.
"""

import os
import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import msgspec
import trio

from pinfold.isolation.files.ids import host_id
from pinfold.isolation.linux.cgroups import Cgroup
from pinfold.isolation.linux.disk import POLL_SECONDS, QUIET_SECONDS
from pinfold.isolation.worker.guest import Guest
from pinfold.isolation.worker.journal import BackgroundProcess
from pinfold.isolation.worker.launch import Launch, OwnLimits
from pinfold.isolation.worker.process import PipedProcess, Process
from pinfold.isolation.worker.spool import Spool
from pinfold.isolation.worker.stdin import Stdin
from pinfold.protocols.endings import Ending, Exit, Usage
from pinfold.protocols.worker import file_tool
from pinfold.protocols.worker.errors import StartError, WorkerError
from pinfold.protocols.worker.specs import ProcessSpec

#: So many pipes of ended processes are still emptied, for what those left running. The oldest then breaks.
MAX_DRAINED = 64
DRAIN_BYTES, DRAIN_PAUSE_SECONDS = 64 * 1024, 0.005
#: While the disk is full, it is measured again this often.
FULL_SECONDS = 1


class DevGuest(Guest):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The cgroups of ended processes, in which others still run.
        self._left: list[Cgroup] = []
        self._drains: deque[trio.CancelScope] = deque()
        self._launched = trio.Event()
        #: Why nothing may be written, while that is so.
        self._full: str | None = None

    def hold(self) -> Process:
        process = Process(float("inf"), Stdin(None), Spool(None, None), Spool(None, None))
        self._nursery.start_soon(self._hold, process)
        return process

    async def _hold(self, process: Process) -> None:
        began = time.monotonic()
        self._busy = True
        self._nursery.start_soon(self._refill_spares)
        try:
            await self.dead.wait()
            with suppress(OSError):
                stats = self._container.cgroup.read()
                killed = Exit(Ending.LOST, detail="The sandbox was killed from outside, or for its memory.")
                usage = Usage(
                    round((time.monotonic() - began) * 1000), stats.cpu_ns // 10**6, stats.peak_bytes or 0
                )
                process.end(replace(self._stopped or killed, usage=usage))
        finally:
            process.end(self.cut_short)

    async def _refill_spares(self) -> None:
        await trio.sleep(POLL_SECONDS)
        self._on_lasting()

    async def measure(self) -> None:
        self._full = await self._quota.check_remains()

    def as_user(self, spec: ProcessSpec, own: OwnLimits) -> tuple[ProcessSpec, OwnLimits]:
        """Raises StartError if there is no such user."""
        assert self._container.writable_root is not None
        if (login := self._container.writable_root.login(spec.user)) is None:
            named = spec.user or self._container.spec.login
            raise StartError(f"The sandbox has no user or group {named!r}. Add it there, or give a number.")
        env = {"HOME": login.home, "USER": login.name, "LOGNAME": login.name}
        env |= {"TERM": "xterm-256color"} if spec.terminal else {}
        cwd = login.home + spec.cwd[1:] if spec.cwd.startswith("~") else spec.cwd
        spec = msgspec.structs.replace(spec, env=env | spec.env, cwd=cwd, kill_others_on_exit=False)
        return spec, replace(own, account=login.account)

    def spawn(self, spec: ProcessSpec, input: BinaryIO | None) -> Process:
        shape = self._container.spec.shape
        spec, own = self.as_user(spec, OwnLimits(0, shape.memory_mb, shape.pids))
        assert own.account is not None
        process: BackgroundProcess | PipedProcess
        if spec.journal:
            terminal = self._open_terminal() if spec.terminal else None
            process = BackgroundProcess(spec, terminal, host_id(own.account.user))
        else:
            process = PipedProcess(spec, input)
        with ExitStack() as on_error:
            on_error.callback(process.abandon)
            launch = self.launch(spec, process.guest_ends, own)
            on_error.pop_all()
        process.close_guest_ends()
        process.note, process.send_signal, launch.on_start = (
            spec.note,
            partial(self.signal, launch),
            process.started,
        )
        self._nursery.start_soon(self._attend, launch, process)
        return process

    def _open_terminal(self) -> int:
        """Each step of this path is a mount, which no guest can replace."""
        try:
            path = f"/proc/{self._container.init_pid}/root/dev/pts/ptmx"
            return os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError as error:
            raise StartError(f"The sandbox has no terminal to spare ({error.strerror}). Close one.") from None

    async def _attend(self, launch: Launch, process: BackgroundProcess | PipedProcess) -> None:
        try:
            async with trio.open_nursery() as streams:
                process.start_streams(streams)
                exit = await self.wait(launch)
                self.release(launch, process.reading_ends())
                streams.cancel_scope.cancel()
            process.end(exit)
        finally:
            process.end(self.cut_short)
            process.close()

    def _check_allowed(self, spec: ProcessSpec, own: OwnLimits | None) -> None:
        if not (own and own.account):
            raise WorkerError("A process of this sandbox needs a user.")
        self._launched.set()
        self._tidy()

    def _refusal(self, spec: ProcessSpec, own: OwnLimits | None) -> Exit | None:
        if self._full and not _is_harmless(spec):
            return Exit(Ending.OUT_OF_DISK, detail=f"{self._full} Remove files through the API to go on.")
        return None

    async def wait(self, launch: Launch) -> Exit:
        try:
            await self._keep_limits(launch)
            if (launch.killed or launch.spec.file_tool) and not launch.cgroup.is_empty():
                await self._await_stragglers(launch)
            return await self._conclude(launch)
        finally:
            launch.cgroup.close()
            self._left.append(launch.cgroup)
            self._busy = True
            self._tidy()

    def _tidy(self) -> None:
        for cgroup in list(self._left) if self.alive else ():
            with suppress(OSError):
                if cgroup.is_empty():
                    cgroup.remove()
                    self._left.remove(cgroup)

    def release(self, launch: Launch, pipes: Sequence[int]) -> None:
        """A server that was started with `&` would die at its first line of output if its pipe broke."""
        for pipe in pipes if launch.cgroup in self._left else ():
            self._drains.append(scope := trio.CancelScope())
            self._nursery.start_soon(self._drain, os.dup(pipe), scope)
            if len(self._drains) > MAX_DRAINED:
                self._drains.popleft().cancel()

    async def _drain(self, pipe: int, scope: trio.CancelScope) -> None:
        try:
            with scope:
                while True:
                    await trio.sleep(DRAIN_PAUSE_SECONDS)
                    await trio.lowlevel.wait_readable(pipe)
                    with suppress(BlockingIOError):
                        if not os.read(pipe, DRAIN_BYTES):
                            return
        finally:
            os.close(pipe)
            if not scope.cancel_called:
                self._drains.remove(scope)

    # The disk

    async def _check_disk(self, found: Exit, launch: Launch) -> Exit:
        """A walk of the whole root after each command would take longer than most commands."""
        if self._full:
            await self.measure()
        return found

    async def _watch_disk(self) -> None:
        """Only while something runs, so that an idle sandbox costs nothing."""
        quota, scratch, floor = self._quota, self._scratch, self._floor
        with self._watching:
            while True:
                await self._launched.wait()
                await trio.sleep(POLL_SECONDS)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(
                        self._guard, partial(quota.watch, scratch, floor, self._container.cgroup.cpu_ns)
                    )
                    nursery.start_soon(
                        partial(self._guard, partial(quota.watch_floor, scratch, floor), host_fault=True)
                    )
                    while self._launched.is_set() or self._running or self._left:
                        self._launched = trio.Event()
                        await trio.sleep(QUIET_SECONDS)
                        self._tidy()
                    nursery.cancel_scope.cancel()

    async def _guard(self, watch: Callable[[], Awaitable[str]], *, host_fault: bool = False) -> None:
        try:
            while True:
                reason = await watch()
                self._full = self._full if host_fault else reason
                for launch in self._running.values():
                    if not _is_harmless(launch.spec):
                        launch.exit = launch.exit or Exit(
                            Ending.OUT_OF_DISK, detail=reason, host_fault=host_fault
                        )
                        self.signal(launch, signal.SIGKILL)
                for cgroup in self._left:
                    cgroup.kill()
                await trio.sleep(POLL_SECONDS if self._left else FULL_SECONDS)
                if self._full:
                    await self.measure()
        except OSError as error:
            self.stop(Exit(Ending.LOST, detail=f"Could not watch the sandbox's disk: {error}"))


def _is_harmless(spec: ProcessSpec) -> bool:
    return spec.file_tool and spec.argv[0] in file_tool.HARMLESS
