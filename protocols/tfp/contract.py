"""`verifier-contract.json`: what is asked of a submission, and which stages judge it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from pinfold.protocols.api.runs import MediaType, ResultKind
from pinfold.protocols.limits import Limits
from pinfold.protocols.model import Digest, Filename, Model, Name, Number, check_filename
from pinfold.protocols.tfp.builtins import PREFIX
from pinfold.protocols.tfp.manifest import InputFile, StageKind
from pinfold.protocols.tolerance import Open

FILENAME = "verifier-contract.json"

MAX_STAGES = 32
MAX_SLOTS = 64
MAX_FIXTURES = 1000
MAX_TEXT_CHARACTERS = 200_000


def check_path(path: str) -> str:
    if "\\" in path:
        raise ValueError("must separate folders with /, also on Windows")
    steps = PurePosixPath(path).parts
    if not steps or path.startswith("/") or ".." in steps:
        raise ValueError("must be a path inside the package, such as fixtures/good.json")
    for step in steps:
        check_filename(step)
    return path


PackagePath = Annotated[str, AfterValidator(check_path)]
Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]


class PackageFile(Model):
    content_hash: Digest
    size_bytes: int


#: A package's files, by the paths that its contract gives.
Files = Mapping[str, PackageFile]


class RequiredArtifact(Model):
    role: Filename
    description: Text | None = None
    media_type: MediaType | None = None


class Requirements(Model):
    required_artifacts: tuple[RequiredArtifact, ...] = Field(default=(), max_length=MAX_SLOTS)


class Slot(Model):
    key: Filename
    file: PackagePath
    sealed: bool = False
    description: Text | None = None
    media_type: MediaType | None = None


class Stage(Model):
    key: Name
    kind: StageKind = StageKind.SANDBOX
    description: Text | None = None
    implementation: str | None = None
    limits: Limits = Field(default_factory=Limits)
    result_kind: ResultKind | None = None
    #: If this is left out, every slot is selected. Only a contract without sealed slots may leave it out.
    reference_input_slots: tuple[Filename, ...] | None = None
    evidence_schema: dict[str, Any] | bool | None = None


class Expected(Model):
    result: Open[Literal["verified", "refuted", "inconclusive"]]
    score: Number | None = None
    tolerance: Number | None = Field(default=None, ge=0)


class Fixture(Model):
    name: str = Field(min_length=1, max_length=200)
    stage_key: Name
    artifacts: dict[Filename, PackagePath] = {}
    #: Files that stand in for the contract's own in this one case.
    reference: dict[Filename, PackagePath] = {}
    summary_md: Text | None = None
    expected: Expected


class Contract(Model):
    name: Name
    description: Text | None = None
    result_kind: ResultKind = ResultKind.PASS_FAIL
    submission_requirements: Requirements = Field(default_factory=Requirements)
    reference_inputs: tuple[Slot, ...] = Field(default=(), max_length=MAX_SLOTS)
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=MAX_STAGES)
    conformance_fixtures: tuple[Fixture, ...] = Field(default=(), max_length=MAX_FIXTURES)

    @property
    def roles(self) -> list[str]:
        return [artifact.role for artifact in self.submission_requirements.required_artifacts]

    @property
    def sandbox_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.kind is StageKind.SANDBOX]

    def stage(self, key: str) -> Stage:
        return next(stage for stage in self.stages if stage.key == key)

    def fixtures(self, stage: Stage) -> list[Fixture]:
        return [fixture for fixture in self.conformance_fixtures if fixture.stage_key == stage.key]

    def kind_of(self, stage: Stage) -> ResultKind:
        return stage.result_kind or self.result_kind

    def selected(self, stage: Stage) -> list[Slot]:
        if stage.kind is not StageKind.SANDBOX:
            return []
        if stage.reference_input_slots is None:
            return [slot for slot in self.reference_inputs if not slot.sealed]
        return [slot for slot in self.reference_inputs if slot.key in stage.reference_input_slots]

    def is_sealed(self, stage: Stage) -> bool:
        return any(slot.sealed for slot in self.selected(stage))

    def public_paths(self) -> set[str]:
        """The files that hold no label. A fixture of a sealed stage may be a copy of the labels."""
        paths = {slot.file for slot in self.reference_inputs if not slot.sealed}
        paths |= {stage.implementation or "" for stage in self.sandbox_stages}
        for fixture in self.conformance_fixtures:
            if not self.is_sealed(self.stage(fixture.stage_key)):
                paths |= {*fixture.artifacts.values(), *fixture.reference.values()}
        return paths


def is_script(implementation: str) -> bool:
    return implementation.endswith(".py") and not implementation.startswith(PREFIX)


def is_image(implementation: str) -> bool:
    return not implementation.endswith(".py") and not implementation.startswith(PREFIX)


def input_file(key: str, path: str, files: Files, media_type: str | None = None) -> InputFile:
    return InputFile(key=key, filename=PurePosixPath(path).name, media_type=media_type, **dict(files[path]))


def contract_hash(contract: Contract, files: Files) -> str:
    """Hash what a contract asks of a submission. A stage's `implementation` and `limits` are left out."""
    # Defaults are left out too, so that spelling one, or adding a field to the format, changes no hash.
    document = contract.model_dump(
        mode="json", exclude_defaults=True, exclude={"stages": {"__all__": {"implementation", "limits"}}}
    )
    paths = [slot.file for slot in contract.reference_inputs]
    for fixture in contract.conformance_fixtures:
        paths += [*fixture.artifacts.values(), *fixture.reference.values()]
    content = [document, {path: files[path].content_hash for path in paths}]
    return "sha256:" + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
