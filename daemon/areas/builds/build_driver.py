"""The second run of a build: buildah turns a context into an image, which is then taken like any import."""

from collections.abc import Callable
from pathlib import Path

import trio

from pinfold.daemon.areas.builds import bases
from pinfold.daemon.areas.builds.cache import LayerCaches, Loan
from pinfold.daemon.areas.builds.guests import WORK, run_guest
from pinfold.daemon.areas.builds.specs import BakeSpec, BuildFailure, Built
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report, StorageUnavailable
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.images.provisioner import as_problems
from pinfold.isolation.files import safe_paths
from pinfold.isolation.images.depot import ARCHITECTURE
from pinfold.isolation.linux.layout import Bind, Folder, Layout, SecurityProfile
from pinfold.protocols.api.builds import Recipe
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.builds import dockerfile
from pinfold.protocols.builds.transcript import Transcript
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB, Kind
from pinfold.protocols.problems import Problem

_FOLDERS = (Folder(WORK), Folder("/run"), Folder("/tmp", mode=0o1777), Folder("/var"), Folder("/var/tmp"))


class _NoRoom(Exception):
    pass


def _options(recipe: Recipe) -> list[str]:
    options = [f"--build-arg={name}={value}" for name, value in recipe.build_args.items()]
    return [*options, f"--target={recipe.target}"] if recipe.target else options


class BakeDriver(Driver[BakeSpec]):
    name = "build-bake"
    kind = Kind.BUILD
    spec = BakeSpec

    def __init__(
        self,
        blobs: Blobs,
        images: Images,
        events: EventLog,
        caches: LayerCaches,
        egress: Callable[[], EgressSettings],
    ) -> None:
        self._blobs = blobs
        self._images = images
        self._events = events
        self._caches = caches
        self._egress = egress

    async def run(self, attempt: Attempt, spec: BakeSpec) -> Report:
        build, disk_bytes = spec.build, attempt.run.shape.disk_mb * MB
        attempt.allow(build.timeout_seconds)
        async with self._caches.lend(
            attempt.tenant, attempt.id, disk_bytes, empty=build.recipe.no_cache
        ) as loan:
            layout = Layout(
                _FOLDERS, SecurityProfile.BUILD, user=0, binds=(Bind(loan.folder, "/cache", writable=True),)
            )
            work = (await attempt.sandbox(layout)).folder(WORK)
            await self._blobs.copy(await attempt.blob(spec.context), work / "context.tar")
            text = await self._blobs.read(await attempt.blob(spec.dockerfile))
            with as_problems():
                try:
                    order, names = await trio.to_thread.run_sync(self._fill, work, loan, spec, text)
                except _NoRoom:
                    loan.sound = True
                    return Report(Exit(Ending.OUT_OF_DISK, detail="Its base images do not fit its disk."))
                except FileNotFoundError:
                    await self._await_bases(spec)  # A base that was refused has lost its files, and says why.
                    raise
            transcript = Transcript(names)
            exit = await run_guest(
                attempt,
                self._events,
                "build",
                order,
                {},
                build.timeout_seconds,
                transcript,
                self._egress().build,
            )
            loan.sound = exit.ending is Ending.EXITED
        if exit.ending is not Ending.EXITED or exit.exit_code != 0:
            return Report(
                exit, data=BuildFailure(step=transcript.step, output=transcript.output).model_dump()
            )
        try:
            with safe_paths.open_folder(work, "image"):
                pass  # It is a folder, and no link to one of the host's.
            await self._await_bases(spec)
            view = await self._images.add(attempt.tenant, work / "image", build.name, "build")
        except StorageUnavailable:
            raise
        except (FileNotFoundError, safe_paths.UnsafePath):
            failure = Failure(code="invalid_image", detail="The build left no image.")
        except Problem as problem:
            failure = Failure(code=problem.code, detail=problem.detail)
        else:
            return Report(exit, data=Built(image=view.image, runtime_digest=view.runtime_digest).model_dump())
        return Report(exit, data=BuildFailure(failure=failure).model_dump())

    async def _await_bases(self, spec: BakeSpec) -> None:
        for digest in spec.bases.values():
            await self._images.ready(digest)

    def _fill(
        self, work: Path, loan: Loan, spec: BakeSpec, text: bytes
    ) -> tuple[dict[str, object], dict[str, str]]:
        """Gives the guest's order, and the name to show for each image id in its output."""
        depot, recipe = self._images.depot, spec.build.recipe
        described = {name: bases.describe(depot, digest) for name, digest in spec.bases.items()}
        missing = {
            base.image_id: name for name, base in described.items() if not loan.has_base(base.image_id)
        }
        # No disk budget is watched before the guest starts, and many bases may share one large layer.
        size = sum(
            layer.size for name in missing.values() for layer in depot.manifest(spec.bases[name]).layers
        )
        if size >= spec.build.shape.disk_mb * MB:
            raise _NoRoom

        def check() -> None:
            trio.from_thread.check_cancelled()
            self._images.loader.unpacker.check_room(work)

        for image_id, name in missing.items():
            bases.copy(depot, spec.bases[name], described[name], work / image_id, check)
        swapped = dockerfile.swap_images(
            dockerfile.decode(text), recipe.build_args, ARCHITECTURE, lambda name: described[name].image_id
        )
        (work / "Dockerfile").write_text(swapped, "utf-8")
        layers = {diff_id: layer for base in described.values() for diff_id, layer in base.layers.items()}
        order: dict[str, object] = {"load": list(missing), "options": _options(recipe), "base_layers": layers}
        return order, {base.image_id: name for name, base in described.items()}
