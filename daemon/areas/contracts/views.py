"""Contracts and verifications as their readers see them. A run's part comes through `show`, under its seal."""

from pinfold.daemon.areas.contracts import conformance
from pinfold.daemon.areas.runs.views import show
from pinfold.protocols.api.contracts import (
    Brief,
    ConformanceState,
    ContractSummary,
    ContractView,
    Implementation,
    ImplementationState,
    Log,
    StageResult,
    StageSummary,
    SubmittedArtifact,
    Verification,
)
from pinfold.protocols.api.images import ImageState
from pinfold.protocols.tfp.contract import Stage
from pinfold.store import contracts, images, runs, verifications
from pinfold.store.contracts import ImplementationRecord, Revision
from pinfold.store.db import Db
from pinfold.store.verifications import StageRecord


def brief(revision: Revision) -> Brief:
    contract = revision.package.contract
    return Brief(
        id=revision.contract,
        name=contract.name,
        description=contract.description,
        revision_id=revision.id,
        revision=revision.number,
        result_kind=contract.result_kind,
        roles=contract.roles,
        stages=[
            StageSummary(
                key=stage.key,
                kind=stage.kind,
                result_kind=contract.kind_of(stage),
                description=stage.description,
                sealed=contract.is_sealed(stage),
            )
            for stage in contract.stages
        ],
        labels_released_at=revision.released_at,
    )


def summary(revision: Revision) -> ContractSummary:
    return ContractSummary(
        **dict(brief(revision)), contract_hash=revision.hash, created_at=revision.created_at
    )


def contract(db: Db, revision: Revision) -> ContractView:
    versions = [
        implementation(db, version)
        for stage in revision.package.contract.sandbox_stages
        for version in contracts.of_stage(db, revision.tenant, revision.id, stage.key)
    ]
    return ContractView(**dict(summary(revision)), implementations=versions)


def implementation(db: Db, record: ImplementationRecord) -> Implementation:
    tenant, checker = record.tenant, record.checker
    history = [conformance.view(db, tenant, job) for job in contracts.conformances(db, tenant, record.id)]
    state, reason = ImplementationState(f"conformance_{record.state}"), history[0].state_reason
    if record.state is ConformanceState.PENDING:
        if reason := contracts.provisioning_failure(db, record.runner):
            state = ImplementationState.PROVISIONING_FAILED
        elif (image := images.state(db, record.runner)) and image["state"] != ImageState.AVAILABLE:
            state = ImplementationState.PROVISIONING
    return Implementation(
        id=record.id,
        contract_id=record.contract,
        contract_name=contracts.revision(db, tenant, record.revision).package.contract.name,
        revision_id=record.revision,
        stage_key=record.stage_key,
        version=record.version,
        implementation=checker.implementation,
        script_hash=checker.script,
        runtime_digest=record.runner,
        limits=checker.limits,
        state=state,
        state_reason=reason,
        current=contracts.current(contracts.of_stage(db, tenant, record.revision, record.stage_key))
        == record,
        created_at=record.created_at,
        yanked_at=record.yanked_at,
        conformance=history,
    )


def _stage(
    db: Db, revision: Revision, verification_id: str, stage: Stage, reached: StageRecord
) -> StageResult:
    shown: dict[str, object] = {"run_id": reached.run, **dict(reached.verdict or ())}
    if record := runs.of_step(db, revision.tenant, verification_id, stage.key):
        run, path = show(record), f"verifications/{verification_id}/stages/{stage.key}/log"
        shown |= {"run_id": run.id, "evidence": run.evidence, **dict(run.verdict or ())}
        shown["log"] = None if run.sealed else Log(resource_uri=f"tfp://{path}", url=f"/v1/{path}")
    sealed = revision.withheld and revision.package.contract.is_sealed(stage)
    known = {"stage_key": stage.key, "kind": stage.kind, "implementation_id": reached.implementation}
    return StageResult.model_validate({**known, "sealed": sealed, **shown})


def verification(db: Db, tenant: str, verification_id: str, participant: str | None) -> Verification:
    score = verifications.get(db, tenant, verification_id, participant)
    revision = contracts.revision(db, tenant, score.revision_id)
    submission = verifications.submission(db, tenant, verification_id)
    return Verification(
        **dict(score),
        submission_id=submission.id,
        summary_md=submission.summary_md,
        artifacts=[SubmittedArtifact(role=file.key, **dict(file)) for file in submission.artifacts],
        stages=[
            _stage(db, revision, verification_id, revision.package.contract.stage(key), reached)
            for key, reached in verifications.reached(db, tenant, verification_id).items()
        ],
    )
