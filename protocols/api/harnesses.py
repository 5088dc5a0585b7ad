"""Harness releases, profiles and conformance."""

import json
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from pinfold.protocols.acp.pins import WORKSPACE, AnyDialect, Dialect, first
from pinfold.protocols.api.host import Signed
from pinfold.protocols.api.pages import MAX_INTEGER
from pinfold.protocols.api.runs import MAX_ARGUMENTS, Failure, ImageReference
from pinfold.protocols.model import (
    MAX_NAME_CHARACTERS,
    Argument,
    Digest,
    Model,
    Name,
    Number,
    Reply,
    Time,
    name_field,
)
from pinfold.protocols.tolerance import Open

Driver = Literal["checkfu:acp-v1@1"]
DRIVER: Driver = "checkfu:acp-v1@1"
EVIDENCE_TYPE = "pinfold.harness-conformance/1"
#: The command and the configuration share the 128 KiB that a launch may hold.
MAX_COMMAND_BYTES = 60 * 1024
MAX_CONFIGURATION_BYTES = 60 * 1024
MAX_SCHEMA_BYTES = 256 * 1024
#: The time limit for each step of a conformance.
DEFAULT_STEP_SECONDS, MAX_STEP_SECONDS = 120, 600


def _check_configuration(configuration: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if len(json.dumps(configuration, separators=(",", ":"))) > MAX_CONFIGURATION_BYTES:
        raise ValueError(f"must be at most {MAX_CONFIGURATION_BYTES} bytes; put large data in the image")
    return configuration


def _check_absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"must be an absolute path in the image, such as {WORKSPACE}")
    return path


Configuration = Annotated[dict[str, JsonValue], AfterValidator(_check_configuration)]
Version = Annotated[int, Field(ge=1, le=MAX_INTEGER)]
Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,100}$")]
#: A `[models.*]` name, or `builtin:scripted`.
RouteName = Annotated[str, name_field("._:-", MAX_NAME_CHARACTERS)]


class ReleaseContract(Model):
    """How an image is to be run."""

    entrypoint: Annotated[Argument, Field(min_length=1)]
    args: list[Argument] = Field(default=[], max_length=MAX_ARGUMENTS)
    working_directory: Annotated[Argument, Field(max_length=4096), AfterValidator(_check_absolute)] = (
        WORKSPACE
    )
    platform: Annotated[str, Field(max_length=64)] | None = Field(
        default=None, description="The image's platform. By default, the host's."
    )
    protocol: Literal["acp-v1"] = "acp-v1"
    configuration_schema: dict[str, JsonValue] | None = None
    model_wires: list[AnyDialect] = Field(default=first(Dialect), max_length=len(Dialect))
    mcp: bool = Field(default=True, description="Whether the harness may be given MCP tools.")

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if sum(len(word.encode()) + 1 for word in (self.entrypoint, *self.args)) > MAX_COMMAND_BYTES:
            raise ValueError(f"the command is over {MAX_COMMAND_BYTES} bytes; put a script in the image")
        if len(json.dumps(self.configuration_schema)) > MAX_SCHEMA_BYTES:
            raise ValueError(f"configuration_schema is over {MAX_SCHEMA_BYTES} bytes; shorten it")
        return self


class NewRelease(ReleaseContract):
    image: ImageReference


class BaseImage(Reply):
    reference: str
    digest: Digest


class Provenance(Reply):
    build_id: str
    repository: str
    commit: str
    bases: list[BaseImage] = Field(default=[])


class Contract(Reply):
    """What a release promises: an image, and how to run it."""

    image: str
    runtime_digest: Digest
    entrypoint: str
    args: list[str]
    working_directory: str
    platform: str
    protocol: str
    configuration_schema: dict[str, JsonValue] | None
    model_wires: list[Open[Dialect]]
    # Left out when empty, so that a release which is registered again keeps its fingerprint.
    later_model_wires: list[Open[AnyDialect]] = Field(
        default=[],
        exclude_if=lambda wires: not wires,
        description="Newer dialects, which `model_wires` cannot name.",
    )
    mcp: bool

    @property
    def dialects(self) -> list[Dialect]:
        return [*self.model_wires, *self.later_model_wires]


class Release(Contract):
    id: str
    provenance: Provenance | None = None
    created_at: Time


class NewProfile(Model):
    name: Name
    release: Id
    driver: Driver = DRIVER
    configuration: Configuration = Field(default={})


class ProfilePatch(Model):
    """A change to a profile. Fields that are left out stay as they are."""

    expected_version: Version
    release: Id | None = None
    driver: Driver | None = None
    configuration: Configuration | None = None


class Revision(Reply):
    version: int
    release: str
    driver: str
    configuration: dict[str, JsonValue]
    revised_at: Time
    verified: bool = False
    conformance: str | None = Field(
        default=None, description="The id of the last conformance that this exact version passed."
    )
    declared: list[str] = Field(default=[])
    realized: list[str] = Field(default=[])


class Profile(Revision):
    """A stable name, with one of its revisions: the newest, unless another was asked for."""

    id: str
    name: str
    created_at: Time


class VersionQuery(Model):
    version: Version | None = Field(
        default=None, description="The profile's version. By default, the newest."
    )


class NewConformance(Model):
    profile: Id | None = None
    version: Version | None = Field(
        default=None, description="The version to test. By default, the profile's newest."
    )
    trial: NewRelease | None = Field(default=None, description="A release to try without registering it.")
    name: Name | None = Field(default=None, description="What the evidence calls the trial.")
    configuration: Configuration | None = Field(
        default=None, description="The configuration to run `trial` with."
    )
    shape: Name | None = None
    model: RouteName | None = Field(
        default=None, description="The model route to test with. By default, the scripted model."
    )
    timeout_seconds: Number = Field(
        default=DEFAULT_STEP_SECONDS, gt=0, le=MAX_STEP_SECONDS, description="The time limit for each step."
    )

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if (self.profile is None) == (self.trial is None):
            raise ValueError("give exactly one of profile and trial")
        if self.trial is None and (self.configuration is not None or self.name is not None):
            raise ValueError("a profile has its own name and configuration; leave those out")
        if self.trial is not None and self.version is not None:
            raise ValueError("a trial has no version; leave it out")
        return self


class Rule(Reply):
    name: str
    passed: bool
    detail: str | None = None


class Capability(Reply):
    name: str
    declared: bool
    realized: bool
    detail: str | None = None


class Subject(Reply):
    """Exactly what was tested."""

    tenant: str
    name: str | None = None
    profile: str | None = None
    version: int | None = None
    release: str | None = None
    contract: Contract
    driver: str = DRIVER
    configuration: dict[str, JsonValue]
    shape: str
    model: str


class Findings(Reply):
    """The payload of signed evidence."""

    conformance: str
    subject: Subject
    passed: bool
    rules: list[Rule]
    capabilities: list[Capability]
    posture: dict[str, JsonValue] = Field(
        description="How the sandbox was confined, as the kernel reported it from outside."
    )
    session: str = Field(description="The id of the session whose events are the transcript.")
    stderr: str = Field(description="The end of the harness's stderr, if it failed.")
    issued_at: Time


class Conformance(Reply):
    id: str
    state: Open[Literal["running", "passed", "failed", "error"]]
    subject: Subject
    created_at: Time
    finished_at: Time | None = None
    error: Failure | None = Field(
        default=None, description="Set if Pinfold, and not the harness, was at fault."
    )
    findings: Findings | None = None
    evidence: Signed | None = None
