"""A step of a run: one program with streams and limits of its own, and what became of it."""

from base64 import b64decode
from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from pinfold.protocols.api.files import Content, Files
from pinfold.protocols.endings import StepEnding, Usage
from pinfold.protocols.limits import MAX_COMMAND_SECONDS
from pinfold.protocols.model import Argument, Model, Number, Reply
from pinfold.protocols.tolerance import Open

MAX_STEPS = 1000
MAX_ARGUMENTS = 4096
MAX_NAME_CHARACTERS = 200
MAX_CWD_CHARACTERS = 4000
#: The kernel takes 128 KiB for one argument, and 2 MiB for all with the environment.
MAX_LAUNCH_BYTES = 128 * 1024 - 1
TOO_LONG = f"command and env are over {MAX_LAUNCH_BYTES} bytes together; pass the data in files"
#: With less memory, the kernel may not be able to start a program at all.
MIN_STEP_MEMORY_MB = 4
#: The limit for one stream, and also for all the streams that a run keeps.
MAX_STREAM_MB = 256

Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Environment = Annotated[dict[Variable, Argument], Field(json_schema_extra={"additionalProperties": False})]
Command = Annotated[list[Argument], Field(min_length=1, max_length=MAX_ARGUMENTS)]
Seconds = Annotated[Number, Field(gt=0, le=MAX_COMMAND_SECONDS)]


def launch_bytes(command: Iterable[str], env: Mapping[str, str]) -> int:
    return sum(len(word.encode()) + 1 for word in (*command, *env, *env.values()))


class Interactor(Model):
    """A program that reads the step's stdout and writes its stdin. The step cannot reach it otherwise."""

    command: Command
    env: Environment = {}
    files: Files = Field(default=[], description="Files to put in `/interactor`, where the interactor runs.")


class Step(Model):
    command: Command
    name: Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)] | None = None
    env: Environment = Field(default={}, description="Adds to or overrides the run's variables.")
    cwd: Annotated[Argument, Field(max_length=MAX_CWD_CHARACTERS)] = Field(
        default=".", description="The working directory, relative to `/workspace`."
    )
    stdin: Content | None = None
    expect: Content | None = Field(
        default=None, description="The expected output. It is compared with stdout, token by token."
    )
    interactor: Interactor | None = None
    required: bool = Field(
        default=False, description="If true and this step does not pass, the later steps are skipped."
    )
    cpu_seconds: Seconds | None = Field(
        default=None, description="A limit on the CPU time of all the step's threads and children."
    )
    timeout_seconds: Seconds | None = Field(
        default=None, description="A limit on wall time. By default, the time that the run has left."
    )
    memory_mb: int | None = Field(
        default=None,
        ge=MIN_STEP_MEMORY_MB,
        description="A limit on memory. By default the run's, or half of that with an interactor.",
    )
    output_mb: Number = Field(
        default=16,
        gt=0,
        le=MAX_STREAM_MB,
        description="A limit on the size of stdout, and separately of stderr.",
    )


class Stream(Reply):
    text: str = Field(
        default="", description="The output decoded as UTF-8, with U+FFFD in place of invalid bytes."
    )
    size_bytes: int = 0
    truncated: bool = Field(default=False, description="True if `text` is only the beginning of the output.")
    base64: str | None = Field(default=None, description="The bytes of `text`, if they are not UTF-8.")
    kept: bool = Field(
        default=True, description="False if the run had no room left to store the whole stream."
    )

    def head(self) -> bytes:
        """The bytes of `text`."""
        return self.text.encode() if self.base64 is None else b64decode(self.base64)


class StepResult(Reply):
    name: str | None = None
    ending: Open[StepEnding]
    exit_code: int | None = None
    signal: int | None = None
    detail: str | None = None
    matched: bool | None = Field(
        default=None, description="Whether stdout matched `expect`. Null without `expect`."
    )
    usage: Usage = Usage()
    stdout: Stream = Stream()
    stderr: Stream = Stream()
    interactor: "StepResult | None" = None
    interactor_ended_first: bool | None = None

    @property
    def passed(self) -> bool:
        """Whether the step exited 0, matched any `expect`, and its interactor, if any, passed too."""
        return (
            self.ending == StepEnding.EXITED
            and self.exit_code == 0
            and self.matched is not False
            and (self.interactor is None or self.interactor.passed)
        )
