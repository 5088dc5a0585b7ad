"""Routes for builds."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from quart import Response

from pinfold.daemon.areas.builds import remote, specs
from pinfold.daemon.areas.builds.specs import BuildSpec, Built
from pinfold.daemon.areas.builds.workflow import BuildWorkflow, failure_of
from pinfold.daemon.areas.harnesses import releases
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.jobs import CANCELLED, Jobs, read_spec
from pinfold.daemon.engine.output import read_log
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.http.streams import EventStreams
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.outbound import Outbound
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.daemon.services.secrets import Secrets
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.api.builds import Build, BuildFailure, BuildState, NewBuild, NewHarnessBuild, Recipe
from pinfold.protocols.api.harnesses import ReleaseContract
from pinfold.protocols.api.pages import EventQuery, Page, PageQuery, WaitQuery
from pinfold.protocols.api.runs import Failure, RunState
from pinfold.protocols.builds.masks import masks
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.oci.references import local_name, names_given
from pinfold.protocols.problems import Problem, invalid, not_found
from pinfold.scheduler import shapes
from pinfold.store import jobs as job_rows
from pinfold.store import runs
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord

BUILD = BuildWorkflow.name
#: How long a cancel waits for the kill before it answers with the build as it is.
CANCEL_SECONDS = 10


def _waiting_for(engine: Engine, job: JobRecord, pool: str | None, steps: list[RunRecord]) -> Failure | None:
    if any(step.state is RunState.RUNNING for step in steps):
        return None
    if not any(p.takes(job.tenant, Kind.BUILD) and pool in (None, p.name) for p in engine.policy.pools):
        detail = (
            f"No pool{f' named {pool!r}' if pool else ''} takes this tenant's builds. The build starts once "
            'the operator adds one with kinds = ["build"] and reloads the daemon.'
        )
        return Failure(code="no_pool", detail=detail)
    return engine.waiting_for(steps[-1]) if steps else None


def _show(engine: Engine, job: JobRecord, steps: list[RunRecord]) -> Build:
    spec = read_spec(BuildSpec, job)
    fields: dict[str, Any] = spec.model_dump(include={"repository", "commit", "folder"})
    if job.result:
        fields |= {"state": BuildState.SUCCEEDED, **dict(Built.model_validate_json(job.result))}
    elif job.error and job.error.code == CANCELLED.code:
        fields["state"] = BuildState.CANCELLED
    elif job.error:
        report = steps[-1].report if steps else None
        stop = (report and failure_of(report.data)) or specs.BuildFailure()
        failure = BuildFailure(**dict(job.error), step=stop.step, output=stop.output)
        fields |= {"state": BuildState.FAILED, "failure": failure}
    else:
        begun = any(step.attempts for step in steps)
        fields["state"] = BuildState.RUNNING if begun else BuildState.PENDING
        fields["waiting_for"] = _waiting_for(engine, job, spec.recipe.pool, steps)
    fields |= {"created_at": job.created_at, "finished_at": job.finished_at}
    return Build(id=job.id, pool=spec.recipe.pool, shape=spec.shape.name, **fields)


def _shape(engine: Engine, table: Sequence[Shape], name: str | None, tenant: str, pool: str | None) -> Shape:
    if name:
        shape = shapes.named(table, name)
    else:
        ordered = sorted(table, key=lambda shape: (shape.memory_mb, shape.vcpu))
        host = engine.scheduler.largest(tenant, Kind.BUILD, pool)
        modest = [
            s for s in ordered if host and s.vcpu <= host.vcpu / 2 and s.memory_mb <= host.memory_mb / 2
        ]
        shape = modest[-1] if modest else ordered[0]
    engine.scheduler.check_fits(shape)
    return shape


def _name(given: str | None, repository: str | None) -> str:
    if given is not None:
        return str(names_given(given)[-1])
    with contextlib.suppress(Problem):
        return local_name((repository or "").rpartition("/")[2].removesuffix(".git").lower()).name
    return "localhost/build"


def _check_own(call: Call, tenant: str) -> None:
    if tenant != call.tenant:
        raise not_found("organization", tenant)


def routes(
    engine: Engine,
    jobs: Jobs,
    blobs: Blobs,
    schemas: SchemaValidator,
    secrets: Secrets,
    event_streams: EventStreams,
    outbound: Outbound,
    build_settings: Callable[[], BuildSettings],
    egress: Callable[[], EgressSettings],
    shape_table: Callable[[], Sequence[Shape]],
) -> Routes:
    api = Routes("Builds")

    async def _get(call: Call, build_id: str, wait: float) -> Build:
        job = await jobs.finished(call.tenant, build_id, wait, BUILD)
        return _show(engine, job, await call.read(lambda db: runs.of_job(db, call.tenant, build_id)))

    async def _await_build(call: Call, build: Build, query: WaitQuery) -> Build:
        return await _get(call, build.id, query.wait)

    async def _submit(call: Call, body: NewBuild, terms: ReleaseContract | None, query: WaitQuery) -> Build:
        settings = build_settings()
        engine.check_room(call.tenant)
        if (body.timeout_seconds or 0) > settings.max_timeout_seconds:
            raise invalid("timeout_seconds", f"may be {settings.max_timeout_seconds:g} at most on this host")
        spec = BuildSpec(
            recipe=Recipe(**body.model_dump(include=set(Recipe.model_fields))),
            name=_name(body.name, body.repository),
            shape=_shape(engine, shape_table(), body.shape or settings.shape, call.tenant, body.pool),
            timeout_seconds=body.timeout_seconds or settings.max_timeout_seconds,
            repository=body.repository,
            folder=body.folder,
            terms=terms,
        )
        # Check the secrets now, and not after the fetch.
        masks([await secrets.read(call.tenant, name) for name in body.secrets.values()])
        inputs = [await blobs.named(call.tenant, body.folder, "folder")] if body.folder else []
        if body.repository:
            listed = AllowList(egress().build)
            found = await remote.resolve(outbound, settings, listed, call.tenant, body.repository, body.ref)
            spec = spec.model_copy(update=asdict(found))
        build = await call.commit(
            lambda db: _show(engine, jobs.add(db, call.tenant, BuildWorkflow, spec, inputs=inputs), [])
        )
        return await _await_build(call, build, query) if query.wait else build

    @api.post("/v1/organizations/<tenant>/harness-builds", status=202, refresh=_await_build)
    async def create_harness_build(call: Call, tenant: str, body: NewHarnessBuild, query: WaitQuery) -> Build:
        """Build a repository's commit into a harness release. The ref is resolved now, and is not stored."""
        _check_own(call, tenant)
        terms = ReleaseContract(**body.model_dump(include=set(ReleaseContract.model_fields)))
        await releases.check_terms(schemas, call.tenant, terms)
        return await _submit(
            call, NewBuild(**body.model_dump(include=set(NewBuild.model_fields))), terms, query
        )

    @api.get("/v1/organizations/<tenant>/harness-builds/<build_id>")
    async def get_harness_build(call: Call, tenant: str, build_id: str, query: WaitQuery) -> Build:
        """Get a build, as `GET /v1/builds/{build_id}` does."""
        _check_own(call, tenant)
        return await _get(call, build_id, query.wait)

    @api.post("/v1/builds", status=202, refresh=_await_build)
    async def create_build(call: Call, body: NewBuild, query: WaitQuery) -> Build:
        """Build a repository's commit or an uploaded folder into an image."""
        return await _submit(call, body, None, query)

    @api.get("/v1/builds")
    async def list_builds(call: Call, query: PageQuery) -> Page[Build]:
        """List builds of both kinds, newest first."""

        def read(db: Db) -> tuple[list[tuple[JobRecord, list[RunRecord]]], str | None]:
            found, following = job_rows.page(db, call.tenant, BUILD, query.cursor, query.limit)
            return [
                (job, runs.of_job(db, call.tenant, job.id)) for job in found if BuildWorkflow.can_read(job)
            ], following

        found, following = await call.read(read)
        return Page(items=[_show(engine, *each) for each in found], next_cursor=following)

    @api.get("/v1/builds/<build_id>")
    async def get_build(call: Call, build_id: str, query: WaitQuery) -> Build:
        """Get a build."""
        return await _get(call, build_id, query.wait)

    @api.post("/v1/builds/<build_id>/cancel", status=200)
    async def cancel_build(call: Call, build_id: str) -> Build:
        """Cancel a build. A finished build stays as it is."""
        await call.write(lambda db: jobs.cancel(db, call.tenant, build_id, BUILD))
        return await _get(call, build_id, CANCEL_SECONDS)

    @api.get("/v1/builds/<build_id>/log", download="text/plain")
    async def get_build_log(call: Call, build_id: str) -> Response:
        """Get all that the build has printed so far."""
        await call.read(lambda db: job_rows.get(db, call.tenant, build_id, BUILD))
        return streams.plain_text(await call.read(lambda db: read_log(db, call.tenant, build_id)))

    @api.get("/v1/builds/<build_id>/events", download=streams.EVENT_STREAM)
    async def follow_build(call: Call, build_id: str, query: EventQuery) -> Response:
        """Follow a build's events: `output`, and finally `finished`."""
        await call.read(lambda db: job_rows.get(db, call.tenant, build_id, BUILD))
        return event_streams.follow(call, build_id, query)

    return api
