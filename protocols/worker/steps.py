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
    """Return a user id for an interactor that is neither root nor the sandbox's `user`."""
    return 65531 if user != 65531 else 65530


def interactor_mount(user: int) -> Scratch:
    """Return the interactor's folder, which a sandbox must mount if any step has an interactor."""
    return Scratch(INTERACTOR_FOLDER, owner=interactor_user(user), mode=0o700)


def stream_name(index: int, stream: str, *, of_interactor: bool) -> str:
    """Return the name of a stream's file in `STREAMS`."""
    return f"{index}.interactor.{stream}" if of_interactor else f"{index}.{stream}"


class Interactor(Struct, frozen=True):
    argv: tuple[str, ...]
    env: dict[str, str]
    #: Maps each path to a key of `Plan.inputs`. The files are in the interactor's folder while its step runs.
    files: dict[str, str]


class Step(Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: str
    #: An interactor gets the rest of the sandbox's memory.
    memory_mb: int
    #: The limit on each stream.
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
    #: Each step's own variables override these. An interactor does not get them.
    env: dict[str, str]
    #: The time limit for all the steps together.
    wall_seconds: float
    #: How much of each stream is in its result.
    head_bytes: int
    #: How much `STREAMS` may hold in the end.
    kept_bytes: int


class Captured(Struct, frozen=True):
    head: bytes = b""
    size: int = 0
    #: True if the whole stream is in `STREAMS`. False if `head` is all of it, or if there was no room.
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
