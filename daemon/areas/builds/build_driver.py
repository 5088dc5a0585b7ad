"""The second run of a build: buildah turns a context into an image, which is then taken like any import."""

import sys
from collections.abc import Callable

from pinfold.daemon.areas.builds import bases
from pinfold.daemon.areas.builds.bases import Base
from pinfold.daemon.areas.builds.guests import WORK, run_guest
from pinfold.daemon.areas.builds.specs import BakeSpec, BuildFailure, Built
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report, RunRecord, StorageUnavailable
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.images.chunk_file import as_file
from pinfold.daemon.services.secrets import Secrets
from pinfold.daemon.workers.registry import Registry
from pinfold.daemon.workers.streams import download
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.builds import dockerfile
from pinfold.protocols.builds.masks import masks
from pinfold.protocols.builds.transcript import Transcript
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB, Kind
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadFiles, HostFault, NoSuchFile, SandboxLost
from pinfold.protocols.worker.facts import TreeSize
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import (
    CacheKey,
    CacheLimits,
    CacheMount,
    File,
    SandboxSpec,
    Scratch,
    SecurityProfile,
    Tar,
)

#: What a build adds counts against its disk. A cache that has grown past this much of that disk is dropped.
MAX_CACHE_FRACTION = 0.5
MAX_CACHE_ENTRIES = 300_000
MAX_LOADED_BASES = 10_000

_CACHE, _CACHE_GROUP = "/cache", "builds"
_DAY_SECONDS = 86_400
_MOUNTS = (Scratch(WORK), Scratch("/run"), Scratch("/tmp", mode=0o1777), Scratch("/var"), Scratch("/var/tmp"))


def _cache_key(tenant: str) -> CacheKey:
    """Return the key of buildah's storage. A RUN step can write to it, so it is never shared between tenants."""
    return CacheKey(_CACHE_GROUP, tenant, "layers")


async def sweep_caches(workers: Registry, settings: Callable[[], BuildSettings]) -> None:
    await workers.trim_caches(_CACHE_GROUP, CacheLimits(settings().cache_days * _DAY_SECONDS))


async def _loaded_bases(box: Sandbox) -> set[str]:
    """The ids of the images that the cache holds already."""
    try:
        marks = await box.list_files(_CACHE, "loaded", MAX_LOADED_BASES)
    except (NoSuchFile, BadFiles):
        return set()
    return {mark.path.removeprefix(b"loaded/").decode(errors="replace") for mark in marks}


def _options(spec: BakeSpec) -> list[str]:
    recipe = spec.build.recipe
    options = [f"--build-arg={name}={value}" for name, value in recipe.build_args.items()]
    options += [f"--secret=id={mount},src={WORK}/secrets/{mount}" for mount in recipe.secrets]
    if recipe.target:
        options.append(f"--target={recipe.target}")
    if not spec.use_cached_steps:
        options.append("--no-cache")
    if spec.filtered:
        options.append("--ignorefile=/dev/null")
    return options


