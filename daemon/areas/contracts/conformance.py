"""Conformance: a checker may judge submissions only once it gives the expected result for every fixture of its stage.

A trial is the same work for a package that is not registered: every stage's fixtures, and no contract.
"""

from collections.abc import Callable, Sequence
from functools import partial

import trio

from pinfold.daemon.areas.checks.driver import new_check
from pinfold.daemon.areas.runs.views import show
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.jobs import Job, Jobs, Workflow, read_spec
from pinfold.daemon.services.images.catalog import Images
from pinfold.protocols.api.contracts import Conformance, ConformanceState, FixtureResult
from pinfold.protocols.api.runs import Verdict
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem
from pinfold.protocols.tfp.manifest import Occasion
from pinfold.protocols.tfp.stages import Checker, Package, agrees
from pinfold.store import contracts, holds, people, runs, verifications
from pinfold.store import jobs as job_rows
from pinfold.store.contracts import ImplementationRecord
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord
from pinfold.store.store import Store

#: How often an Implementation whose image failed checks whether an operator has retried that image.
RETRY_LOOK_SECONDS = 2


class ConformanceSpec(Reply):
    contract: str
    revision: str
    seal: str | None
    #: The checkers, by stage.
    checkers: dict[str, Checker]
    runners: list[str]
    #: The package of a trial, which has no revision to read it from.
    package: Package | None = None


class Findings(Reply):
    """The permanent record. It holds no reasons: those are read from the runs, under their seal."""

    state: ConformanceState
    fixtures: list[FixtureResult]


def begin(jobs: Jobs, db: Db, implementation: ImplementationRecord) -> JobRecord:
    tenant = implementation.tenant
    spec = ConformanceSpec(
        contract=implementation.contract,
        revision=implementation.revision,
        seal=contracts.revision(db, tenant, implementation.revision).seal,
        checkers={implementation.stage_key: implementation.checker},
        runners=[implementation.runner],
    )
    job = jobs.add(db, tenant, ConformanceWorkflow, spec)
    contracts.add_conformance(db, tenant, implementation.id, job.id)
    holds.hold(db, tenant, implementation.contract, job.id)
    return job


def trial(package: Package, runners: list[str], seal: str | None) -> ConformanceSpec:
    checkers = {stage.key: Checker.of(stage, package.files) for stage in package.contract.sandbox_stages}
    return ConformanceSpec(
        contract=new_id("vct"),
        revision=new_id("prv"),
        seal=seal,
        checkers=checkers,
        runners=runners,
        package=package,
    )


def _verdict(run: RunRecord) -> Verdict | None:
    return show(run).verdict


def view(db: Db, tenant: str, job_id: str) -> Conformance:
    job = job_rows.get(db, tenant, job_id, ConformanceWorkflow.name)
    state = ConformanceState.FAILED if job.error else ConformanceState.PENDING
    reason, fixtures = job.error.detail if job.error else None, []
    if job.result is not None:
        found = Findings.model_validate_json(job.result)
        state = found.state
        # One run at a time, since each may have megabytes of findings.
        for each in found.fixtures:
            with people.unlimited(db):
                verdict = _verdict(runs.get(db, tenant, each.run_id))
            fixtures.append(each.model_copy(update={"reason": verdict and verdict.reason}))
        if wrong := [fixture.name for fixture in fixtures if not fixture.agreed]:
            reason = f"{len(wrong)} of {len(fixtures)} fixtures disagreed, first {wrong[0]!r}."
    return Conformance(
        id=job.id,
        state=state,
        state_reason=reason,
        created_at=job.created_at,
        finished_at=job.finished_at,
        fixtures=fixtures,
    )


def wake_submissions(jobs: Jobs, db: Db, tenant: str, contract: str) -> None:
    """Wake the contract's unfinished verifications, so that they look for an Implementation again."""
    for verification in verifications.unfinished(db, tenant, contract):
        db.on_commit(partial(jobs.wake, verification))


class ConformanceWorkflow(Workflow[ConformanceSpec]):
    name = "conformance"
    id_prefix = "cnf"
    spec = ConformanceSpec

    def __init__(
        self,
        store: Store,
        engine: Engine,
        jobs: Jobs,
        images: Images,
        shape_table: Callable[[], Sequence[Shape]],
    ) -> None:
        self._store = store
        self._engine = engine
        self._jobs = jobs
        self._images = images
        self._shape_table = shape_table

    async def run(self, job: Job, spec: ConformanceSpec) -> Findings:
        for runner in spec.runners:
            await self._await_image(job, spec, runner)
        package = spec.package or await self._store.read(
            lambda db: contracts.revision(db, job.tenant, spec.revision).package
        )
        contract, started = package.contract, []
        for index, fixture in enumerate(contract.conformance_fixtures):
            if checker := spec.checkers.get(fixture.stage_key):
                stage = contract.stage(fixture.stage_key)
                occasion = Occasion(
                    verifier_contract_id=spec.contract,
                    problem_revision_id=spec.revision,
                    submission_id=new_id("sub"),
                    stage_key=stage.key,
                    prior_stage_results=package.priors(stage),
                )
                check = package.fixture_check(fixture, checker, occasion)
                seal = spec.seal if contract.is_sealed(stage) else None
                new = new_check(self._shape_table(), check, checker.limits, seal=seal, id_prefix="cfx")
                started.append((fixture, (await job.start(f"fixture {index}", new)).id))
        results = []
        for fixture, run_id in started:
            verdict = _verdict(await self._engine.finished(job.tenant, run_id))
            result, score = (verdict.result, verdict.score) if verdict else (None, None)
            results.append(
                FixtureResult(
                    name=fixture.name,
                    stage_key=fixture.stage_key,
                    run_id=run_id,
                    expected=fixture.expected,
                    result=result,
                    score=score,
                    agreed=agrees(fixture.expected, result, score),
                )
            )
        passed = all(each.agreed for each in results)
        return Findings(
            state=ConformanceState.PASSED if passed else ConformanceState.FAILED, fixtures=results
        )

    async def _await_image(self, job: Job, spec: ConformanceSpec, runner: str) -> None:
        """Wait for a checker's image. A checker that could not run has failed nothing, so it stays pending."""
        while True:
            try:
                await self._images.ready(runner)
                return
            except Problem:
                if spec.package is not None:
                    raise
            await self._store.write_with_retry(
                lambda db: wake_submissions(self._jobs, db, job.tenant, spec.contract)
            )
            await trio.sleep(RETRY_LOOK_SECONDS)
            while await self._store.read(lambda db: contracts.provisioning_failure(db, runner)):
                await trio.sleep(RETRY_LOOK_SECONDS)

    def on_finish(self, db: Db, job: JobRecord) -> None:
        if self.can_read(job):
            wake_submissions(self._jobs, db, job.tenant, read_spec(ConformanceSpec, job).contract)
        else:  # The job's spec is unreadable, so its contract is unknown.
            db.on_commit(partial(self._jobs.wake_all, job.tenant))
