"""Routes for gates."""

from collections.abc import Callable

from quart import Response

from pinfold.daemon.areas.gates import check, sources
from pinfold.daemon.areas.gates.workflow import GateSpec, GateWorkflow, shape
from pinfold.daemon.config.gates import GateSettings
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.jobs import Jobs, read_spec
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.http.streams import EventStreams
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.images.catalog import Images
from pinfold.protocols.api.gates import Gate, GateOutcome, GateRequest
from pinfold.protocols.api.pages import EventQuery, Page, PageQuery, WaitQuery
from pinfold.protocols.problems import Problem
from pinfold.store import jobs as job_rows
from pinfold.store.jobs import JobRecord

#: How long a cancel waits for the kill before it answers with the gate as it is.
CANCEL_SECONDS = 10


def _view(job: JobRecord) -> Gate:
    spec = read_spec(GateSpec, job)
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


def routes(
    engine: Engine,
    jobs: Jobs,
    blobs: Blobs,
    images: Images,
    event_streams: EventStreams,
    settings: Callable[[], GateSettings],
) -> Routes:
    api = Routes("Gates")

    async def _find(call: Call, gate_id: str, wait: float = 0) -> Gate:
        return _view(await jobs.finished(call.tenant, gate_id, wait, GateWorkflow.name))

    async def _await(call: Call, gate: Gate, query: WaitQuery) -> Gate:
        return await _find(call, gate.id, query.wait)

    @api.post("/v1/gates", refresh=_await)
    async def create_gate(call: Call, body: GateRequest, query: WaitQuery) -> Gate:
        """Run a round's checks, and every earlier round's, on an entry."""
        tenant = call.tenant
        engine.check_room(tenant)
        engine.scheduler.check_fits(shape(engine.scheduler, call.tenant, check.DISK_MB))
        entry = await blobs.named(tenant, body.entry_tar, "entry_tar")
        base = await blobs.named(tenant, body.base_tar, "base_tar")
        await sources.read_plan(blobs, entry, base, body.round)
        image = await images.register(tenant, body.image or settings().image)
        spec = GateSpec(request=body, image=image.image, runner=image.runtime_digest)
        gate = await call.commit(
            lambda db: _view(jobs.add(db, tenant, GateWorkflow, spec, inputs=(entry, base)))
        )
        return await _await(call, gate, query) if query.wait else gate

    @api.get("/v1/gates")
    async def list_gates(call: Call, query: PageQuery) -> Page[Gate]:
        """List gates, newest first."""
        found, following = await call.read(
            lambda db: job_rows.page(db, call.tenant, GateWorkflow.name, query.cursor, query.limit)
        )
        return Page(items=[_view(job) for job in found if GateWorkflow.can_read(job)], next_cursor=following)

    @api.get("/v1/gates/<gate_id>")
    async def get_gate(call: Call, gate_id: str, query: WaitQuery) -> Gate:
        """Get a gate, with each check's status, reason and run once it is finished."""
        return await _find(call, gate_id, query.wait)

    @api.get("/v1/gates/<gate_id>/transcript", download=streams.OCTET_STREAM)
    async def get_transcript(call: Call, gate_id: str) -> Response:
        """Download the transcript's exact bytes."""
        if (outcome := (await _find(call, gate_id)).outcome) is None:
            raise Problem(
                409, "no_transcript", "The gate is still running, or could not run. Get it to see which."
            )
        blob = await blobs.get(call.tenant, outcome.transcript)
        return streams.download_blob(blobs, blob, "gate-transcript.json")

    @api.get("/v1/gates/<gate_id>/events", download=streams.EVENT_STREAM)
    async def follow_gate(call: Call, gate_id: str, query: EventQuery) -> Response:
        """Follow a gate's events: `install`, `check` as each check ends, and finally `finished`."""
        await _find(call, gate_id)
        return event_streams.follow(call, gate_id, query)

    @api.post("/v1/gates/<gate_id>/cancel", status=200)
    async def cancel_gate(call: Call, gate_id: str) -> Gate:
        """Cancel a gate. It then has no transcript. A finished gate stays as it is."""
        await call.write(lambda db: jobs.cancel(db, call.tenant, gate_id, GateWorkflow.name))
        return await _find(call, gate_id, CANCEL_SECONDS)

    return api