class BakeDriver(Driver[BakeSpec]):
    name = "build-bake"
    kind = Kind.BUILD
    spec = BakeSpec

    def __init__(
        self,
        blobs: Blobs,
        images: Images,
        events: EventLog,
        secrets: Secrets,
        egress: Callable[[], EgressSettings],
    ) -> None:
        self._blobs = blobs
        self._images = images
        self._events = events
        self._secrets = secrets
        self._egress = egress

    @classmethod
    def needs_trust(cls, spec: BakeSpec) -> bool:
        return bool(spec.build.recipe.secrets)

    def sandbox(self, run: RunRecord, spec: BakeSpec) -> SandboxSpec:
        cache = CacheMount(_CACHE, _cache_key(run.tenant), writable=True, fresh=spec.build.recipe.no_cache)
        return SandboxSpec(
            run.tenant, run.runner, run.shape, (*_MOUNTS, cache), SecurityProfile.BUILD, user=0
        )

    async def run(self, attempt: Attempt, box: Sandbox, spec: BakeSpec) -> Report:
        build, disk_bytes = spec.build, attempt.run.shape.disk_mb * MB
        cache_limit = TreeSize(int(disk_bytes * MAX_CACHE_FRACTION), MAX_CACHE_ENTRIES)
        attempt.allow(build.timeout_seconds)
        reachable = self._egress().build
        secrets = {
            mount: await self._secrets.read(attempt.tenant, name)
            for mount, name in build.recipe.secrets.items()
        }
        hidden = masks(secrets.values())
        try:
            described, missing = await self._describe_bases(box, spec, bool(reachable))
            # No quota is watched before the guest starts, and many bases may share one large layer.
            if sum(layer.size for base in missing for layer in base.packed_layers) >= disk_bytes:
                await box.save_cache(_CACHE, "", _cache_key(attempt.tenant), cache_limit)
                return Report(Exit(Ending.OUT_OF_DISK, detail="Its base images do not fit its disk."))
            await self._fill(attempt, box, spec, described, missing)
        except (FileNotFoundError, HostFault):
            await self._await_bases(spec)  # A refused base has lost its files. This raises the reason.
            raise
        await box.put([File(WORK, f"secrets/{mount}", value, 0o400) for mount, value in secrets.items()])
        order = {
            "load": [base.image_id for base in missing],
            "options": _options(spec),
            "authorities": bases.AUTHORITIES,
            "base_layers": {
                diff_id: layer for base in described.values() for diff_id, layer in base.layers.items()
            },
        }
        transcript = Transcript(hidden | {base.image_id: name for name, base in described.items()})
        exit = await run_guest(
            attempt, box, self._events, "build", order, {}, build.timeout_seconds, transcript, reachable
        )
        # After a kill, buildah's storage may be half written.
        if exit.ending is Ending.EXITED:
            await box.save_cache(_CACHE, "", _cache_key(attempt.tenant), cache_limit)
        if exit.ending is not Ending.EXITED or exit.exit_code != 0:
            return Report(
                exit, data=BuildFailure(step=transcript.step, output=transcript.output).model_dump()
            )
        return Report(exit, data=(await self._take_image(attempt, box, spec)).model_dump())

    async def _describe_bases(
        self, box: Sandbox, spec: BakeSpec, has_egress: bool
    ) -> tuple[dict[str, Base], list[Base]]:
        """Return the bases by their names in the Dockerfile, and a list of those that buildah has yet to load."""
        store, loaded = self._images.blob_store, await _loaded_bases(box)
        described = {
            name: await in_thread(bases.describe, store, digest, has_egress)
            for name, digest in spec.bases.items()
        }
        return described, list(
            {b.image_id: b for b in described.values() if b.image_id not in loaded}.values()
        )

    async def _fill(
        self, attempt: Attempt, box: Sandbox, spec: BakeSpec, described: dict[str, Base], missing: list[Base]
    ) -> None:
        text = await self._blobs.read(await attempt.blob(spec.dockerfile))
        swapped = await in_thread(
            lambda: dockerfile.swap_images(
                dockerfile.decode(text),
                spec.build.recipe.build_args,
                ARCHITECTURE,
                lambda name: described[name].image_id,
            )
        )
        files = [
            File(WORK, "Dockerfile", swapped.encode()),
            File(WORK, "context.tar", await attempt.source(spec.context)),
        ]
        await attempt.put(box, [*files, *(file for base in missing for file in bases.files(base, WORK))])

    async def _take_image(self, attempt: Attempt, box: Sandbox, spec: BakeSpec) -> Built | BuildFailure:
        try:
            await self._await_bases(spec)
            # The import has limits of its own.
            async with download(box, WORK, Tar("image"), sys.maxsize) as layout:
                view = await self._images.add(attempt.tenant, as_file(layout), spec.build.name, "build")
        except (NoSuchFile, BadFiles):
            return BuildFailure(failure=Failure(code="invalid_image", detail="The build left no image."))
        except StorageUnavailable:
            raise
        except Problem as problem:
            if isinstance(problem.__cause__, SandboxLost):
                raise problem.__cause__ from None
            return BuildFailure(failure=Failure(code=problem.code, detail=problem.detail))
        return Built(image=view.image, runtime_digest=view.runtime_digest)

    async def _await_bases(self, spec: BakeSpec) -> None:
        for digest in spec.bases.values():
            await self._images.ready(digest)
