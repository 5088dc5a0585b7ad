"""A build as a job: fetch the source, pin the base images, run buildah, and mint the release."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio
from pydantic import BaseModel

from pinfold.daemon.areas.builds.build_driver import BakeDriver
from pinfold.daemon.areas.builds.fetch_driver import FetchDriver
from pinfold.daemon.areas.builds.guests import IMAGE
from pinfold.daemon.areas.builds.specs import BakeSpec, BuildFailure, BuildSpec, Built, Fetched
from pinfold.daemon.areas.harnesses import releases
from pinfold.daemon.engine.drivers import RETRIED_ATTEMPTS, Driver, NewRun
from pinfold.daemon.engine.jobs import Job, Workflow
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.readiness import Readiness
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.builds import Recipe
from pinfold.protocols.api.harnesses import BaseImage, Provenance
from pinfold.protocols.api.images import ImageView
from pinfold.protocols.builds import dockerfile, features
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.oci.references import BUILTIN, LOCAL, parse_name
from pinfold.protocols.problems import Problem
from pinfold.store import blobs, holds, images, jobs, runs
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.store import Store

ROOM_PAUSE_SECONDS = 0.25
_ADVICE = {
    Ending.TIMEOUT: " Give it more time.",
    Ending.OUT_OF_MEMORY: " Choose a larger shape.",
    Ending.OUT_OF_DISK: " Choose a larger shape.",
}


def failure_of(data: Any) -> BuildFailure | None:
    """Read the failure from a run's report data. Return None if the run succeeded."""
    return BuildFailure.model_validate(data or {}) if not data or "failure" in data else None


def _problem(step: str, exit: Exit, stop: BuildFailure) -> Problem:
    if stop.failure:
        return Problem(422, stop.failure.code, stop.failure.detail)
    where = f"The {step} stopped at {stop.step!r}." if stop.step else f"The {step} stopped."
    if exit.ending in (Ending.EXITED, Ending.SIGNALED):
        return Problem(422, f"{step}_failed", f"{where} Its output says why.")
    what = f"{where} {exit.describe('It')}" if stop.step else exit.describe(f"The {step}")
    return Problem(422, exit.ending.value, what + _ADVICE.get(exit.ending, ""))


def _read_dockerfile(data: bytes, recipe: Recipe, buildah: str) -> tuple[list[str], bool]:
    """Return a Dockerfile's images, and whether cached steps may be used. Refuse what this buildah cannot build."""
    text = dockerfile.decode(data)
    names = dockerfile.images(text, recipe.build_args, ARCHITECTURE)
    instructions = dockerfile.instructions(text, recipe.build_args, ARCHITECTURE, recipe.target)
    features.check(instructions, buildah)
    return names, features.cache_is_safe(instructions, buildah)


