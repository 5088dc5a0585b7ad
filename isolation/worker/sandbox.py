"""One sandbox, from its waiting init to the facts of its ending. init.c explains the processes.

A sandbox runs one command, once. The host owns the task that attends it, so its limits are watched and its
ending is recorded whether or not anyone is waiting.
"""

import errno
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

from pinfold.isolation.files.safe_paths import UnsafePath
from pinfold.isolation.linux.bootstrap import HostEnvironment
from pinfold.isolation.linux.cgroups import CgroupStats
from pinfold.isolation.linux.disk import POLL_SECONDS, DiskQuota
from pinfold.isolation.linux.errors import ResourcesExhausted, StartError
from pinfold.isolation.linux.layout import SecurityProfile
from pinfold.isolation.linux.netns import listen_inside
from pinfold.isolation.linux.posture import Posture, read_posture
from pinfold.isolation.linux.rootfs import HOME
from pinfold.isolation.runtimes.runtime import Runtime
from pinfold.isolation.worker.container import Container
from pinfold.isolation.worker.control import Control, Kind, Message
from pinfold.protocols.endings import Ending, Exit, Usage
from pinfold.protocols.limits import MB

log = logging.getLogger(__name__)

#: A runtime needs a hundredth of a second, and some seconds on an emulated processor under load.
CREATE_SECONDS = 60
DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": HOME}
_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)


def interpret(status: int | None, reading: CgroupStats, *, survives_children: bool) -> Exit:
    """The ending of a guest that nobody stopped. `status` is the main process's, if the init reported it."""
    if status is None:
        found = Exit(Ending.LOST, detail="The sandbox was killed from outside.")
    elif os.WIFSIGNALED(status):
        found = Exit(Ending.SIGNALED, signal=os.WTERMSIG(status))
    else:
        found = Exit(Ending.EXITED, exit_code=os.WEXITSTATUS(status))
    # A shell passes on a child's death by SIGKILL as 137.
    killed = status is None or found.signal == signal.SIGKILL or found.exit_code == 128 + signal.SIGKILL
    if reading.oom_kills and (killed or not survives_children):
        if reading.own_oom:
            return replace(found, ending=Ending.OUT_OF_MEMORY, detail="It used all of its memory.")
        return Exit(Ending.LOST, detail="The host ran out of memory, and the kernel killed the guest.")
    if found.signal == signal.SIGXFSZ:
        return replace(found, ending=Ending.OUT_OF_DISK, detail="It made a file larger than its disk.")
    return found


async def _in_thread(work: Callable[[], None]) -> None:
    """Never cancelled. `trio.to_thread` also renames its thread twice, and gives up the GIL for that each time."""
    resume = partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())
    trio.lowlevel.start_thread_soon(work, partial(trio.lowlevel.current_trio_token().run_sync_soon, resume))
    await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)


