"""Runs a plan's steps in turn. It needs nothing from the daemon meanwhile, so a restart does not disturb it.

What a step must not see early, or at all, stays out here: its input is given as it starts, and its output is
compared with the answer after it has died.
"""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.faults import file_faults
from pinfold.isolation.files.trees import Tree
from pinfold.isolation.sharing.turns import in_thread
from pinfold.isolation.worker import endings
from pinfold.isolation.worker.capture import PIECE_BYTES, Capture
from pinfold.isolation.worker.container import Container
from pinfold.isolation.worker.files import SMALL_BYTES, Storage
from pinfold.isolation.worker.guest import Guest
from pinfold.isolation.worker.launch import Launch, OwnLimits
from pinfold.isolation.worker.process import Process
from pinfold.isolation.worker.spool import Spool
from pinfold.isolation.worker.stdin import Stdin
from pinfold.isolation.worker.step_stdio import (
    MEMORY_INPUT_BYTES,
    Pipe,
    Stdio,
    input_in_memory,
    input_on_disk,
)
from pinfold.protocols.endings import Ending, Exit, StepEnding, Usage, duration
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.limits import MB
from pinfold.protocols.tokens import same_tokens
from pinfold.protocols.worker.errors import StartError, WorkerError
from pinfold.protocols.worker.replies import MAX_DETAIL_CHARACTERS
from pinfold.protocols.worker.specs import ProcessSpec, SecurityProfile
from pinfold.protocols.worker.steps import (
    INTERACTOR_FOLDER,
    STREAMS,
    Captured,
    Interactor,
    Plan,
    Step,
    StepResult,
    interactor_user,
    stream_name,
)

T = TypeVar("T")

#: An interactor has this much longer than its step, to see the end of its input and give its verdict.
INTERACTOR_GRACE_SECONDS = 5
#: A step's output waits in its pipes for this long. Many steps have ended by then, and need no tasks to read it.
BRIEF_SECONDS = 0.003


@dataclass(slots=True)
class _Program:
    """A step's own program, or its interactor."""

    is_interactor: bool
    launch: Launch
    stdout: Capture
    stderr: Capture
    exit: Exit | None = None

    def close(self) -> None:
        if self.exit is None:  # Otherwise the guest has waited for it, and seen to its cgroup.
            self.launch.cgroup.close()


class PlanProcess(Process):
    """What the daemon sees of a plan. Its output is the results."""

    def __init__(self, plan: Plan, results: Spool) -> None:
        super().__init__(plan.wall_seconds, Stdin(None), results, Spool(None, None))
        #: Set as the plan's task first runs, before it waits for anything.
        self.begun = trio.Event()


