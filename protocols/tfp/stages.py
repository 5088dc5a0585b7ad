"""What a stage's checker is given, whether it conforms, and what the stages add up to."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from pinfold.protocols.api.runs import Result, Verdict
from pinfold.protocols.limits import Limits
from pinfold.protocols.model import Digest, Model
from pinfold.protocols.tfp.contract import Contract, Expected, Files, Fixture, Stage, input_file, is_script
from pinfold.protocols.tfp.manifest import Check, InputFile, Occasion, PriorResult

#: Enough to forgive the order in which a checker adds its floats.
DEFAULT_TOLERANCE = 1e-9


class Checker(Model):
    """How a stage is checked. A change to any of this is a new Implementation, not a new revision."""

    implementation: str
    script: Digest | None = None
    limits: Limits

    @classmethod
    def of(cls, stage: Stage, files: Files) -> "Checker":
        name = stage.implementation or ""
        if not is_script(name):
            return cls(implementation=name, limits=stage.limits)
        script = files[name].content_hash
        return cls(implementation=PurePosixPath(name).name, script=script, limits=stage.limits)


class Submission(Model):
    id: str
    artifacts: tuple[InputFile, ...] = ()
    summary_md: str | None = None


class Package(Model):
    """A contract and the files that it names."""

    contract: Contract
    files: Files

    def priors(self, stage: Stage) -> tuple[PriorResult, ...]:
        """Return the earlier stages' results. They are all `verified`, or this stage would not have been reached."""
        earlier = self.contract.stages[: self.contract.stages.index(stage)]
        return tuple(PriorResult(stage_key=s.key, kind=s.kind, result=Result.VERIFIED) for s in earlier)

    def check(
        self,
        stage: Stage,
        checker: Checker,
        occasion: Occasion,
        artifacts: Sequence[InputFile],
        summary_md: str | None,
        stand_ins: dict[str, str] | None = None,
    ) -> Check:
        reference = tuple(
            input_file(slot.key, (stand_ins or {}).get(slot.key, slot.file), self.files, slot.media_type)
            for slot in self.contract.selected(stage)
        )
        return Check(
            implementation=checker.implementation,
            script=checker.script,
            artifacts=tuple(artifacts),
            reference=reference,
            summary_md=summary_md,
            result_kind=self.contract.kind_of(stage),
            evidence_schema=stage.evidence_schema,
            occasion=occasion,
        )

    def fixture_check(self, fixture: Fixture, checker: Checker, occasion: Occasion) -> Check:
        artifacts = [
            input_file(wanted.role, fixture.artifacts[wanted.role], self.files, wanted.media_type)
            for wanted in self.contract.submission_requirements.required_artifacts
        ]
        stage = self.contract.stage(fixture.stage_key)
        return self.check(stage, checker, occasion, artifacts, fixture.summary_md, fixture.reference)


def agrees(expected: Expected, result: Result | None, score: float | None) -> bool:
    if result != expected.result:
        return False
    if expected.score is None:
        return True
    tolerance = (expected.tolerance or 0) + DEFAULT_TOLERANCE
    return score is not None and abs(score - expected.score) <= tolerance


def conclusion(verdicts: Sequence[Verdict]) -> Verdict:
    """The submission's result, from those of the stages that ran. Only a verified one has a score."""
    if verdicts[-1].result is not Result.VERIFIED:
        return Verdict(result=verdicts[-1].result)
    score = next((each.score for each in reversed(verdicts) if each.score is not None), None)
    return Verdict(result=Result.VERIFIED, score=score)
