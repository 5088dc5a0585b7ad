"""What runs in a sandbox with the profile DEV, which outlasts whatever its processes do.

A full disk ends the processes and not the sandbox, so that files can still be fetched and removed.
"""

import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from pinfold.isolation.linux.disk import POLL_SECONDS, QUIET_SECONDS
from pinfold.isolation.worker.launch import Launch, OwnLimits
from pinfold.isolation.worker.process import Process
from pinfold.isolation.worker.shared_guest import SharedGuest, at_home
from pinfold.isolation.worker.spool import Spool
from pinfold.isolation.worker.stdin import Stdin
from pinfold.protocols.endings import Ending, Exit, Usage
from pinfold.protocols.worker import file_tool
from pinfold.protocols.worker.errors import StartError, WorkerError
from pinfold.protocols.worker.specs import ProcessSpec

#: While the disk is full, it is measured again this often.
FULL_SECONDS = 1


class DevGuest(SharedGuest):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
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
        """Adapt a process to its user. Raises StartError if there is no such user."""
        assert self._container.writable_root is not None
        if (login := self._container.writable_root.login(spec.user)) is None:
            named = spec.user or self._container.spec.login
            raise StartError(f"The sandbox has no user or group {named!r}. Add it there, or give a number.")
        spec = at_home(spec, login.home, USER=login.name, LOGNAME=login.name)
        return spec, replace(own, account=login.account)

    def _check_allowed(self, spec: ProcessSpec, own: OwnLimits | None) -> None:
        if not (own and own.account):
            raise WorkerError("A process of this sandbox needs a user.")
        self._launched.set()
        super()._check_allowed(spec, own)

    def _refusal(self, spec: ProcessSpec, own: OwnLimits | None) -> Exit | None:
        if self._full and not _is_harmless(spec):
            return Exit(Ending.OUT_OF_DISK, detail=f"{self._full} Remove files through the API to go on.")
        return None

    # The disk

    async def _check_disk(self, found: Exit, launch: Launch) -> Exit:
        """Measure the disk only if it is full. Walking the root after each command would take longer than most do."""
        if self._full:
            await self.measure()
        return found

    async def _watch_disk(self) -> None:
        """Watch the disk, but only while something runs, so that an idle sandbox costs nothing."""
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
