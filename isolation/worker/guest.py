"""What runs in one sandbox: its init, the processes that the init launches, and their limits.

A limit is kept and an ending recorded whether or not the daemon is there. The times are the init's own, so a
worker that is late to look changes no result.
"""

import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import trio

from pinfold.isolation.files.faults import HOST_ERRORS
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux import cgroups, programs
from pinfold.isolation.linux.cgroups import CgroupStats
from pinfold.isolation.linux.disk import POLL_SECONDS, DiskQuota
from pinfold.isolation.sharing.turns import in_thread
from pinfold.isolation.worker import endings
from pinfold.isolation.worker.container import Container
from pinfold.isolation.worker.control import MAX_PROCESSES, Flag, Kind, Message
from pinfold.isolation.worker.launch import Launch, OwnLimits
from pinfold.isolation.worker.parts import Parts
from pinfold.isolation.worker.process import PipedProcess, Process
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.worker.errors import StartError, WorkerError
from pinfold.protocols.worker.specs import DEFAULT_ENV, ProcessSpec, SecurityProfile

#: An init that has not killed a late process by then is starved by its guest, and is killed with it.
KILL_SECONDS = 1
EMPTY_POLL_SECONDS = 0.001
#: How `env` and `sh` exit when they are handed a file that they cannot run.
_NOT_RUN_CODES = (2, 126, 127)
#: Go, OpenMP, the maths libraries and `nproc` would count every processor that they may be scheduled on.
_CPU_VARIABLES = ("GOMAXPROCS", "OMP_NUM_THREADS", "PYTHON_CPU_COUNT")
_NOTHING_USED = CgroupStats(0, None, 0, own_oom=False)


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
        self._running: dict[int, Launch] = {}
        #: The cgroup's counts before any process, until the first is spawned.
        self._unused: CgroupStats | None = container.cgroup.open_counts()
        self._stopped: Exit | None = None
        self._parts = Parts(container)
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

    @property
    def cut_short(self) -> Exit:
        """The ending of whatever was still running when the sandbox went."""
        return self._stopped or Exit(Ending.LOST, detail="The sandbox was removed while the process ran.")

    def stop(self, exit: Exit) -> None:
        """Kill everything. The first ending wins, and one that the init has reported wins over any."""
        if self.alive:
            self._stopped = exit
            self._container.kill_init()

    async def follow(self) -> None:
        """Handle the init's reports until it dies."""
        try:
            while message := await self._container.control.receive():
                if launch := self._running.get(message.process):
                    self._note(launch, message)
            await self._container.wait_for_init()
        finally:
            self.dead.set()
            self._parts.close()
        self._watching.cancel()
        for launch in self._running.values():
            launch.reported.set()
        self._running.clear()

    def _note(self, launch: Launch, message: Message) -> None:
        if message.kind == Kind.ENDED:
            launch.end = message
            launch.reported.set()
            del self._running[message.process]
            self._busy = bool(self._running) or not launch.spec.kill_others_on_exit
        elif message.kind == Kind.STARTED:
            launch.on_start(message.value)
        else:
            launch.exit = endings.failed_launch(launch.spec, message)
            launch.exec_failed = message.kind == Kind.NO_PROGRAM

    def spawn(self, spec: ProcessSpec, input: BinaryIO | None) -> Process:
        """Start a process with pipes for its streams. Raises OSError if the worker has no descriptors left."""
        process = PipedProcess(spec, input)
        with ExitStack() as on_error:
            on_error.callback(process.abandon)
            launch = self.launch(spec, process.guest_ends)
            on_error.pop_all()
        process.close_guest_ends()
        process.send_signal = partial(self.signal, launch)
        self._nursery.start_soon(self._see_through, launch, process)
        return process

    async def _see_through(self, launch: Launch, process: PipedProcess) -> None:
        try:
            async with trio.open_nursery() as streams:
                process.start_streams(streams)
                await self._keep_limits(launch)
                if launch.spec.kill_others_on_exit or self.dead.is_set():
                    # Every writer is dead, though a descriptor in flight on a socket may keep a pipe open.
                    streams.cancel_scope.cancel()
                with trio.CancelScope(shield=True):
                    process.end(await self._conclude(launch))
        finally:
            process.end(self.cut_short)
            process.close()

    def launch(self, spec: ProcessSpec, stdio: Sequence[int], own: OwnLimits | None = None) -> Launch:
        """Have the init start a process. With `own` limits, call `wait` next. Raises OSError if descriptors run out."""
        container = self._container
        self._check_allowed(spec, own)
        number = next((number for number in range(MAX_PROCESSES) if number not in self._running), None)
        if number is None:
            raise StartError(f"A sandbox runs at most {MAX_PROCESSES} commands at once.")
        if own:
            launch = Launch(spec, number, self._parts.take(own), _NOTHING_USED, own)
        else:
            launch = Launch(spec, number, container.cgroup, self._unused or container.cgroup.read())
        try:
            launch.exit = self._refusal(spec, own)
            if self.dead.is_set() or launch.exit:
                launch.reported.set()
            else:
                self._tell_init(launch, stdio)
                # If the worker was held up until now, that must not come out of the process's time.
                launch.started_at = time.monotonic()
                self._running[number], self._busy = launch, True
        except (ValueError, OSError) as error:
            short = getattr(error, "errno", None) in HOST_ERRORS
            launch.exit = Exit(Ending.FAILED_TO_START, detail=f"Could not start: {error}.", host_fault=short)
            launch.reported.set()
        if self._unused:
            self._nursery.start_soon(self._watch_disk)
        self._unused = None
        return launch

    def as_user(self, spec: ProcessSpec, own: OwnLimits) -> tuple[ProcessSpec, OwnLimits]:
        """Adapt a step's spec and limits to how this kind of sandbox runs it."""
        return spec, own

    def _check_allowed(self, spec: ProcessSpec, own: OwnLimits | None) -> None:
        if (own is not None) != (self._container.spec.profile is SecurityProfile.STEPS) or (
            own and not own.user
        ):
            raise WorkerError("Steps run only in a sandbox that was made for them, and never as its root.")

    def _refusal(self, spec: ProcessSpec, own: OwnLimits | None) -> Exit | None:
        """Return the ending of a process that must not start, or None."""
        return None

    def release(self, launch: Launch, pipes: Sequence[int]) -> None:
        """A hook called after `wait`, before the caller closes these reading ends of the process's output."""

    def prepare_next(self) -> None:
        """Make the next process's cgroup now. Call this while one runs, when the worker would only wait."""
        if self.alive:
            self._parts.prepare_next()

    def _environment(self, spec: ProcessSpec) -> dict[str, str]:
        counts = dict.fromkeys(_CPU_VARIABLES, str(self._container.cpus))
        inherited = dict(entry.partition("=")[::2] for entry in self._container.image.env)
        return DEFAULT_ENV | counts | inherited | spec.env

    def _tell_init(self, launch: Launch, stdio: Sequence[int]) -> None:
        container, spec, own = self._container, launch.spec, launch.own
        account = (own.account or container.account_for(own.user)) if own else None
        flags = own.umask if own else 0 if container.spec.profile is SecurityProfile.GATE else 0o022
        for flag, wanted in (
            (Flag.KILL_OTHERS, spec.kill_others_on_exit),
            (Flag.LOGIN, own and own.account),
            (Flag.TELL_PID, own and not spec.kill_others_on_exit),
            (Flag.TERMINAL, spec.terminal),
            (Flag.FILE_TOOL, spec.file_tool),
        ):
            flags |= flag.value if wanted else 0
        container.control.launch(
            launch.number,
            spec.argv,
            self._environment(spec),
            spec.cwd,
            stdio,
            flags=flags,
            user=account.user if account else 0,
            group=account.group if account else 0,
            groups=account.other_groups if account else (),
            cgroups=launch.cgroup.join_files() if own else (),
        )

    def signal(self, launch: Launch, number: int) -> None:
        if self._running.get(launch.number) is launch:
            launch.killed |= number == signal.SIGKILL
            self._container.control.signal(launch.number, number)

    async def wait(self, launch: Launch) -> Exit:
        """Wait for a process that has limits of its own. When this returns, all that it started is dead."""
        with ExitStack() as closing:
            closing.callback(launch.cgroup.close)
            await self._keep_limits(launch)
            if not launch.cgroup.is_empty():
                await self._await_stragglers(launch)
            exit = await self._conclude(launch)
            if self.alive:  # Otherwise it may hold a process that would not die.
                closing.pop_all()
                self._parts.give_back(launch.cgroup)
            return exit

    async def _await_stragglers(self, launch: Launch) -> None:
        self._unthrottle(launch)
        with trio.move_on_after(cgroups.KILL_SECONDS) as waiting:
            while not launch.cgroup.is_empty():
                if not launch.spec.kill_others_on_exit:
                    launch.cgroup.kill()
                await trio.sleep(EMPTY_POLL_SECONDS)
        if waiting.cancelled_caught:
            self.stop(Exit(Ending.TIMEOUT, detail="A step left processes that did not die when killed."))
        self._throttle()

    async def _keep_limits(self, launch: Launch) -> None:
        """Enforce a process's limits until the init has reported its end, or has died."""
        await launch.watch()
        if launch.reported.is_set():
            return
        late = endings.timeout(launch.spec.wall_seconds)
        if self.alive:
            launch.exit = launch.exit or late
        self.signal(launch, signal.SIGKILL)
        if is_last := launch.spec.kill_others_on_exit:
            self._unthrottle(launch)
        with trio.move_on_after(cgroups.KILL_SECONDS if launch.own else KILL_SECONDS):
            await launch.reported.wait()
        if not launch.reported.is_set():
            self.stop(late)
            await launch.reported.wait()
        elif is_last:
            self._throttle()

    def _unthrottle(self, launch: Launch) -> None:
        self._container.unthrottle()
        if launch.own:
            with suppress(OSError):
                launch.cgroup.throttle(None)

    def _throttle(self) -> None:
        try:
            if self.alive:
                self._container.throttle()
        except OSError as error:
            self.stop(Exit(Ending.LOST, detail=f"Could not limit the sandbox's CPU: {error}"))

    async def _conclude(self, launch: Launch) -> Exit:
        exit = await self._read_exit(launch)
        failed = exit.exit_code or exit.ending in (Ending.SIGNALED, Ending.FAILED_TO_START)
        if failed and not self._container.image.is_whole():
            return Exit(
                Ending.LOST, usage=exit.usage, detail="Its image's layers were deleted from the host's cache."
            )
        return exit

    async def _read_exit(self, launch: Launch) -> Exit:
        end, spec = launch.end, launch.spec
        if launch.exit and launch.exit.ending is Ending.FAILED_TO_START:
            return await self._explain(launch.exit, spec) if launch.exec_failed else launch.exit
        try:
            stats = launch.cgroup.read()
            usage = launch.usage(stats)
            if end is None and (stopped := launch.exit or self._stopped):
                return replace(stopped, usage=usage)
            oom_kills = stats.oom_kills - launch.before.oom_kills
            if end is None and launch.own:  # The init has died, and it is not in that cgroup.
                oom_kills += self._container.cgroup.read().oom_kills
            found = endings.interpret(
                end.value if end else None,
                oom_kills,
                own_oom=stats.own_oom,
                survives_oom_kills=spec.survives_oom_kills,
            )
            killed_late = end and end.flags and launch.exit and found.signal == signal.SIGKILL
            if killed_late and launch.exit:
                found = launch.exit
            elif end and launch.wall_seconds >= spec.wall_seconds:
                found = endings.timeout(spec.wall_seconds)
            elif end and found.ending in (Ending.EXITED, Ending.SIGNALED):
                found = await self._check_disk(found, launch)
            if found.ending is Ending.EXITED and found.exit_code in _NOT_RUN_CODES and not spec.file_tool:
                found = await self._explain(found, spec)
            return replace(found, usage=usage)
        except OSError as error:
            return Exit(Ending.LOST, detail=f"Could not read how the sandbox ended: {error}")

    async def _explain(self, exit: Exit, spec: ProcessSpec) -> Exit:
        path, program = self._environment(spec)["PATH"], spec.argv[0]
        fault = await in_thread(programs.explain, self._container.init_pid, spec.cwd, path, program)
        # The pid of an init that has died may be another's by now.
        return replace(exit, detail=f"Could not run {program!r}. {fault}") if fault and self.alive else exit

    async def _check_disk(self, found: Exit, launch: Launch) -> Exit:
        # A walk after each of a thousand steps would take longer than the steps, and most write nothing.
        if (launch.written_bytes or not launch.own) and (reason := await self._quota.check_remains()):
            return replace(found, ending=Ending.OUT_OF_DISK, detail=reason)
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
