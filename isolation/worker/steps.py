"""Runs a plan's steps in turn. It needs nothing from the daemon meanwhile, so a restart does not disturb it.

What a step must not see early, or at all, stays out here: its input is given as it starts, and its output is
compared with the answer after it has died.
"""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.faults import file_faults
from pinfold.isolation.files.trees import Tree
from pinfold.isolation.sharing.turns import in_thread
from pinfold.isolation.worker import endings
from pinfold.isolation.worker.capture import Capture
from pinfold.isolation.worker.container import Container
from pinfold.isolation.worker.files import Storage
from pinfold.isolation.worker.guest import Guest
from pinfold.isolation.worker.launch import OwnLimits
from pinfold.isolation.worker.process import Process
from pinfold.isolation.worker.spool import Spool
from pinfold.isolation.worker.stdin import Stdin
from pinfold.isolation.worker.step_results import Program, Results
from pinfold.isolation.worker.step_stdio import (
    MEMORY_INPUT_BYTES,
    Pipe,
    Stdio,
    input_in_memory,
    input_on_disk,
)
from pinfold.protocols.endings import Ending, Exit, StepEnding, Usage, duration
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.worker.errors import StartError, WorkerError
from pinfold.protocols.worker.specs import ProcessSpec, SecurityProfile
from pinfold.protocols.worker.steps import (
    INTERACTOR_FOLDER,
    STREAMS,
    Interactor,
    Plan,
    Step,
    StepResult,
    interactor_user,
    stream_name,
)

#: An interactor has this much longer than its step, to see the end of its input and give its verdict.
INTERACTOR_GRACE_SECONDS = 5
#: A step's output waits in its pipes for this long. Many steps have ended by then, and need no tasks to read it.
BRIEF_SECONDS = 0.003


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
        self._results = Results(plan, storage.blobs)
        self.process = PlanProcess(plan, self._results.lines)
        self._plan = plan
        self._container = container
        self._guest = guest
        self._storage = storage
        self._streams = container.folders[STREAMS.path]
        self._held = ExitStack()
        self._held.callback(lambda: self._next_stdio and self._next_stdio.close())
        self._next_stdio: Stdio | None = None
        self._shared_memory: int | None = None
        self._began = time.monotonic()
        #: The index of the step that is running.
        self._index = 0
        #: The step before it, if that has yet to be reported.
        self._waiting: tuple[Step, list[Program]] | None = None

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
            await self._report_waiting()
            results = self._results
            while results.count < len(self._plan.steps):
                results.add(StepResult(StepEnding.SKIPPED))
            usage = Usage(round((time.monotonic() - self._began) * 1000), results.cpu_ms, results.peak_bytes)
            self.process.end(replace(exit or self._guest.cut_short, usage=usage))

    async def _run_all(self) -> Exit:
        for index, step in enumerate(self._plan.steps):
            self._index = index
            if index and self._guest.alive and self._container.spec.profile is SecurityProfile.STEPS:
                await self._empty_shared_memory()
            if not self._guest.alive:
                return self._guest.cut_short
            if (left := self._began + self._plan.wall_seconds - time.monotonic()) <= 0:
                return endings.timeout(self._plan.wall_seconds)
            with ExitStack() as files:
                programs = await self._run_step(step, min(left, step.wall_seconds or left), files)
            if self._can_wait(step, programs):
                self._waiting = step, programs
                continue
            result = await self._results.of(step, programs)
            if out_of_time := result.ending is StepEnding.TIMEOUT and left <= (step.wall_seconds or left):
                detail = f"It was still running at the run's limit of {duration(self._plan.wall_seconds)}."
                result = msgspec.structs.replace(result, detail=detail)
            self._results.add(result)
            for program in programs:
                assert program.exit is not None
                if program.launch.end is None and not self._guest.alive:
                    return program.exit
                if program.exit.ending in (Ending.LOST, Ending.OUT_OF_DISK):
                    return program.exit
                if program.exit.ending is Ending.FAILED_TO_START and program.exit.host_fault:
                    nothing_ran = index == 0 and len(programs) == 1
                    return program.exit if nothing_ran else Exit(Ending.LOST, detail=program.exit.detail)
            if out_of_time:
                return endings.timeout(self._plan.wall_seconds)
            if step.required and not result.passed:
                break
        return Exit(Ending.EXITED, exit_code=1 if self._results.failed else 0)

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

    def _can_wait(self, step: Step, programs: list[Program]) -> bool:
        """Whether this step's result can be worked out later, while the next step starts."""
        # No step is ready to follow, or this result decides whether one does.
        if self._next_stdio is None or step.required:
            return False
        [program] = programs
        exited = program.launch.end and program.exit and program.exit.ending is Ending.EXITED
        return bool(exited) and self._results.is_at_hand(step, program)

    async def _report_waiting(self) -> None:
        if waiting := self._waiting:
            self._waiting = None
            self._results.add(await self._results.of(*waiting))

    # Running one step

    async def _run_step(self, step: Step, wall_seconds: float, files: ExitStack) -> list[Program]:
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
        await self._report_waiting()
        if self._index + 1 < len(self._plan.steps):
            self._prepare(self._plan.steps[self._index + 1])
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
    ) -> list[Program]:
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

        async def follow(program: Program, output: Pipe, other: Program) -> None:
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

        return copy() if isinstance(content, bytes) else await in_thread(copy)

    def _start(
        self,
        step: Step,
        spec: ProcessSpec,
        limits: OwnLimits,
        stdin: int,
        stdout: Pipe,
        stderr: Pipe,
        files: ExitStack,
    ) -> Program:
        def capture(stream: str, pipe: Pipe) -> Capture:
            path = f"{self._streams}/{self._prefix}{stream_name(self._index, stream, of_interactor=is_interactor)}"
            return Capture(pipe.reading, path, step.output_bytes, self._plan.head_bytes, self._storage.floor)

        is_interactor = limits.user != self._container.spec.user
        launch = self._guest.launch(spec, [stdin, stdout.writing, stderr.writing], limits)
        program = Program(is_interactor, launch, capture("stdout", stdout), capture("stderr", stderr))
        files.callback(program.close)
        return program

    async def _follow(self, program: Program, captures: Sequence[Capture]) -> None:
        async with trio.open_nursery() as nursery:
            for capture in captures:
                nursery.start_soon(capture.fill, partial(self._guest.signal, program.launch, signal.SIGKILL))
            program.exit = await self._guest.wait(program.launch)
            nursery.cancel_scope.cancel()
