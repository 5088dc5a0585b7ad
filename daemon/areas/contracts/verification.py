"""A verification: one submission through its revision's stages, in order, until one does not verify it."""

from collections.abc import Callable, Sequence
from functools import partial

from pinfold.daemon.areas.checks.driver import new_check
from pinfold.daemon.engine.jobs import CANCELLED, Job, Workflow
from pinfold.protocols.api.contracts import ConformanceState, VerificationState
from pinfold.protocols.api.runs import Result, Verdict
from pinfold.protocols.limits import Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem
from pinfold.protocols.tfp import verdicts
from pinfold.protocols.tfp.contract import Stage
from pinfold.protocols.tfp.manifest import Occasion, StageKind
from pinfold.protocols.tfp.stages import Submission, conclusion
from pinfold.store import contracts, verifications
from pinfold.store.contracts import ImplementationRecord, Revision
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.store import Store


class VerificationSpec(Reply):
    revision: str
    submission: Submission


def _judge_of(db: Db, job: Job, revision: Revision, stage: Stage) -> ImplementationRecord | Verdict | None:
    """The Implementation that judges the stage, the error if none ever will, or None while one still may."""
    reached = verifications.reached(db, job.tenant, job.id).get(stage.key)
    if reached and reached.verdict:
        return reached.verdict
    if reached and reached.implementation:
        return contracts.implementation(db, job.tenant, reached.implementation)
    versions = contracts.of_stage(db, job.tenant, revision.id, stage.key)
    if current := contracts.current(versions):
        return current
    pending = [v for v in versions if v.state is ConformanceState.PENDING and not v.yanked_at]
    failures = [contracts.provisioning_failure(db, version.runner) for version in pending]
    if None in failures:
        return None
    if failures:
        return verdicts.error(f"The checker's image could not be provisioned. {failures[0]}")
    return verdicts.error(
        "No Implementation of this stage has passed conformance. Tell the contract's author."
    )


class VerificationWorkflow(Workflow[VerificationSpec]):
    name = "verification"
    id_prefix = "vrn"
    spec = VerificationSpec

    def __init__(self, store: Store, shape_table: Callable[[], Sequence[Shape]]) -> None:
        self._store = store
        self._shape_table = shape_table

    async def run(self, job: Job, spec: VerificationSpec) -> Verdict:
        revision = await self._store.read(lambda db: contracts.revision(db, job.tenant, spec.revision))
        found = []
        for stage in revision.package.contract.stages:
            if stage.kind is StageKind.SANDBOX:
                verdict = await self._check(job, revision, stage, spec.submission)
            else:
                verdict = await self._await_result(job, stage)
            found.append(verdict)
            news = {"stage_key": stage.key, "result": verdict.result, "score": verdict.score}
            await job.emit(stage.key, "stage", news)
            if verdict.result is not Result.VERIFIED:
                break
        return conclusion(found)

    async def _check(self, job: Job, revision: Revision, stage: Stage, submission: Submission) -> Verdict:
        store, package, place = self._store, revision.package, (job.tenant, job.id, stage.key)
        judge = await job.until(partial(_judge_of, job=job, revision=revision, stage=stage))
        if isinstance(judge, Verdict):
            await store.write_with_retry(lambda db: verifications.settle(db, *place, judge))
            return judge
        await store.write_with_retry(lambda db: verifications.reach(db, *place, judge.id))
        occasion = Occasion(
            run_id=job.id,
            verifier_contract_id=revision.contract,
            problem_revision_id=revision.id,
            submission_id=submission.id,
            stage_key=stage.key,
            prior_stage_results=package.priors(stage),
        )
        check = package.check(stage, judge.checker, occasion, submission.artifacts, submission.summary_md)
        seal = revision.seal if package.contract.is_sealed(stage) else None
        try:
            run = await job.run(
                stage.key, new_check(self._shape_table(), check, judge.checker.limits, seal=seal)
            )
        except Problem as problem:
            verdict, run_id = verdicts.error(f"The checker could not be queued. {problem.detail}"), None
        else:
            if run.report is None or (given := run.report.verdict) is None:
                raise Problem(409, CANCELLED.code, CANCELLED.detail)
            verdict, run_id = Verdict(result=given.result, score=given.score), run.id
        await store.write_with_retry(lambda db: verifications.settle(db, *place, verdict, run_id))
        return verdict

    async def _await_result(self, job: Job, stage: Stage) -> Verdict:
        def ask(db: Db) -> None:
            verifications.reach(db, job.tenant, job.id, stage.key)
            verifications.move(db, job.tenant, job.id, VerificationState.AWAITING_RESULT)

        def posted(db: Db) -> Verdict | None:
            reached = verifications.reached(db, job.tenant, job.id).get(stage.key)
            return reached.verdict if reached else None

        await job.once(f"ask {stage.key}", ask)
        await job.emit(f"ask {stage.key}", "awaiting_result", {"stage_key": stage.key, "kind": stage.kind})
        return await job.until(posted)

    def on_finish(self, db: Db, job: JobRecord) -> None:
        if job.error and job.error.code == CANCELLED.code:
            verifications.move(db, job.tenant, job.id, VerificationState.CANCELLED)
        else:
            verdict = Verdict.model_validate_json(job.result) if job.result else Verdict(result=Result.ERROR)
            verifications.move(db, job.tenant, job.id, VerificationState.FINISHED, verdict)
