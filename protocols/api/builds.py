"""The requests and replies for builds."""

import posixpath
from enum import StrEnum
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from pinfold.protocols.api.harnesses import BaseImage, ReleaseContract
from pinfold.protocols.api.runs import Failure, Variable
from pinfold.protocols.builds.git import check_ref, check_url
from pinfold.protocols.model import MAX_FILENAME_BYTES, Argument, Digest, Model, Name, Number, Reply, Time
from pinfold.protocols.tolerance import Open

MAX_PATH_LENGTH = 1024
MAX_BUILD_ARGUMENTS = 256
MAX_BUILD_ARGUMENT_BYTES = 64 * 1024
MAX_BUILD_SECRETS = 32


def _check_path(path: str) -> str:
    plain = posixpath.normpath(path)
    if plain.startswith("/") or plain.split("/")[0] == "..":
        raise ValueError("leaves the source; give a path relative to its top folder")
    if any(len(name.encode()) > MAX_FILENAME_BYTES for name in plain.split("/")):
        raise ValueError(f"has a name of more than {MAX_FILENAME_BYTES} bytes, which no file can have")
    return plain


RepositoryUrl = Annotated[str, AfterValidator(check_url)]
Ref = Annotated[str, AfterValidator(check_ref)]
SourcePath = Annotated[Argument, Field(max_length=MAX_PATH_LENGTH), AfterValidator(_check_path)]


class Recipe(Model):
    """How to build, whatever the source."""

    context: SourcePath = Field(default=".", description="The source's folder to use as the build context.")
    dockerfile: SourcePath | None = Field(
        default=None,
        description="The Dockerfile's path in the source. By default, the context's `Dockerfile` or "
        "`Containerfile`.",
    )
    target: Name | None = Field(default=None, description="The stage to stop at.")
    build_args: dict[Variable, Argument] = Field(
        default={}, max_length=MAX_BUILD_ARGUMENTS, json_schema_extra={"additionalProperties": False}
    )
    secrets: dict[Name, Name] = Field(
        default={},
        max_length=MAX_BUILD_SECRETS,
        json_schema_extra={"additionalProperties": False},
        description="For each id in a `RUN --mount=type=secret,id=…`, the name of one of the tenant's secrets.",
    )
    submodules: bool = False
    no_cache: bool = Field(default=False, description="Throw the tenant's layer cache away first.")
    pool: Name | None = Field(
        default=None, description="The pool to build in. By default, any that takes the tenant's builds."
    )
    shape: Name | None = None
    timeout_seconds: Number | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _arguments_fit(self) -> Self:
        if sum(len(f"{k}={v}".encode()) for k, v in self.build_args.items()) > MAX_BUILD_ARGUMENT_BYTES:
            raise ValueError(f"build_args are over {MAX_BUILD_ARGUMENT_BYTES} bytes; put the data in a file")
        return self


class NewBuild(Recipe):
    repository: RepositoryUrl | None = None
    ref: Ref = "HEAD"
    folder: Digest | None = Field(default=None, description="A tar or tar.gz from `POST /v1/blobs`.")
    name: Annotated[str, Field(max_length=255)] | None = Field(
        default=None,
        description="The image's `NAME[:TAG]`, which commands may then use. By default, it is named after the"
        " repository.",
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.repository is None) == (self.folder is None):
            raise ValueError("a build needs exactly one of repository and folder")
        return self


class NewHarnessBuild(Recipe, ReleaseContract):
    repository: RepositoryUrl
    ref: Ref = "HEAD"


class BuildState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class BuildFailure(Failure):
    step: str | None = Field(default=None, description="The Dockerfile's step, if one had begun.")
    output: str = Field(default="", description="The end of that step's output.")


class Build(Reply):
    id: str
    state: Open[BuildState]
    repository: str | None = None
    commit: str | None = None
    folder: Digest | None = None
    pool: str | None = None
    shape: str
    created_at: Time
    finished_at: Time | None = None
    waiting_for: Failure | None = None
    failure: BuildFailure | None = None
    image: str | None = None
    runtime_digest: Digest | None = None
    bases: list[BaseImage] = []
    release: str | None = Field(
        default=None,
        description="The release that a harness build produced. It may be one that already existed.",
    )
