"""Kept sandboxes: their life, their processes and their files."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from pinfold.protocols.addresses import Endpoint
from pinfold.protocols.api.files import Content
from pinfold.protocols.api.labels import Labels, Selectors
from pinfold.protocols.api.pages import MAX_WAIT_SECONDS, PageQuery, WaitQuery
from pinfold.protocols.api.runs import DEFAULT_IMAGE, Failure, ImageReference, Resources
from pinfold.protocols.api.steps import Command, Environment, Step, Variable
from pinfold.protocols.api.tenants import Opener, Person
from pinfold.protocols.endings import Ending, Usage
from pinfold.protocols.limits import MAX_ASKED_DISK_MB, MAX_ASKED_MEMORY_MB, MAX_ASKED_VCPU
from pinfold.protocols.model import Argument, Digest, Model, Name, Number, Reply, Time
from pinfold.protocols.tolerance import Open

MAX_SECONDS = 30 * 86400
MAX_SECRETS = 32
MAX_PATH_BYTES = 4000
MAX_LISTED = 10_000
MAX_DEPTH = 128
MAX_EGRESS = 256
MAX_TERMINAL_SIDE = 10_000


def _check_path(path: str) -> str:
    if len(path.encode()) > MAX_PATH_BYTES:
        raise ValueError(f"must be at most {MAX_PATH_BYTES} bytes in UTF-8")
    return path


Seconds = Annotated[Number, Field(gt=0, le=MAX_SECONDS)]
UserName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]{0,31}$")]
#: A user's name or id, optionally followed by `:group`.
User = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,31})?$")
]
#: A path that is absolute, or relative to `/workspace`. `~` is the user's home.
GuestPath = Annotated[Argument, Field(min_length=1), AfterValidator(_check_path)]
Action = Literal["pause", "remove"]


class SandboxLimits(Model):
    vcpu: Number = Field(
        default=1,
        gt=0,
        le=MAX_ASKED_VCPU,
        description="The most CPU that the sandbox may use. It is not reserved.",
    )
    memory_mb: int = Field(default=1024, gt=0, le=MAX_ASKED_MEMORY_MB)
    disk_mb: int = Field(default=2048, gt=0, le=MAX_ASKED_DISK_MB)
    timeout_seconds: Seconds | None = Field(
        default=None, description="The sandbox expires this long from now."
    )
    exact: bool | None = Field(
        default=None,
        description="Use exactly these limits, not a shape's. By default, true if the operator allows it.",
    )


class NewSandbox(Model):
    image: ImageReference = DEFAULT_IMAGE
    limits: SandboxLimits = SandboxLimits()
    user: UserName | None = Field(
        default=None,
        description="The sandbox's user, which is created if the image lacks it. By default the image's "
        "`USER`, or root.",
    )
    env: Environment = {}
    secrets: dict[Variable, Name] = Field(
        default={},
        max_length=MAX_SECRETS,
        json_schema_extra={"additionalProperties": False},
        description="Maps each environment variable to the name of the secret to put in it.",
    )
    egress: list[Endpoint] | None = Field(
        default=None,
        max_length=MAX_EGRESS,
        description="The hosts that the sandbox may reach, out of those that the operator allows. By default,"
        " all of those.",
    )
    workspace: Content | None = Field(default=None, description="A tar, to unpack in `/workspace`.")
    labels: Labels = {}
    idle_seconds: Seconds = 900
    on_idle: Action = "pause"
    on_timeout: Action = "remove"
    pool: Name | None = None


class SandboxChange(Model):
    timeout_seconds: Seconds | None = Field(
        default=None, description="The sandbox expires this long from now. Null means never."
    )
    idle_seconds: Seconds = 900


class SandboxState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


class Sandbox(Reply):
    id: str
    state: Open[SandboxState]
    reason: Failure | None = Field(default=None, description="Why it is paused or ended.")
    waiting_for: Failure | None = None
    image: str
    runtime_digest: Digest
    resources: Resources
    user: str | None = None
    labels: dict[str, str] = {}
    opened_by: Opener | None = Field(
        default=None, description="Who opened the sandbox. Null if an older release did not record it."
    )
    secrets: dict[str, str] = {}
    idle_seconds: Number
    on_idle: Open[Action]
    on_timeout: Open[Action]
    run: str = Field(description="The run that holds, or last held, its lease.")
    saved_bytes: int = Field(default=0, description="The size of its saved files at the last pause.")
    created_at: Time
    expires_at: Time | None = None


class SandboxQuery(PageQuery):
    state: SandboxState | None = None
    person: Person | None = Field(default=None, description="Only sandboxes that this person opened.")
    label: Selectors = Field(
        default=[],
        description="Filter by a label, as `KEY=VALUE`. If it is repeated, a sandbox must have every label.",
    )


class SettleQuery(WaitQuery):
    wait: float = Field(
        default=600,
        ge=0,
        le=MAX_WAIT_SECONDS,
        description="Wait up to this many seconds for the change to finish before replying.",
    )


class NewSnapshot(Model):
    name: Annotated[str, Field(min_length=1, max_length=255)] = Field(description="NAME or NAME:TAG.")


class Snapshot(Reply):
    image: str


class Exec(Step):
    """A command to run in a sandbox. It has a step's fields, except `interactor` and `required`.

    Its time limit is 120 seconds by default, and an hour at most.
    """

    user: User | None = None


class TerminalSize(Model):
    columns: int = Field(default=80, ge=1, le=MAX_TERMINAL_SIDE)
    rows: int = Field(default=24, ge=1, le=MAX_TERMINAL_SIDE)


class NewProcess(Model):
    command: Command
    name: Annotated[str, Field(max_length=200)] | None = None
    env: Environment = {}
    cwd: GuestPath = "."
    user: User | None = None
    stdin: bool = Field(
        default=False, description="Keep the process's stdin open for input. Otherwise its stdin is empty."
    )
    terminal: TerminalSize | None = None
    timeout_seconds: Seconds | None = None


class ProcessEnd(Reply):
    ending: Open[Ending]
    exit_code: int | None = None
    signal: int | None = None
    detail: str | None = None
    usage: Usage = Usage()


class Process(Reply):
    id: str
    pid: int = Field(description="The process id inside the sandbox. 0 if it never started.")
    command: list[str] = Field(description="The command, cut to its first 4,096 characters.")
    name: str | None = None
    cwd: str
    user: str | None = None
    terminal: bool = False
    output_bytes: int = Field(
        default=0, description="The bytes of output so far. Pass this as `after` to follow only new output."
    )
    outcome: ProcessEnd | None = None


class InputQuery(Model):
    close: bool = Field(
        default=False, description="Close the process's stdin afterwards. A terminal is sent Ctrl-D."
    )


class Signal(Model):
    signal: int = Field(
        default=15,
        ge=1,
        le=64,
        description="The signal to send to the process's group. 9 kills everything that the process started.",
    )


class Done(Reply):
    """An empty reply, which means that the request succeeded."""


class NewConnection(Model):
    port: int = Field(ge=1, le=65535)


class Connection(Reply):
    id: str


class FileQuery(Model):
    path: GuestPath
    user: User | None = None


class ListQuery(FileQuery):
    depth: int = Field(default=1, ge=1, le=MAX_DEPTH)


class WatchQuery(ListQuery):
    after: int = Field(
        default=0,
        ge=0,
        le=2**53,
        description="Sets only where the events' ids start. Past events are not kept.",
    )


class Move(FileQuery):
    to: GuestPath


FileKind = Literal["file", "folder", "link", "other"]


class FileEntry(Reply):
    path: str
    kind: Open[FileKind]
    size_bytes: int
    mode: int = Field(description="The file's permission bits.")
    owner: str
    group: str
    modified_at: Time
    target: str | None = Field(default=None, description="For a symbolic link, the path that it points to.")
    target_kind: Open[FileKind] | None = Field(
        default=None, description="For a symbolic link, the kind of its target. Null if the link is broken."
    )


class FileList(Reply):
    items: list[FileEntry]
    truncated: bool = False


class FileChange(Reply):
    path: str
    change: Open[Literal["created", "written", "changed", "removed", "moved_away"]]
