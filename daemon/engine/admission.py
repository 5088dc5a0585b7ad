"""Whether a new run may be queued, and the record that it starts with."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pinfold.daemon.config.host import SchedulerSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import NewRun
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import EXACT, Kind
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem, invalid
from pinfold.scheduler.policy import Policy
from pinfold.store.blobs import Blob
from pinfold.store.runs import RunRecord


@dataclass(slots=True)
class Admission:
    """A run that has been admitted. Nothing is stored until `Engine.add` commits."""

    run: RunRecord
    inputs: Sequence[Blob]
    #: Set by `Engine.reserve_or_lease` if a lease was free.
    attempt: Attempt | None = None
    #: Set by `Engine.storing_inputs` if it has stored them.
    inputs_stored: bool = False


def check_limits(new: NewRun, settings: SchedulerSettings) -> None:
    if new.shape.name == EXACT and not settings.exact_limits:
        detail = "the operator has turned off scheduler.exact_limits. Leave it out, to get a shape."
        raise invalid("limits.exact", detail, "exact_forbidden")
    if new.driver.kind is Kind.COMMAND and (new.timeout_seconds or 0) > settings.max_command_seconds:
        raise invalid(
            "limits.timeout_seconds",
            f"must be at most {settings.max_command_seconds:g}, unless the operator raises "
            "scheduler.max_command_seconds",
        )


def check_pool(tenant: str, new: NewRun, policy: Policy, job: str | None) -> None:
    kind = new.driver.kind
    pools = [pool.name for pool in policy.pools if pool.takes(tenant, kind)]
    if kind is Kind.SANDBOX and not pools:
        detail = (
            'No pool takes sandboxes from this tenant. The operator must add "sandbox" to the kinds of a '
            "pool that is open to it, under [pools] in the config, and reload the daemon."
        )
        raise Problem(422, "no_pool", detail)
    if job is None and new.pool not in (None, *pools):  # A job, such as a build, may wait for its pool.
        raise invalid("pool", f"no pool {new.pool!r} takes your {kind} runs; use one of {pools}, or none")


def record_of(tenant: str, new: NewRun, runner: str, job: str | None, step: str | None) -> RunRecord:
    return RunRecord(
        id=new_id(new.id_prefix),
        tenant=tenant,
        kind=new.driver.kind,
        driver=new.driver.name,
        image=new.image,
        runner=runner,
        shape=new.shape,
        spec=new.spec.model_dump_json(),
        created_at=timestamp(datetime.now(UTC)),
        timeout_seconds=new.timeout_seconds,
        priority=new.priority,
        pool=new.pool,
        max_attempts=new.max_attempts,
        job=job,
        step=new.step if job is None else step,
        seal=new.seal,
        spec_version=new.driver.version,
        labels=new.labels,
        command=new.command,
        needs_trust=new.seal is not None or new.driver.needs_trust(new.spec),
        worker=new.worker,
        pinned=new.pinned,
    )
