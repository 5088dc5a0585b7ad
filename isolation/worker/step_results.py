"""Works out each step's result from how its programs ended and what they wrote, and adds the results up."""

from dataclasses import dataclass

import msgspec

from pinfold.isolation.sharing.turns import in_thread
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.capture import PIECE_BYTES, Capture
from pinfold.isolation.worker.files import SMALL_BYTES
from pinfold.isolation.worker.launch import Launch
from pinfold.isolation.worker.spool import Spool
from pinfold.protocols.endings import Ending, Exit, StepEnding, duration
from pinfold.protocols.limits import MB
from pinfold.protocols.tokens import same_tokens
from pinfold.protocols.worker.replies import MAX_DETAIL_CHARACTERS
from pinfold.protocols.worker.steps import Captured, Plan, Step, StepResult


@dataclass(slots=True)
class Program:
    """A step's own program, or its interactor."""

    is_interactor: bool
    launch: Launch
    stdout: Capture
    stderr: Capture
    exit: Exit | None = None

    def close(self) -> None:
        if self.exit is None:  # Otherwise the guest has waited for it, and seen to its cgroup.
            self.launch.cgroup.close()


class Results:
    def __init__(self, plan: Plan, blobs: LocalBlobs) -> None:
        #: One line of JSON for each result so far.
        self.lines = Spool(None, None)
        self.count = self.failed = self.cpu_ms = self.peak_bytes = 0
        self._plan = plan
        self._blobs = blobs
        self._room = plan.kept_bytes

    def add(self, result: StepResult) -> None:
        self.count += 1
        self.failed += not result.passed
        for each in filter(None, (result, result.interactor)):
            self.cpu_ms += each.usage.cpu_ms
            self.peak_bytes = max(self.peak_bytes, each.usage.peak_memory_bytes)
        self.lines.add(msgspec.json.encode(result) + b"\n")

    async def of(self, step: Step, programs: list[Program]) -> StepResult:
        own, *others = sorted(programs, key=lambda program: program.is_interactor)
        matched = None if step.expect is None else await self._matches(own.stdout, step.expect)
        return msgspec.structs.replace(
            await self._describe(own, step.output_bytes),
            matched=matched,
            interactor=await self._describe(others[0], step.output_bytes) if others else None,
            interactor_ended_first=programs[0] is not own if others else None,
        )

    def is_at_hand(self, step: Step, program: Program) -> bool:
        """Whether `of` would give this step's result without waiting, and without touching the disk."""
        if any(len(capture.head) < capture.size for capture in (program.stdout, program.stderr)):
            return False
        return step.expect is None or self._is_quick(program.stdout, step.expect)

    def _is_quick(self, stdout: Capture, key: str) -> bool:
        """Whether the comparison takes less time than waking a thread."""
        return isinstance(self._plan.inputs[key], bytes) and stdout.size <= SMALL_BYTES

    async def _matches(self, stdout: Capture, key: str) -> bool:
        answer = self._plan.inputs[key]

        def compare() -> bool:
            with self._blobs.open(answer) as file:
                return same_tokens(stdout.pieces(), iter(lambda: file.read(PIECE_BYTES), b""))

        return not stdout.overflowed and (
            compare() if self._is_quick(stdout, key) else await in_thread(compare)
        )

    async def _describe(self, program: Program, output_bytes: int) -> StepResult:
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