class BuildWorkflow(Workflow[BuildSpec]):
    name = "build"
    id_prefix = "hbld"
    spec = BuildSpec

    def __init__(self, store: Store, blobs: Blobs, images: Images, readiness: Readiness) -> None:
        self._store = store
        self._blobs = blobs
        self._images = images
        self._readiness = readiness

    async def run(self, job: Job, spec: BuildSpec) -> Built:
        async def run(step: str, driver: type[Driver[Any]], order: BaseModel, priority: int = 0) -> Any:
            pool = spec.recipe.pool
            new = NewRun(
                driver, order, IMAGE, spec.shape, priority=priority, pool=pool, max_attempts=RETRIED_ATTEMPTS
            )
            report = (await job.run(step, new)).report
            assert report is not None
            if stop := failure_of(report.data):
                raise _problem(step, report.exit, stop)
            return report.data

        fetched = Fetched.model_validate(await run("fetch", FetchDriver, spec))
        text = await self._blobs.read(await self._blobs.get(job.tenant, fetched.dockerfile))
        names, cached = await in_thread(_read_dockerfile, text, spec.recipe, fetched.buildah)
        # Every download is begun before any is awaited.
        pinned = {name: await self._pin(job, name) for name in names}
        for name, view in pinned.items():
            await self._await_base(job, name, view)
        digests = {name: view.runtime_digest for name, view in pinned.items()}
        order = BakeSpec(**dict(fetched), build=spec, bases=digests, use_cached_steps=cached)
        # This goes ahead of the tenant's other fetches, or all of their contexts would be stored at once.
        built = Built.model_validate(await run("build", BakeDriver, order, priority=1))
        bases = [BaseImage(reference=n, digest=view.image.partition("@")[2]) for n, view in pinned.items()]

        def mint(db: Db) -> str | None:
            if not (spec.terms and spec.repository and spec.commit):
                return None
            self._images.confirm(db, job.tenant, built.image, built.runtime_digest)
            provenance = Provenance(
                build_id=job.id, repository=spec.repository, commit=spec.commit, bases=bases
            )
            return releases.mint(db, job.tenant, spec.terms, built.image, built.runtime_digest, provenance).id

        # A cancel that comes now is too late: a build that minted a release has succeeded.
        with trio.CancelScope(shield=True):
            release = await job.once("mint", mint)
        return built.model_copy(update={"bases": bases, "release": release})

    @asynccontextmanager
    async def _naming(self, base: str) -> AsyncIterator[None]:
        try:
            yield
        except Problem as problem:
            if self._readiness.draining:
                await trio.sleep_forever()  # The next start takes it up again.
            raise Problem(
                problem.status, problem.code, f"The base image {base[:255]!r}: {problem.detail}"
            ) from None

    async def _pin(self, job: Job, name: str) -> ImageView:
        """Resolve a base's name once for this build, and hold that image against collection."""
        step = f"base {name}"
        async with self._naming(name):
            if earlier := await self._store.read(lambda db: jobs.recall(db, job.record, step)):
                view = ImageView.model_validate(earlier[0])
            else:
                view = await self._in_turn(job.tenant, name)

                def keep(db: Db) -> object:
                    holds.hold(db, job.tenant, job.id, view.runtime_digest)
                    return view.model_dump(mode="json")

                await job.once(step, keep)
            await job.emit(step, "output", {"text": f"{name} is {view.image}\n"})
        return view

    async def _await_base(self, job: Job, name: str, view: ImageView) -> None:
        catalog, digest = self._images, view.runtime_digest
        async with self._naming(name):
            # buildah unpacks its own copy, so it need not wait for the daemon's.
            await catalog.loader.fetched(digest)
            await self._store.read(lambda db: catalog.confirm(db, job.tenant, view.image, digest))

    async def _in_turn(self, tenant: str, name: str) -> ImageView:
        """Find a base image. If the tenant has too many pulls in progress, wait for room instead of failing."""
        while True:
            try:
                return await self._find(tenant, name)
            except Problem as problem:
                if problem.code != "too_many_images":
                    raise
            await trio.sleep(ROOM_PAUSE_SECONDS)

    async def _find(self, tenant: str, name: str) -> ImageView:
        reference, catalog = parse_name(name), self._images
        if reference.digest or reference.registry == BUILTIN:
            return await catalog.register(tenant, name)
        if reference.registry != LOCAL:
            return await self._pull(tenant, name)
        if (view := await self._store.read(lambda db: images.named(db, tenant, name))) is None:
            advice = "`pinfold image list` shows your images' names and digests."
            raise Problem(422, "image_not_found", f"You have no such image. {advice}")
        return view

    async def _pull(self, tenant: str, name: str) -> ImageView:
        """Pull a base. A short name always means Docker Hub, or a tenant's own build could stand in for `python`."""
        try:
            return await self._images.pull(tenant, parse_name(name))
        except Problem as problem:
            own = await self._store.read(lambda db: images.named(db, tenant, name))
            if own and own.source != "registry":
                problem.detail += f" For your own image of that name, write {own.image}."
            raise

    def on_finish(self, db: Db, job: JobRecord) -> None:
        holds.let_go(db, job.tenant, job.id)
        for owner in (job.id, *(run.id for run in runs.of_job(db, job.tenant, job.id))):
            blobs.drop(db, job.tenant, owner)
