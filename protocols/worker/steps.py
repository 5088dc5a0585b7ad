"""Programs that a worker runs in turn in one sandbox, and what it reports of each.

A `Plan` is spawned like a process, in a sandbox with the profile `STEPS` or `DEV`. The worker takes it to its end
by itself. That process's output is one `StepResult` for each step, as JSON lines, and its ending is the plan's.
"""

from msgspec import Struct

from pinfold.protocols.endings import StepEnding, Usage
from pinfold.protocols.worker.specs import Scratch, StoredBlob

#: Where the worker keeps the streams that are too long for a result.
STREAMS = Scratch("/streams", writable=False, hidden=True)
INTERACTOR_FOLDER = "/interactor"


def interactor_user(user: int) -> int:
    """Neither root nor the sandbox's `user`."""
    return 65531 if user != 65531 else 65530


def interactor_mount(user: int) -> Scratch:
    """A sandbox needs it if any step has an interactor."""
    return Scratch(INTERACTOR_FOLDER, owner=interactor_user(user), mode=0o700)


def stream_name(index: int, stream: str, *, of_interactor: bool) -> str:
    """Of its file in `STREAMS`."""
    return f"{index}.interactor.{stream}" if of_interactor else f"{index}.{stream}"


class Interactor(Struct, frozen=True):
    argv: tuple[str, ...]
    env: dict[str, str]
    #: Keys of `Plan.inputs`, by path. They are in its folder for as long as its step runs.
    files: dict[str, str]


class Step(Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: str
    #: An interactor gets what this leaves of the sandbox's.
    memory_mb: int
    #: Of each stream.
    output_bytes: int
    env: dict[str, str] = {}
    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    #: Keys of `Plan.inputs`.
    stdin: str | None = None
    expect: str | None = None
    interactor: Interactor | None = None
    #: Unless it passes, the steps after it are skipped.
    required: bool = False
    #: For the profile DEV, where what a step leaves running lives on, unless a limit ended the step.
    user: str | None = None


class Plan(Struct, frozen=True, tag=True):
    steps: tuple[Step, ...]
    inputs: dict[str, bytes | StoredBlob]
    #: Under each step's own, but not an interactor's.
    env: dict[str, str]
    #: For all the steps together.
    wall_seconds: float
    #: How much of each stream is in its result.
    head_bytes: int
    #: How much `STREAMS` may hold in the end.
    kept_bytes: int


class Captured(Struct, frozen=True):
    head: bytes = b""
    size: int = 0
    #: All of it is in `STREAMS`. Not so if `head` is all, or if there was no room.
    in_file: bool = False


class StepResult(Struct, frozen=True):
    ending: StepEnding
    exit_code: int | None = None
    signal: int | None = None
    detail: str | None = None
    usage: Usage = Usage()
    stdout: Captured = Captured()
    stderr: Captured = Captured()
    matched: bool | None = None
    interactor: "StepResult | None" = None
    interactor_ended_first: bool | None = None

    @property
    def passed(self) -> bool:
        return (
            self.ending is StepEnding.EXITED
            and self.exit_code == 0
            and self.matched is not False
            and (self.interactor is None or self.interactor.passed)
        )
