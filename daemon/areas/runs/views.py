"""A run as its tenant may see it. Every route and webhook that shows a run shows this."""

from typing import Any

from pinfold.protocols.api.runs import Failure, Outcome, Resources, Run, Verdict
from pinfold.protocols.limits import Kind
from pinfold.store.runs import RunRecord


def show(run: RunRecord, waiting_for: Failure | None = None) -> Run:
    shape, kept = run.shape, run.kind is Kind.SANDBOX
    return Run(
        id=run.id,
        kind=run.kind.shown,
        state=run.state,
        image=run.image,
        runtime_digest=run.runner,
        command=None if run.command is None else list(run.command),
        labels=dict(run.labels),
        opened_by=run.opened_by,
        shape=shape.name,
        resources=Resources(
            vcpu=shape.vcpu, memory_mb=shape.memory_mb, disk_mb=shape.disk_mb, pids=shape.pids
        ),
        timeout_seconds=run.timeout_seconds,
        priority=run.priority,
        pool=run.pool,
        job=run.job,
        step=None if kept else run.step,
        sandbox=run.step if kept else None,
        created_at=run.created_at,
        waiting_for=waiting_for,
        sealed=run.withheld,
        **_results(run),
    )


def _results(run: RunRecord) -> dict[str, Any]:
    report = run.report
    if run.withheld:
        verdict = report and report.verdict
        return {"verdict": verdict and Verdict(result=verdict.result, score=verdict.score)}
    shown: dict[str, Any] = {"attempts": list(run.attempts), "finished_at": run.finished_at}
    if report is not None:
        exit = report.exit
        outcome = Outcome(
            ending=exit.ending,
            exit_code=exit.exit_code,
            signal=exit.signal,
            detail=exit.detail,
            log_truncated=report.log_truncated,
            usage=exit.usage,
        )
        shown |= {"outcome": outcome, "verdict": report.verdict, "evidence": list(report.evidence)}
        shown |= {"missing_outputs": list(report.missing_outputs), "steps": list(report.steps)}
    return shown
