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
    #: Why, in a sentence, where the ending alone does not say.
    detail: str | None = None
    #: The guest may not be to blame: it was stopped at the host's floor of free disk, or failed below it, or the
    #: host lacked the means to launch it.
    host_fault: bool = False
