"""The requests and replies for runs."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from pinfold.protocols.api.files import MAX_FILES as MAX_FILES
from pinfold.protocols.api.files import Content, Files, NamedFile
from pinfold.protocols.api.labels import Labels, Selectors
from pinfold.protocols.api.pages import Moment, PageQuery
from pinfold.protocols.api.steps import MAX_ARGUMENTS as MAX_ARGUMENTS
from pinfold.protocols.api.steps import MAX_LAUNCH_BYTES as MAX_LAUNCH_BYTES
from pinfold.protocols.api.steps import (
    MAX_STEPS,
    TOO_LONG,
    Command,
    Environment,
    Step,
    StepResult,
    launch_bytes,
)
from pinfold.protocols.api.steps import Variable as Variable
from pinfold.protocols.api.tenants import Opener, Person
from pinfold.protocols.endings import Ending, Usage
from pinfold.protocols.limits import AnyLimits, CommandLimits, Kind, Limits
from pinfold.protocols.model import Digest, Filename, Model, Name, Number, RelativePath, Reply, Time
from pinfold.protocols.placement import LOCAL
from pinfold.protocols.tolerance import Open

PROTOCOL = "tfp.sandbox-harness/v0.1"
DEFAULT_IMAGE = "builtin:python"
MAX_OUTPUT_PATTERNS = 100
MAX_RETRIES = 5
MAX_BATCH = 1000
MAX_PRIORITY = 1000
MAX_SEARCH_CHARACTERS = 1000

ImageReference = Annotated[str, Field(min_length=1, max_length=1024)]
MediaType = Annotated[str, Field(min_length=1, max_length=255)]


def _check_distinct(field: str, what: str, names: list[str]) -> None:
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{field} has the {what} {twice!r} twice; give each its own")


class _Request(Model):
    limits: Limits = Limits()
    priority: int = Field(
        default=0,
        ge=-MAX_PRIORITY,
        le=MAX_PRIORITY,
        description="Among the tenant's runs, a higher priority starts first.",
    )
    pool: Name | None = None
    labels: Labels = Field(default={}, description="Your own keys and values, to find or cancel the run by.")


class CommandRequest(_Request):
    kind: Literal["command"] = "command"
    limits: AnyLimits = CommandLimits()
    image: ImageReference = DEFAULT_IMAGE
    command: Command | None = Field(
        default=None, description="The program and its arguments. By default, the image's own command."
    )
    steps: list[Step] | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_STEPS,
        description="Several programs to run in turn, in place of `command`.",
    )
    env: Environment = {}
    stdin: Content | None = None
    workspace: Content | None = Field(default=None, description="A tar, to unpack in `/workspace`.")
    files: Files = Field(
        default=[], description="Files to put in `/workspace`. They replace the tar's files of the same name."
    )
    outputs: list[RelativePath] = Field(
        default=[], max_length=MAX_OUTPUT_PATTERNS, description="Patterns of files to keep as evidence."
    )
    retries: int = Field(default=0, ge=0, le=MAX_RETRIES, description="New attempts to make if one is lost.")

    @model_validator(mode="after")
    def _launchable(self) -> Self:
        if launch_bytes(self.command or (), self.env) > MAX_LAUNCH_BYTES:
            raise ValueError(TOO_LONG)
        return self


class ResultKind(StrEnum):
    PASS_FAIL = "pass_fail"
    SCORE = "score"


class Artifact(NamedFile):
    role: Filename
    media_type: MediaType | None = None


class ReferenceInput(NamedFile):
    key: Filename
    media_type: MediaType | None = None


class CheckRequest(_Request):
    kind: Literal["check"] = "check"
    script: str | None = Field(default=None, description="Python source, run on `builtin:python`.")
    implementation: ImageReference | None = Field(
        default=None, description="A pinned image or a `tfp-builtin/…` name."
    )
    artifacts: list[Artifact] = Field(default=[], max_length=MAX_FILES)
    reference: list[ReferenceInput] = Field(default=[], max_length=MAX_FILES)
    summary_md: str | None = None
    result_kind: ResultKind = ResultKind.PASS_FAIL
    evidence_schema: dict[str, JsonValue] | bool | None = None

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        if (self.script is None) == (self.implementation is None):
            raise ValueError("a check needs exactly one of script and implementation")
        _check_distinct("artifacts", "role", [artifact.role for artifact in self.artifacts])
        _check_distinct("reference", "key", [reference.key for reference in self.reference])
        return self


RunRequest = Annotated[CommandRequest | CheckRequest, Field(discriminator="kind")]


class BatchRequest(Model):
    runs: list[RunRequest] = Field(min_length=1, max_length=MAX_BATCH)


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"


class Result(StrEnum):
    VERIFIED = "verified"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"


class Verdict(Reply):
    result: Open[Result]
    reason: str | None = None
    score: float | None = None
    findings: list[Any] = []


class Evidence(Reply):
    path: str
    content_hash: Digest
    size_bytes: int


class MissingOutput(Reply):
    path: str = Field(description="The file, or the pattern that found none.")
    code: str = Field(description="`not_found`, `not_a_file`, `bad_name`, `too_large` or `too_many`.")
    detail: str


class Outcome(Reply):
    protocol: str = PROTOCOL
    ending: Open[Ending]
    exit_code: int | None = None
    signal: int | None = None
    detail: str | None = None
    log_truncated: bool = False
    usage: Usage


class AttemptSummary(Reply):
    id: str
    leased_at: Time
    released_at: Time | None = None
    ending: Open[Ending] | None = None
    worker: str = Field(default=LOCAL, description="The worker's name. `local` is the daemon's own host.")


class Resources(Reply):
    """The run's limits: those of its shape, or exactly those that it asked for."""

    vcpu: Number
    memory_mb: int
    disk_mb: int
    pids: int


