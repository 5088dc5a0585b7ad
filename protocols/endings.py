"""How a sandbox stopped. These are facts; a verdict is what a protocol makes of them."""

from dataclasses import dataclass
from enum import StrEnum


class Ending(StrEnum):
    EXITED = "exited"
    SIGNALED = "signaled"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    LOST = "lost"
    FAILED_TO_START = "failed_to_start"
    CANCELLED = "cancelled"


class StepEnding(StrEnum):
    """A run's endings, and three that only a step has."""

    EXITED = "exited"
    SIGNALED = "signaled"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    LOST = "lost"
    FAILED_TO_START = "failed_to_start"
    CANCELLED = "cancelled"
    CPU_LIMIT = "cpu_limit"
    OUTPUT_LIMIT = "output_limit"
    SKIPPED = "skipped"


@dataclass(frozen=True, slots=True)
class Usage:
    wall_ms: int = 0
    cpu_ms: int = 0
    peak_memory_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Exit:
    ending: Ending
    exit_code: int | None = None
    signal: int | None = None
    usage: Usage = Usage()
    #: What happened, in sentences that stand alone. One about the guest itself begins with "It".
    detail: str | None = None
    #: The guest may not be to blame: it was stopped at the host's floor of free disk, or failed below it, or the
    #: host lacked the means to launch it.
    host_fault: bool = False

    def describe(self, subject: str) -> str:
        """Say what happened to `subject`, such as "The checker".

        A caller may add advice, but should not repeat this.
        """
        text = self.detail or _WITHOUT_DETAIL[self.ending].format(exit=self)
        return subject + text.removeprefix("It") if text.startswith("It ") else text


_WITHOUT_DETAIL = {
    Ending.EXITED: "It exited with status {exit.exit_code}.",
    Ending.SIGNALED: "It was killed by signal {exit.signal}.",
    Ending.TIMEOUT: "It ran out of time.",
    Ending.OUT_OF_MEMORY: "It ran out of memory.",
    Ending.OUT_OF_DISK: "It ran out of disk.",
    Ending.LOST: "It was lost before it gave an exit status.",
    Ending.FAILED_TO_START: "It could not be started.",
    Ending.CANCELLED: "It was cancelled.",
}


def duration(seconds: float) -> str:
    """Word a time limit, for the sentence that says why something ended."""
    return "1 second" if seconds == 1 else f"{seconds:g} seconds"