class Steps:
    def __init__(self, plan: Plan, container: Container, guest: Guest, storage: Storage, prefix: str) -> None:
        """`prefix` keeps its files apart from those of other plans in the sandbox."""
        self._prefix = prefix
        self._results = Spool(None, None)
        self.process = PlanProcess(plan, self._results)
        self._plan = plan
        self._container = container
        self._guest = guest
        self._storage = storage
        self._streams = container.folders[STREAMS.path]
        self._held = ExitStack()
        self._held.callback(lambda: self._next_stdio and self._next_stdio.close())
        self._next_stdio: Stdio | None = None
        self._shared_memory: int | None = None
        self._room = plan.kept_bytes
        self._began = time.monotonic()
        self._reported = self._cpu_ms = self._peak_bytes = self._failed = 0

    async def run(self) -> None:
        self.process.begun.set()
        exit = None
        try:
            with file_faults(), self._held:
                exit = await self._run_all()
        except* StartError as group:
            exit = Exit(Ending.FAILED_TO_START, detail=str(first_error(group)))
        except* (OSError, WorkerError) as group:
            exit = Exit(
                Ending.LOST, detail=f"The host's disk or memory is full or failing ({first_error(group)})."
            )
            self.process.send_signal(signal.SIGKILL)
        finally:
            while self._reported < len(self._plan.steps):
                self._report(StepResult(StepEnding.SKIPPED))
            usage = Usage(round((time.monotonic() - self._began) * 1000), self._cpu_ms, self._peak_bytes)
            self.process.end(replace(exit or self._guest.cut_short, usage=usage))

    async def _run_all(self) -> Exit:
        for step in self._plan.steps:
            if self._reported and self._guest.alive and self._container.spec.profile is SecurityProfile.STEPS:
                await self._empty_shared_memory()
            if not self._guest.alive:
                return self._guest.cut_short
            if (left := self._began + self._plan.wall_seconds - time.monotonic()) <= 0:
                return endings.timeout(self._plan.wall_seconds)
            with ExitStack() as files:
                programs = await self._run_step(step, min(left, step.wall_seconds or left), files)
            result = await self._result(step, programs)
            if out_of_time := result.ending is StepEnding.TIMEOUT and left <= (step.wall_seconds or left):
                detail = f"It was still running at the run's limit of {duration(self._plan.wall_seconds)}."
                result = msgspec.structs.replace(result, detail=detail)
            self._report(result)
            for program in programs:
                assert program.exit is not None
                if program.launch.end is None and not self._guest.alive:
                    return program.exit
                if program.exit.ending in (Ending.LOST, Ending.OUT_OF_DISK):
                    return program.exit
                if program.exit.ending is Ending.FAILED_TO_START and program.exit.host_fault:
                    nothing_ran = self._reported == len(programs) == 1
                    return program.exit if nothing_ran else Exit(Ending.LOST, detail=program.exit.detail)
            if out_of_time:
                return endings.timeout(self._plan.wall_seconds)
            if step.required and not result.passed:
                break
        return Exit(Ending.EXITED, exit_code=1 if self._failed else 0)

    async def _empty_shared_memory(self) -> None:
        """Empty /dev/shm, whose files would count against the next step's memory. The init removes System V's."""
        if self._shared_memory is None:
            try:
                self._shared_memory = self._container.open_shared_memory()
            except (FileNotFoundError, ProcessLookupError):
                return  # The sandbox has ended.
            self._held.callback(os.close, self._shared_memory)
        with os.scandir(self._shared_memory) as listing:
            used = any(listing)
        if used:
            await in_thread(safe_paths.empty, f"/proc/self/fd/{self._shared_memory}/.")

    def _report(self, result: StepResult) -> None:
        self._reported += 1
        self._failed += not result.passed
        for each in filter(None, (result, result.interactor)):
            self._cpu_ms += each.usage.cpu_ms
            self._peak_bytes = max(self._peak_bytes, each.usage.peak_memory_bytes)
        self._results.add(msgspec.json.encode(result) + b"\n")

    # Running one step

    async def _run_step(self, step: Step, wall_seconds: float, files: ExitStack) -> list[_Program]:
        """Run one step, and return its programs in the order in which they ended."""
        sandbox = self._container.spec
        spec = ProcessSpec(step.argv, self._plan.env | step.env, step.cwd, wall_seconds, user=step.user)
        limits = OwnLimits(sandbox.user, step.memory_mb, sandbox.shape.pids, step.cpu_seconds)
        spec, limits = self._guest.as_user(spec, limits)
        if step.interactor:
            return await self._interact(step, step.interactor, spec, limits, files)
        stdio, self._next_stdio = self._next_stdio or Stdio(await self._open_stdin(step)), None
        files.callback(stdio.close)
        program = self._start(step, spec, limits, stdio.stdin, stdio.stdout, stdio.stderr, files)
        self.process.send_signal = partial(self._guest.signal, program.launch)
        if self._reported + 1 < len(self._plan.steps):
            self._prepare(self._plan.steps[self._reported + 1])
        with trio.move_on_after(BRIEF_SECONDS):
            await program.launch.reported.wait()
        if program.launch.reported.is_set():
            program.exit = await self._guest.wait(program.launch)
            program.stdout.take_rest()
            program.stderr.take_rest()
        else:
            await self._follow(program, [program.stdout, program.stderr])
        self._guest.release(program.launch, [program.stdout.pipe, program.stderr.pipe])
        return [program]

    def _prepare(self, step: Step) -> None:
        """Get ready for the next step while one runs. The guest can reach none of this before that step starts."""
        if not step.interactor and (content := self._small_input(step)) is not None:
            with suppress(OSError):  # It is tried again, and reported, when the step starts.
                self._next_stdio = Stdio(input_in_memory(content))
        self._guest.prepare_next()

    async def _interact(
        self, step: Step, interactor: Interactor, spec: ProcessSpec, limits: OwnLimits, files: ExitStack
    ) -> list[_Program]:
        """Run a step with its interactor. Both pipes stay open until one side has ended, so it is clear which did."""
        shape, user = self._container.spec.shape, interactor_user(limits.user)
        folder, owner = (
            Path(self._container.folders[INTERACTOR_FOLDER]),
            self._container.account_for(user).user,
        )
        await in_thread(self._fill, Tree(folder, owner), interactor)
        home = {"HOME": INTERACTOR_FOLDER, "TMPDIR": INTERACTOR_FOLDER}
        its_spec = ProcessSpec(
            interactor.argv,
            home | interactor.env,
            INTERACTOR_FOLDER,
            spec.wall_seconds + INTERACTOR_GRACE_SECONDS,
        )
        its_limits = OwnLimits(user, shape.memory_mb - step.memory_mb, shape.pids // 2, umask=0o077)
        questions, answers, ended = Pipe(files), Pipe(files), []

        async def follow(program: _Program, output: Pipe, other: _Program) -> None:
            await self._follow(program, [program.stderr])
            ended.append(program)
            output.close_writing_end()
            if len(ended) == 1:
                # Nobody reads what the other still writes, so that becomes its stdout, and cannot block it.
                await other.stdout.fill(partial(self._guest.signal, other.launch, signal.SIGKILL))
            else:
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            judge = self._start(step, its_spec, its_limits, answers.reading, questions, Pipe(files), files)
            limits = replace(limits, pids=shape.pids - its_limits.pids)
            solution = self._start(step, spec, limits, questions.reading, answers, Pipe(files), files)
            nursery.start_soon(follow, judge, questions, solution)
            nursery.start_soon(follow, solution, answers, judge)
        await in_thread(safe_paths.empty, folder)
        return ended

    def _fill(self, folder: Tree, interactor: Interactor) -> None:
        for path, key in interactor.files.items():
            with self._storage.blobs.open(self._plan.inputs[key]) as content:
                folder.write(path, content, 0o700)

    def _small_input(self, step: Step) -> bytes | None:
        content = b"" if step.stdin is None else self._plan.inputs[step.stdin]
        return content if isinstance(content, bytes) and len(content) <= MEMORY_INPUT_BYTES else None

    async def _open_stdin(self, step: Step) -> int:
        if (small := self._small_input(step)) is not None:
            return input_in_memory(small)
        assert step.stdin is not None
        content = self._plan.inputs[step.stdin]

        def copy() -> int:
            with self._storage.blobs.open(content) as source:
                return input_on_disk(source, self._streams)

        return await _do(copy, quick=isinstance(content, bytes))

    def _start(
        self,
        step: Step,
        spec: ProcessSpec,
        limits: OwnLimits,
        stdin: int,
        stdout: Pipe,
        stderr: Pipe,
        files: ExitStack,
    ) -> _Program:
        def capture(stream: str, pipe: Pipe) -> Capture:
            path = f"{self._streams}/{self._prefix}{stream_name(self._reported, stream, of_interactor=is_interactor)}"
            return Capture(pipe.reading, path, step.output_bytes, self._plan.head_bytes, self._storage.floor)

        is_interactor = limits.user != self._container.spec.user
        launch = self._guest.launch(spec, [stdin, stdout.writing, stderr.writing], limits)
        program = _Program(is_interactor, launch, capture("stdout", stdout), capture("stderr", stderr))
        files.callback(program.close)
        return program

    async def _follow(self, program: _Program, captures: Sequence[Capture]) -> None:
        async with trio.open_nursery() as nursery:
            for capture in captures:
                nursery.start_soon(capture.fill, partial(self._guest.signal, program.launch, signal.SIGKILL))
            program.exit = await self._guest.wait(program.launch)
            nursery.cancel_scope.cancel()

    # A step's result

    async def _result(self, step: Step, programs: list[_Program]) -> StepResult:
        own, *others = sorted(programs, key=lambda program: program.is_interactor)
        matched = None if step.expect is None else await self._matches(own.stdout, step.expect)
        return msgspec.structs.replace(
            await self._describe(own, step.output_bytes),
            matched=matched,
            interactor=await self._describe(others[0], step.output_bytes) if others else None,
            interactor_ended_first=programs[0] is not own if others else None,
        )

    async def _matches(self, stdout: Capture, key: str) -> bool:
        answer = self._plan.inputs[key]

        def compare() -> bool:
            with self._storage.blobs.open(answer) as file:
                return same_tokens(stdout.pieces(), iter(lambda: file.read(PIECE_BYTES), b""))

        quick = isinstance(answer, bytes) and stdout.size <= SMALL_BYTES
        return not stdout.overflowed and await _do(compare, quick=quick)

    async def _describe(self, program: _Program, output_bytes: int) -> StepResult:
        exit, own = program.exit, program.launch.own
        assert exit is not None
        assert own is not None
        ending, detail = StepEnding(exit.ending), exit.detail
        if exit.ending in (Ending.EXITED, Ending.SIGNALED, Ending.TIMEOUT):
            if program.stdout.overflowed or program.stderr.overflowed:
                stream = "stdout" if program.stdout.overflowed else "stderr"
                ending, detail = (
                    StepEnding.OUTPUT_LIMIT,
                    f"It wrote more than {output_bytes / MB:g} MB to {stream}.",
                )
            elif own.cpu_seconds is not None and exit.usage.cpu_ms >= round(own.cpu_seconds * 1000):
                ending, detail = (
                    StepEnding.CPU_LIMIT,
                    f"It used all of its {duration(own.cpu_seconds)} of CPU.",
                )
        status = (exit.exit_code, exit.signal) if ending.value == exit.ending.value else (None, None)
        streams = await self._keep(program.stdout), await self._keep(program.stderr)
        return StepResult(ending, *status, detail and detail[:MAX_DETAIL_CHARACTERS], exit.usage, *streams)

    async def _keep(self, capture: Capture) -> Captured:
        if len(capture.head) < capture.size <= self._room:
            self._room -= capture.size
            await capture.flush()
            return Captured(capture.head, capture.size, in_file=True)
        await capture.discard()
        return Captured(capture.head, capture.size)


async def _do(work: Callable[[], T], *, quick: bool) -> T:
    """Do the work in a thread, unless it is quicker than waking one."""
    return work() if quick else await in_thread(work)
