"""A sandbox in which people run processes side by side: commands, terminals and the file tool.

Each has a cgroup of its own. What it leaves behind lives on there, unless it was killed.
"""

import os
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, BinaryIO

import msgspec
import trio

from pinfold.isolation.files.ids import host_id
from pinfold.isolation.linux.cgroups import Cgroup
from pinfold.isolation.worker.guest import Guest
from pinfold.isolation.worker.journal import BackgroundProcess
from pinfold.isolation.worker.launch import Launch, OwnLimits
from pinfold.isolation.worker.process import PipedProcess, Process
from pinfold.isolation.worker.tool_process import ToolProcess
from pinfold.protocols.acp.pins import HOME
from pinfold.protocols.endings import Exit
from pinfold.protocols.worker.errors import StartError
from pinfold.protocols.worker.specs import ProcessSpec

#: This many pipes of ended processes are still drained, for what those left running. Beyond that, the oldest breaks.
MAX_DRAINED = 64
DRAIN_BYTES, DRAIN_PAUSE_SECONDS = 64 * 1024, 0.005
#: A process's result is on its way by this time after its end.
REPLY_SECONDS = 0.001

_Process = BackgroundProcess | PipedProcess | ToolProcess


def at_home(spec: ProcessSpec, home: str, **env: str) -> ProcessSpec:
    """Adapt a spec to run beside others, for a user with this home. The spec's own variables override `env`."""
    env |= {"HOME": home} | ({"TERM": "xterm-256color"} if spec.terminal else {})
    cwd = home + spec.cwd[1:] if spec.cwd.startswith("~") else spec.cwd
    return msgspec.structs.replace(spec, env=env | spec.env, cwd=cwd, kill_others_on_exit=False)


class SharedGuest(Guest):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The cgroups of ended processes, in which others still run.
        self._left: list[Cgroup] = []
        self._drains: deque[trio.CancelScope] = deque()

    def spawn(self, spec: ProcessSpec, input: BinaryIO | None) -> Process:
        shape = self._container.spec.shape
        spec, own = self.as_user(spec, OwnLimits(self._container.spec.user, shape.memory_mb, shape.pids))
        account = own.account or self._container.account
        process: _Process
        if spec.file_tool:
            process = ToolProcess(spec)
        elif spec.journal:
            terminal = self._open_terminal() if spec.terminal else None
            process = BackgroundProcess(spec, terminal, host_id(account.user))
        else:
            process = PipedProcess(spec, input)
        with ExitStack() as on_error:
            on_error.callback(process.abandon)
            launch = self.launch(spec, process.guest_ends, own)
            on_error.pop_all()
        process.close_guest_ends()
        launch.cgroup.close_files()  # Such processes may be many, and last for days.
        process.note, process.send_signal, launch.on_start = (
            spec.note,
            partial(self.signal, launch),
            process.started,
        )
        self._nursery.start_soon(self._attend, launch, process)
        return process

    def _open_terminal(self) -> int:
        """Open a new terminal in the sandbox. Each step of its path is a mount, which no guest can replace."""
        try:
            path = f"/proc/{self._container.init_pid}/root/dev/pts/ptmx"
            return os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError as error:
            raise StartError(f"The sandbox has no terminal to spare ({error.strerror}). Close one.") from None

    async def _attend(self, launch: Launch, process: _Process) -> None:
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
        self._tidy()

    async def wait(self, launch: Launch) -> Exit:
        try:
            await self._keep_limits(launch)
            if (launch.killed or launch.spec.file_tool) and not launch.cgroup.is_empty():
                await self._await_stragglers(launch)
            return await self._conclude(launch)
        finally:
            self._left.append(launch.cgroup)
            self._busy = True
            self._tidy()
            if launch.cgroup in self._left:
                launch.cgroup.close()
            self._nursery.start_soon(self._prepare_after_reply)

    async def _prepare_after_reply(self) -> None:
        """Any sooner, this would hold up a short command: the kernel has one lock for making and joining cgroups."""
        await trio.sleep(REPLY_SECONDS)
        self.prepare_next()

    def _tidy(self) -> None:
        for cgroup in list(self._left) if self.alive else ():
            with suppress(OSError):
                if cgroup.is_empty():
                    self._parts.give_back(cgroup)
                    self._left.remove(cgroup)

    def release(self, launch: Launch, pipes: Sequence[int]) -> None:
        """Keep draining the pipes of what a process left running, or a server started with `&` would die on output."""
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


class SessionGuest(SharedGuest):
    """The profile SESSION. The agent is launched as in a strict sandbox, and the others die with it."""

    def spawn(self, spec: ProcessSpec, input: BinaryIO | None) -> Process:
        is_agent = self._unused is not None
        return Guest.spawn(self, spec, input) if is_agent else super().spawn(spec, input)

    def as_user(self, spec: ProcessSpec, own: OwnLimits) -> tuple[ProcessSpec, OwnLimits]:
        if spec.user not in (None, str(own.user)):
            raise StartError(f"Everything in a session runs as the agent's user, {own.user}. Name no other.")
        return at_home(spec, HOME), own
