"""Contracts, their Implementations and participants, and the verifications of submissions."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from pinfold.protocols.api.files import Content
from pinfold.protocols.api.pages import PageQuery
from pinfold.protocols.api.runs import Artifact, Evidence, Result, ResultKind
from pinfold.protocols.api.tenants import TokenLifetime
from pinfold.protocols.limits import Limits
from pinfold.protocols.model import Digest, Model, Name, Reply, Time
from pinfold.protocols.tfp.contract import MAX_SLOTS, Expected, Text
from pinfold.protocols.tfp.manifest import StageKind
from pinfold.protocols.tfp.verdicts import MAX_FINDINGS, MAX_REASON_CHARACTERS
from pinfold.protocols.tolerance import Open

MAX_PACKAGE_FILES = 10_000
DEFAULT_SUBMISSIONS, MAX_SUBMISSIONS = 10, 1_000_000

Identifier = Annotated[str, Field(max_length=100)]


class PackageRequest(Model):
    contract: dict[str, JsonValue] = Field(description="The content of `verifier-contract.json`.")
    files: dict[str, Content] = Field(
        default={},
        max_length=MAX_PACKAGE_FILES,
        description="The package's files, keyed by the paths that the contract gives.",
    )


class TrialRequest(PackageRequest):
    reveal: bool = Field(
        default=False, description="Seal nothing, so that the tenant's readers see what sealed stages print."
    )


class ConformanceState(StrEnum):
    PENDING = "pending"
    PASSED = "passed"
    FAILED = "failed"


class FixtureResult(Reply):
    name: str
    stage_key: str
    run_id: str
    expected: Expected
    result: Open[Result] | None
    score: float | None = None
    agreed: bool
    reason: str | None = Field(default=None, description="Withheld while the stage is sealed.")


class Conformance(Reply):
    """One run of every fixture. Once it is finished it never changes."""

    id: str
    state: Open[ConformanceState]
    state_reason: str | None = None
    created_at: Time
    finished_at: Time | None = None
    fixtures: list[FixtureResult] = []


class ImplementationState(StrEnum):
    PROVISIONING = "provisioning"
    PROVISIONING_FAILED = "provisioning_failed"
    PENDING = "conformance_pending"
    PASSED = "conformance_passed"
    FAILED = "conformance_failed"


class Implementation(Reply):
    id: str
    contract_id: str
    contract_name: str
    revision_id: str
    stage_key: str
    version: int
    implementation: str = Field(description="The checker's reference, as the contract's author wrote it.")
    script_hash: Digest | None = None
    runtime_digest: Digest
    limits: Limits
    state: Open[ImplementationState]
    state_reason: str | None = None
    current: bool = Field(
        description="True for the highest version of its revision that passed and is not yanked."
    )
    created_at: Time
    yanked_at: Time | None = None
    conformance: list[Conformance] = Field(description="Newest first.")


class ImplementationQuery(PageQuery):
    contract: Identifier | None = Field(default=None, description="The contract's name or id.")
    image: Annotated[str, Field(max_length=1024)] | None = Field(
        default=None, description="A pinned reference, its digest, or a runtime digest."
    )


class StageSummary(Reply):
    key: str
    kind: Open[StageKind]
    result_kind: Open[ResultKind]
    description: str | None = None
    sealed: bool


class Brief(Reply):
    """What a participant may know of a contract."""

    id: str
    name: str
    description: str | None = None
    revision_id: str
    revision: int
    result_kind: Open[ResultKind]
    roles: list[str]
    stages: list[StageSummary]
    labels_released_at: Time | None = None


class ContractSummary(Brief):
    contract_hash: Digest
    created_at: Time


class ContractView(ContractSummary):
    """A contract at its newest revision."""

    implementations: list[Implementation]


class ParticipantRequest(Model):
    name: Name
    max_submissions: int = Field(default=DEFAULT_SUBMISSIONS, ge=1, le=MAX_SUBMISSIONS)
    expires_in_seconds: TokenLifetime | None = None


class Participant(Reply):
    id: str
    name: str
    max_submissions: int
    submissions: int
    created_at: Time
    revoked_at: Time | None = None


class NewParticipant(Participant):
    token: str | None = Field(description="Shown once. Null when an idempotency key replays the reply.")


class SubmissionRequest(Model):
    contract: Identifier = Field(description="The contract's name or id.")
    artifacts: list[Artifact] = Field(default=[], max_length=MAX_SLOTS)
    summary_md: Text | None = None


class PostedResult(Model):
    """The result of a `review` or `external` stage. The rules are those of `result.json`."""

    result: Literal["verified", "refuted", "inconclusive"]
    reason: str | None = Field(default=None, max_length=MAX_REASON_CHARACTERS)
    score: float | None = None
    findings: list[JsonValue] = Field(default=[], max_length=MAX_FINDINGS)


class Log(Reply):
    resource_uri: str
    url: str


class StageResult(Reply):
    stage_key: str
    kind: Open[StageKind]
    sealed: bool = Field(
        description="If true, only the result and score are shown until the labels are released."
    )
    implementation_id: str | None = None
    run_id: str | None = None
    result: Open[Result] | None = None
    score: float | None = None
    reason: str | None = None
    findings: list[JsonValue] = []
    evidence: list[Evidence] = []
    log: Log | None = None


class VerificationState(StrEnum):
    RUNNING = "running"
    AWAITING_RESULT = "awaiting_result"
    FINISHED = "finished"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (VerificationState.FINISHED, VerificationState.CANCELLED)


class Score(Reply):
    """A short summary of a verification."""

    id: str
    contract_id: str
    revision_id: str
    participant: str | None = None
    state: Open[VerificationState]
    result: Open[Result] | None = None
    score: float | None = None
    after_label_release: bool = False
    created_at: Time


class Standing(Score):
    """A participant's best verified submission."""

    rank: int | None = Field(
        description="Equal scores share a rank. Null if the submission came after the labels were released."
    )


class RankingQuery(PageQuery):
    order: Literal["highest", "lowest"] = Field(default="highest", description="Which score is the best.")


class SubmittedArtifact(Reply):
    role: str
    filename: str
    content_hash: Digest
    size_bytes: int


class Verification(Score):
    submission_id: str
    summary_md: str | None = None
    artifacts: list[SubmittedArtifact]
    stages: list[StageResult] = Field(description="The stages reached so far, in order.")


class VerificationQuery(PageQuery):
    contract: Identifier | None = Field(default=None, description="The contract's name or id.")
    state: VerificationState | None = None
