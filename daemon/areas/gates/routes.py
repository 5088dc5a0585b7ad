"""Routes for gates."""

import trio
from quart import Response

from pinfold.daemon.areas.gates import check, install, sources
from pinfold.daemon.areas.gates.cache import cache_of
from pinfold.daemon.areas.gates.workflow import GateSpec, GateWorkflow, shape
from pinfold.daemon.features import Feature
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.protocols.api.gates import Gate, GateOutcome, GateRequest
from pinfold.protocols.api.pages import EventQuery, Page, PageQuery, WaitQuery
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem
from pinfold.store import jobs
from pinfold.store.jobs import JobRecord

routes = Routes("Gates")

#: How long a cancel waits for the kill before it answers with the gate as it is.
CANCEL_SECONDS = 10
_DAY_SECONDS = 86400


def _view(job: JobRecord) -> Gate:
    spec = GateSpec.model_validate_json(job.spec)
    return Gate(
        **spec.request.model_dump(include={"project", "round", "base", "commit", "checks_touched"}),
        id=job.id,
        state="finished" if job.finished_at else "running",
        image=spec.image,
        created_at=job.created_at,
        finished_at=job.finished_at,
        outcome=GateOutcome.model_validate_json(job.result) if job.result else None,
        error=job.error,
    )


async def _find(call: Call, gate_id: str, wait: float = 0) -> Gate:
    return _view(await call.core.jobs.finished(call.tenant, gate_id, wait, GateWorkflow.name))


async def _await(call: Call, gate: Gate, query: WaitQuery) -> Gate:
    return await _find(call, gate.id, query.wait)


@routes.post("/v1/gates", refresh=_await)
async def create_gate(call: Call, body: GateRequest, query: WaitQuery) -> Gate:
    """Run a round's checks, and every earlier round's, on an entry."""
    core, tenant = call.core, call.tenant
    core.engine.check_room(tenant)
    core.engine.scheduler.check_fits(shape(core, check.DISK_MB))
    entry = await core.blobs.named(tenant, body.entry_tar, "entry_tar")
    base = await core.blobs.named(tenant, body.base_tar, "base_tar")
    await sources.read_plan(core.blobs, entry, base, body.round)
    image = await core.images.register(tenant, body.image or core.config.gate.image)
    spec = GateSpec(request=body, image=image.image, runner=image.runtime_digest)
    gate = await call.commit(
        lambda db: _view(core.jobs.add(db, tenant, GateWorkflow, spec, inputs=(entry, base)))
    )
    return await _await(call, gate, query) if query.wait else gate


@routes.get("/v1/gates")
async def list_gates(call: Call, query: PageQuery) -> Page[Gate]:
    """List gates, newest first."""
    found, following = await call.read(
        lambda db: jobs.page(db, call.tenant, GateWorkflow.name, query.cursor, query.limit)
    )
    return Page(items=[_view(job) for job in found], next_cursor=following)


@routes.get("/v1/gates/<gate_id>")
async def get_gate(call: Call, gate_id: str, query: WaitQuery) -> Gate:
    """Get a gate, with each check's status, reason and run once it is finished."""
    return await _find(call, gate_id, query.wait)


@routes.get("/v1/gates/<gate_id>/transcript", download=streams.OCTET_STREAM)
async def get_transcript(call: Call, gate_id: str) -> Response:
    """Download the transcript's exact bytes."""
    if (outcome := (await _find(call, gate_id)).outcome) is None:
        raise Problem(
            409, "no_transcript", "The gate is still running, or could not run. Get it to see which."
        )
    blob = await call.core.blobs.get(call.tenant, outcome.transcript)
    return streams.download_blob(call, blob, "gate-transcript.json")


@routes.get("/v1/gates/<gate_id>/events", download=streams.EVENT_STREAM)
async def follow_gate(call: Call, gate_id: str, query: EventQuery) -> Response:
    """Follow a gate: `install`, `check` as each one ends, and last `finished`."""
    await _find(call, gate_id)
    return streams.event_stream(call, gate_id, query)


@routes.post("/v1/gates/<gate_id>/cancel", status=200)
async def cancel_gate(call: Call, gate_id: str) -> Gate:
    """Cancel a gate. It then has no transcript. One that is finished stays as it is."""
    await call.core.store.write(lambda db: call.core.jobs.cancel(db, call.tenant, gate_id, GateWorkflow.name))
    return await _find(call, gate_id, CANCEL_SECONDS)


class Gates(Feature):
    routes = (routes,)
    drivers = (check.RoundDriver, check.ProbeDriver, install.InstallDriver)
    workflows = (GateWorkflow,)

    async def sweep(self) -> None:
        settings = self.core.config.gate
        await trio.to_thread.run_sync(
            cache_of(self.core).trim, settings.cache_days * _DAY_SECONDS, settings.cache_mb * MB
        )