class Failure(Reply):
    """Why something waits, or why it did not succeed."""

    code: str
    detail: str


class Run(Reply):
    id: str
    kind: Open[Kind]
    state: Open[RunState]
    image: str
    runtime_digest: Digest
    command: list[str] | None = Field(
        default=None, description="The command that was given, or the first step's."
    )
    labels: dict[str, str] = {}
    opened_by: Opener | None = Field(
        default=None, description="Who opened the run. Null if an older release did not record it."
    )
    shape: str
    resources: Resources
    timeout_seconds: Number | None = Field(
        default=None, description="The time limit, if the run is a command or a check."
    )
    priority: int = 0
    pool: str | None = None
    job: str | None = Field(
        default=None, description="The verification, conformance, gate or build it is part of."
    )
    step: str | None = None
    sandbox: str | None = Field(
        default=None,
        description="The kept sandbox whose lease this run holds, if any. `kind` is then `session`.",
    )
    created_at: Time
    finished_at: Time | None = None
    waiting_for: Failure | None = None
    sealed: bool = Field(
        default=False,
        description="If true, only the result and score are shown until the labels are released.",
    )
    attempts: list[AttemptSummary] = []
    outcome: Outcome | None = None
    verdict: Verdict | None = None
    evidence: list[Evidence] = []
    missing_outputs: list[MissingOutput] = []
    steps: list[StepResult] = Field(
        default=[], description="Each step's result, once the run has finished. Empty if no step could run."
    )


class Batch(Reply):
    runs: list[Run]


def _check_shown(kind: Kind) -> Kind:
    if kind.shown is not kind:
        raise ValueError(f"a {kind}'s runs have the kind {kind.shown}; ask for that")
    return kind


class RunQuery(PageQuery):
    kind: Annotated[Kind, AfterValidator(_check_shown)] | None = None
    state: RunState | None = None
    job: Annotated[str, Field(max_length=100)] | None = None
    label: Selectors = Field(
        default=[],
        description="Filter by a label, as `KEY=VALUE`. If it is repeated, a run must have every label.",
    )
    person: Person | None = Field(default=None, description="Only runs that this person opened.")
    ending: Ending | None = Field(
        default=None,
        description="Only runs with this ending. A sealed run has none until the labels are released.",
    )
    result: Literal["passed", "failed", "verified", "refuted", "inconclusive", "error"] | None = Field(
        default=None, description="A run has passed if it is verified or, with no verdict, exited 0."
    )
    search: Annotated[str, Field(max_length=MAX_SEARCH_CHARACTERS)] | None = Field(
        default=None,
        description="Text to find in a command, label, image or id. This filter and `result` look only at the"
        " newest 10,000 runs.",
    )
    since: Moment | None = Field(default=None, description="Created at this time or later.")
    until: Moment | None = Field(default=None, description="Created before this time.")


class CancelRequest(Model):
    labels: Labels = Field(min_length=1, description="Cancel the runs that have all of these labels.")


class Cancelled(Reply):
    count: int = Field(description="How many runs had the labels and were not finished.")