class Sandbox:
    def __init__(self, container: Container, ground: HostEnvironment, min_free_mb: int) -> None:
        self.id = container.name
        self.order = order = container.order
        self._container = container
        self._ground = ground
        self._min_free_mb = min_free_mb
        writable = [container.folders[folder.path] for folder in order.layout.folders if folder.writable]
        self._budget = DiskQuota(writable, order.shape.disk_mb, container.cgroup.pids)
        self._control: Control | None = None
        self._guest_ends: list[int] = []
        self._streams: list[trio.lowlevel.FdStream] = []
        self._doors: list[trio.SocketListener] = []
        self._init_pid = 0
        self._init: int | None = None
        self._cpu_before = 0
        self._command = self._cwd = ""
        self._started_at: float | None = None
        #: Ends a moment after the start. Most runs have ended by then, and never need a watch.
        self._unwatched = trio.CancelScope()
        self._stopped: Exit | None = None
        self._dead = False
        self._posture: Posture | None = None
        self._exit = Exit(Ending.LOST, detail="The daemon stopped attending the sandbox.")
        self._ended = trio.Event()

    # For drivers

    stdin: trio.abc.SendStream
    stdout: trio.abc.ReceiveStream
    stderr: trio.abc.ReceiveStream

    def folder(self, path: str) -> Path:
        """The host's path of a folder of the layout. It can be read after the end, until the discard."""
        return Path(self._container.folders[path])

    async def door(self, port: int = 0) -> trio.SocketListener:
        """A listener on the guest's 127.0.0.1. The discard closes it. Raises StartError."""
        if self._init is None:
            raise StartError("The sandbox has been discarded.")
        pidfd = os.dup(self._init)
        try:
            plain = await trio.to_thread.run_sync(listen_inside, pidfd, port)
        except OSError as error:
            raise StartError(f"Could not listen on port {port} of the sandbox: {error}") from error
        finally:
            os.close(pidfd)
        self._doors.append(trio.SocketListener(trio.socket.from_stdlib_socket(plain)))
        return self._doors[-1]

    async def start(self, argv: Sequence[str], env: Mapping[str, str], cwd: str) -> None:
        """`env` is laid over the image's. A command that cannot run is an ending, which `wait` reports."""
        if self._started_at is not None:
            raise RuntimeError("a sandbox runs only one command")
        layout = self.order.layout
        if caches := [str(bind.source) for bind in layout.binds if bind.writable]:
            await trio.to_thread.run_sync(self._budget.add_filled, caches)
        self._started_at = time.monotonic()
        if not (self.alive and self._control):
            return
        self._command, self._cwd = "".join(argv[:1]), cwd
        inherited = dict(entry.partition("=")[::2] for entry in self.order.image.env)
        umask = 0 if layout.profile is SecurityProfile.GATE else 0o022
        try:
            self._control.launch(argv, {**DEFAULT_ENV, **inherited, **env}, cwd, umask, self._guest_ends)
        except (ValueError, OSError) as error:
            self.stop(Ending.FAILED_TO_START, f"Could not start: {error}.")
        self._close_guest_ends()
        self._unwatched.deadline = trio.current_time() + POLL_SECONDS

    async def wait(self, timeout_seconds: float) -> Exit:
        """Returns when every process of the guest is dead. The time counts from the start."""
        if self._ended.is_set():
            return self._exit
        spent = 0 if self._started_at is None else time.monotonic() - self._started_at
        with trio.move_on_after(max(0, timeout_seconds - spent)):
            await self._ended.wait()
            return self._exit
        self.stop(Ending.TIMEOUT, f"It was still running after {timeout_seconds:g} seconds.")
        await self._ended.wait()
        return self._exit

    def stop(self, ending: Ending, detail: str | None = None) -> None:
        """Kill the guest. The first ending wins, and the guest's own counts."""
        if self.alive:
            self._stopped = Exit(ending, detail=detail)
            self._kill_init()
            with suppress(OSError):
                self._container.cgroup.unthrottle()

    def signal(self, number: int) -> None:
        """To the main process, if it is running."""
        if self.alive and self._control and self._started_at is not None:
            self._control.signal(number)

    def posture(self) -> Posture:
        """Ask before the sandbox is stopped: afterwards it raises StartError, unless it was asked before."""
        if self._posture is None:
            try:
                self._posture = read_posture(self._init_pid)
            except OSError as error:
                raise StartError("The sandbox had gone before it could be inspected.") from error
        return self._posture

    @property
    def alive(self) -> bool:
        return not (self._dead or self._stopped)

    # For the host

    async def create(self, runtime: Runtime) -> None:
        """Returns once the init is waiting under its limits. Raises StartError. Call `remove` either way."""
        container, shape = self._container, self.order.shape
        try:
            self._control = control = Control()
            self._make_streams()
            with control.far:
                await _in_thread(partial(container.create, runtime, control.far.fileno()))
            with trio.fail_after(CREATE_SECONDS):
                reports = [await control.receive(), await control.receive()]
            values = {report.kind: report.value for report in reports if report}
            if values.keys() != {Kind.CREATED, Kind.READY}:
                raise ResourcesExhausted(
                    f"The container runtime failed: {container.failure_reason() or 'it was killed'}"
                )
            self._init_pid = values[Kind.CREATED]
            self._init = os.pidfd_open(self._init_pid)
            if self.order.layout.binds:
                await trio.to_thread.run_sync(container.unstage)
            else:
                container.unstage()
            # Only now, so that the runtime's own work is neither throttled nor charged to the guest.
            container.cgroup.limit(min(shape.vcpu, self._ground.vcpu), shape.memory_mb * MB, shape.pids)
            self._cpu_before = container.cgroup.cpu_ns()
        except trio.TooSlowError:
            raise StartError(f"The container runtime took more than {CREATE_SECONDS} seconds.") from None
        except (OSError, ValueError, UnsafePath) as error:
            kind = ResourcesExhausted if getattr(error, "errno", None) in _SHORTAGES else StartError
            raise kind(f"Could not prepare the sandbox: {error}") from error

    def _make_streams(self) -> None:
        interactive = self.order.layout.interactive
        for number in range(3):
            reader, writer = os.pipe()
            ours, theirs = (writer, reader) if number == 0 else (reader, writer)
            self._streams.append(trio.lowlevel.FdStream(ours))
            if interactive or number == 1:
                # Opening /dev/stdout checks the pipe's own permissions.
                os.fchmod(theirs, 0o666)
            else:
                os.close(theirs)
                theirs = os.open(os.devnull, os.O_RDONLY) if number == 0 else os.dup(self._guest_ends[1])
            self._guest_ends.append(theirs)
        self.stdin, self.stdout, self.stderr = self._streams

    def _close_guest_ends(self) -> None:
        while self._guest_ends:
            os.close(self._guest_ends.pop())

    def _kill_init(self) -> None:
        if self._init is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._init, signal.SIGKILL)

    async def attend(self, on_lasting: Callable[[], None]) -> None:
        """Follow a created sandbox until its guest is dead. `on_lasting` is called if the run is not a brief one."""
        assert self._init is not None
        try:
            report = await self._report(on_lasting)
            if report is None or self._stopped:
                # The init's death is announced only after that of everything else in its namespace.
                await trio.lowlevel.wait_readable(self._init)
            self._dead = True
            self._close_guest_ends()
            try:
                self._exit = await self._conclude(report)
            except OSError as error:
                self._exit = Exit(Ending.LOST, detail=f"Could not read how the sandbox ended: {error}")
        finally:
            self._dead = True
            self._ended.set()

    async def _report(self, on_lasting: Callable[[], None]) -> Message | None:
        assert self._control
        with self._unwatched:
            return await self._control.receive()
        on_lasting()
        budget, scratch = self._budget, self._ground.scratch_dir
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._enforce, partial(budget.watch, scratch, self._container.cgroup.cpu_ns))
            nursery.start_soon(self._enforce, partial(budget.watch_floor, scratch, self._min_free_mb))
            report = await self._control.receive()
            nursery.cancel_scope.cancel()
        return report

    async def _enforce(self, watch: Callable[[], Awaitable[str]]) -> None:
        try:
            self.stop(Ending.OUT_OF_DISK, await watch())
        except OSError as error:
            self.stop(Ending.LOST, f"Could not watch the sandbox's disk: {error}")

    async def _conclude(self, report: Message | None) -> Exit:
        if self._started_at is None:
            return self._stopped or Exit(Ending.LOST, detail="The sandbox was killed before its start.")
        wall = time.monotonic() - self._started_at
        reading = self._container.cgroup.read()
        peak = reading.peak_bytes or (report.extra * 1024 if report else 0)
        usage = Usage(round(wall * 1000), round((reading.cpu_ns - self._cpu_before) / 1e6), peak)
        if self._stopped:
            return replace(self._stopped, usage=usage)
        if report and report.kind != Kind.ENDED:
            what = f"enter {self._cwd!r}" if report.kind == Kind.NO_FOLDER else f"run {self._command!r}"
            return Exit(Ending.FAILED_TO_START, detail=f"Could not {what}: {os.strerror(report.value)}.")
        status = report.value if report else None
        found = interpret(status, reading, survives_children=self.order.layout.interactive)
        if found.ending in (Ending.EXITED, Ending.SIGNALED) and (over := await self._budget.check_remains()):
            found = replace(found, ending=Ending.OUT_OF_DISK, detail=over)
        return replace(found, usage=usage)

    async def remove(self, threads: trio.CapacityLimiter) -> None:
        """Give everything back. The caller shields this from cancellation."""
        settled = self._init is not None
        self._kill_init()
        self._close_guest_ends()
        for stream in self._streams:
            stream.close()
        for door in self._doors:
            door.socket.close()
        if self._control:
            self._control.close()
        if self._init is not None:
            os.close(self._init)
            self._init, self._init_pid = None, 0
        try:
            async with threads:
                await _in_thread(partial(self._container.remove, settled=settled))
        except OSError as error:
            log.warning("could not remove sandbox %s, so the sweep will try again: %s", self.id, error)
