"""Routes for harness releases, profiles and conformance."""

from collections.abc import Callable, Mapping, Sequence

from pinfold.daemon.areas.harnesses import conformance, launch, releases
from pinfold.daemon.areas.harnesses.conformance import ConformanceSpec, ConformanceWorkflow
from pinfold.daemon.config.agents import ModelRoute
from pinfold.daemon.engine.jobs import Jobs
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.protocols.acp import revisions
from pinfold.protocols.acp.pins import SCRIPTED_ROUTE
from pinfold.protocols.api.harnesses import (
    Conformance,
    Contract,
    NewConformance,
    NewProfile,
    NewRelease,
    Profile,
    ProfilePatch,
    Release,
    Revision,
    Subject,
    VersionQuery,
)
from pinfold.protocols.api.host import Signed
from pinfold.protocols.api.pages import Page, PageQuery, WaitQuery
from pinfold.protocols.limits import Shape
from pinfold.protocols.problems import Problem
from pinfold.scheduler.machine import Scheduler
from pinfold.store import harnesses, holds
from pinfold.store import jobs as job_rows
from pinfold.store.db import Db

CANCEL_SECONDS = 10
_WORKFLOW = ConformanceWorkflow.name


def routes(
    jobs: Jobs,
    images: Images,
    schemas: SchemaValidator,
    scheduler: Scheduler,
    models: Callable[[], Mapping[str, ModelRoute]],
    shape_table: Callable[[], Sequence[Shape]],
) -> Routes:
    api = Routes("Harnesses")

    @api.post("/v1/harness-releases")
    async def create_release(call: Call, body: NewRelease) -> Release:
        """Register a pinned image and how to run it. The same digest and terms give the same release."""
        digest = (await releases.admit(images, schemas, call.tenant, body)).runtime_digest
        return await call.commit(lambda db: releases.mint(db, call.tenant, body, body.image, digest))

    @api.get("/v1/harness-releases")
    async def list_releases(call: Call, query: PageQuery) -> Page[Release]:
        """List releases, newest first."""
        return await call.read(lambda db: harnesses.releases(db, call.tenant, query))

    @api.get("/v1/harness-releases/<release_id>")
    async def get_release(call: Call, release_id: str) -> Release:
        """Get a release."""
        return await call.read(lambda db: harnesses.release(db, call.tenant, release_id))

    @api.delete("/v1/harness-releases/<release_id>")
    async def delete_release(call: Call, release_id: str) -> Release:
        """Delete a release that no version of any profile uses, so that its image can be collected."""

        def delete(db: Db) -> Release:
            release = harnesses.remove_release(db, call.tenant, release_id)
            holds.let_go(db, call.tenant, release.id)
            return release

        return await call.commit(delete)

    @api.post("/v1/harness-profiles")
    async def create_profile(call: Call, body: NewProfile) -> Profile:
        """Give a release and its configuration a stable name."""
        release = await call.read(lambda db: harnesses.release(db, call.tenant, body.release))
        await releases.check_configuration(schemas, call.tenant, release, body.configuration)

        def add(db: Db) -> Profile:
            return harnesses.add_profile(
                db, call.tenant, body.name, Revision(**dict(body), version=1, revised_at=db.now)
            )

        return await call.commit(add)

    @api.get("/v1/harness-profiles")
    async def list_profiles(call: Call, query: PageQuery) -> Page[Profile]:
        """List profiles, each at its newest version."""
        return await call.read(lambda db: harnesses.profiles(db, call.tenant, query))

    @api.get("/v1/harness-profiles/<name>")
    async def get_profile(call: Call, name: str, query: VersionQuery) -> Profile:
        """Get a profile by name or id."""
        return await call.read(lambda db: harnesses.profile(db, call.tenant, name, query.version))

    @api.get("/v1/harness-profiles/<name>/revisions")
    async def list_revisions(call: Call, name: str, query: PageQuery) -> Page[Profile]:
        """List a profile's versions, newest first."""
        return await call.read(lambda db: harnesses.revisions(db, call.tenant, name, query))

    @api.get("/v1/harness-profiles/<name>/evidence")
    async def get_profile_evidence(call: Call, name: str, query: VersionQuery) -> Signed:
        """Get the signed evidence that a version passed conformance."""
        if signed := await call.read(lambda db: harnesses.evidence(db, call.tenant, name, query.version)):
            return signed
        detail = f"That version has not passed conformance. Run `pinfold harness verify {name} --wait`."
        raise Problem(409, "not_verified", detail)

    @api.patch("/v1/harness-profiles/<name>")
    async def update_profile(call: Call, name: str, body: ProfilePatch) -> Profile:
        """Add a version, if the profile is still at `expected_version`. The new version is not verified."""
        tenant = call.tenant
        before = await call.read(lambda db: harnesses.profile(db, tenant, name))
        planned = revisions.revise(before, body, before.revised_at)
        release = await call.read(lambda db: harnesses.release(db, tenant, planned.release))
        await releases.check_configuration(schemas, tenant, release, planned.configuration)

        def patch(db: Db) -> Profile:
            revision = revisions.revise(harnesses.profile(db, tenant, before.id), body, db.now)
            return harnesses.add_revision(db, tenant, before.id, revision)

        return await call.commit(patch)

    @api.delete("/v1/harness-profiles/<name>")
    async def delete_profile(call: Call, name: str) -> Profile:
        """Delete a profile that no agent uses, with all of its versions."""
        return await call.commit(lambda db: harnesses.remove_profile(db, call.tenant, name))

    async def _subject(call: Call, body: NewConformance) -> Subject:
        tenant = call.tenant
        shape, model = launch.shape_name(shape_table(), scheduler, body.shape), body.model or SCRIPTED_ROUTE
        if body.trial is not None:
            contract, configuration = (
                await releases.admit(images, schemas, tenant, body.trial),
                body.configuration or {},
            )
            await releases.check_configuration(schemas, tenant, contract, configuration)
            return Subject(
                tenant=tenant,
                name=body.name,
                contract=contract,
                configuration=configuration,
                shape=shape,
                model=model,
            )
        profile, release = await call.read(
            lambda db: launch.harness(db, tenant, body.profile or "", body.version)
        )
        return Subject(
            **profile.model_dump(include={"name", "version", "release", "driver", "configuration"}),
            tenant=tenant,
            profile=profile.id,
            contract=Contract(**dict(release)),
            shape=shape,
            model=model,
        )

    async def _await_conformance(call: Call, reply: Conformance, query: WaitQuery) -> Conformance:
        return await get_harness_conformance(call, reply.id, query)

    @api.post("/v1/harness-conformances", status=202, refresh=_await_conformance)
    async def create_harness_conformance(call: Call, body: NewConformance, query: WaitQuery) -> Conformance:
        """Run conformance on a version of a profile, or on an image that is not registered."""
        subject = await _subject(call, body)
        launch.check_route(models(), call.tenant, subject.model, subject.contract)
        spec = ConformanceSpec(subject=subject, timeout_seconds=body.timeout_seconds)
        started = await call.commit(
            lambda db: conformance.show(jobs.add(db, call.tenant, ConformanceWorkflow, spec))
        )
        return await _await_conformance(call, started, query)

    @api.get("/v1/harness-conformances")
    async def list_harness_conformances(call: Call, query: PageQuery) -> Page[Conformance]:
        """List conformance tests, newest first."""
        found, following = await call.read(
            lambda db: job_rows.page(db, call.tenant, _WORKFLOW, query.cursor, query.limit)
        )
        return Page(
            items=[conformance.show(job) for job in found if ConformanceWorkflow.can_read(job)],
            next_cursor=following,
        )

    @api.get("/v1/harness-conformances/<conformance_id>")
    async def get_harness_conformance(call: Call, conformance_id: str, query: WaitQuery) -> Conformance:
        """Get a conformance test, with its findings and signed evidence once it is finished."""
        return conformance.show(await jobs.finished(call.tenant, conformance_id, query.wait, _WORKFLOW))

    @api.post("/v1/harness-conformances/<conformance_id>/cancel", status=200)
    async def cancel_harness_conformance(call: Call, conformance_id: str) -> Conformance:
        """Cancel a conformance test. A finished test stays as it is."""
        await call.write(lambda db: jobs.cancel(db, call.tenant, conformance_id, _WORKFLOW))
        return await get_harness_conformance(call, conformance_id, WaitQuery(wait=CANCEL_SECONDS))

    return api
