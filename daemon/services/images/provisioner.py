"""The work that makes one image runnable: fetch the blobs that are missing, and unpack them under limits."""

import contextlib
import errno
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import trio

from pinfold.daemon.config.images import ImagesConfig
from pinfold.daemon.services.images import registries
from pinfold.daemon.services.images.repository import Repository
from pinfold.isolation.files.tar_stream import BadImage
from pinfold.isolation.images.depot import Depot
from pinfold.isolation.images.layer import Size
from pinfold.isolation.images.unpacker import Unpacker
from pinfold.isolation.linux.image import Image
from pinfold.protocols.api.images import ImageProgress
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.manifests import Descriptor, Manifest, bad_image
from pinfold.protocols.oci.references import Reference
from pinfold.protocols.problems import Problem
from pinfold.store import images
from pinfold.store.store import StorageUnavailable, Store

#: For each image. Docker's default.
MAX_DOWNLOADS = 3


@dataclass(slots=True)
class Progress:
    """Packed bytes, by blob."""

    downloaded: dict[str, int] = field(default_factory=dict)
    unpacked: dict[str, int] = field(default_factory=dict)
    #: Set once every blob is here and verified, or the work has ended.
    fetched: trio.Event = field(default_factory=trio.Event)

    def view(self) -> ImageProgress:
        return ImageProgress(
            downloaded_bytes=sum(self.downloaded.values()), unpacked_bytes=sum(self.unpacked.values())
        )


@dataclass(frozen=True, slots=True)
class Provisioned:
    image: Image
    #: The bytes that each layer unpacked to.
    sizes: dict[str, int]


@contextlib.contextmanager
def as_problems() -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise bad_image(f"The image cannot be used: {error}.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageUnavailable(error.strerror) from None
        detail = f"The host could not prepare the image: {error.strerror}. Try again, or tell the operator."
        raise Problem(503, "image_unavailable", detail) from error


async def _all(steps: Iterable[Callable[[], Awaitable[None]]]) -> None:
    """Run the steps at once. The first problem stops the rest and is raised as itself."""
    problems: list[Problem] = []

    async def run(step: Callable[[], Awaitable[None]]) -> None:
        try:
            with as_problems():
                await step()
        except Problem as problem:
            problems.append(problem)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for step in steps:
            nursery.start_soon(run, step)
    if problems:
        raise problems[0]


class Provisioner:
    def __init__(
        self, config: Callable[[], ImagesConfig], store: Store, depot: Depot, unpacker: Unpacker
    ) -> None:
        self._config = config
        self._store = store
        self._depot = depot
        self._unpacker = unpacker

    def check_size(self, manifest: Manifest) -> None:
        if (size := sum(manifest.blobs.values())) > self._config().max_size_mb * MB:
            limit = f"images.max_size_mb is {self._config().max_size_mb}"
            raise Problem(413, "image_too_large", f"The image is {-(-size // MB)} MB packed, and {limit}.")

    async def _fetch(self, source: Repository, image: str, blob: Descriptor, progress: Progress) -> None:
        def report(size: int) -> None:
            progress.downloaded[blob.digest] = size
            self._unpacker.check_room(self._depot.blobs)

        # A private blob is fetched even if it is here: the registry must prove that it has it too.
        shared = await self._store.read(lambda db: images.is_public(db, blob.digest, blob.size))
        if not (shared and self._depot.blob(blob.digest).exists()):
            draft = self._depot.draft()
            try:
                await source.download(blob, draft, report)
                await trio.to_thread.run_sync(draft.keep)
            finally:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(draft.close)
        await self._store.write(lambda db: images.mark_public(db, image, blob.digest))

    async def provision(
        self, digest: str, manifest: Manifest, source: Reference | None, progress: Progress
    ) -> Provisioned:
        """With no `source`, the blobs are all here. Raises only Problem."""
        with as_problems():
            async with contextlib.AsyncExitStack() as stack:
                repository = None
                if source:
                    self.check_size(manifest)
                    repository = await stack.enter_async_context(registries.for_pull(self._config(), source))
                return await self._provision(digest, manifest, repository, progress)

    async def _provision(
        self, digest: str, manifest: Manifest, source: Repository | None, progress: Progress
    ) -> Provisioned:
        downloads = trio.Semaphore(MAX_DOWNLOADS)
        sizes: dict[str, Size] = {}
        missing = set(manifest.blobs)

        def room() -> Size:
            return Size(
                self._config().max_unpacked_mb * MB - sum(size.bytes for size in sizes.values()),
                self._config().max_files - sum(size.files for size in sizes.values()),
            )

        async def fetch(blob: Descriptor) -> None:
            if source:
                async with downloads:
                    await self._fetch(source, digest, blob, progress)
            progress.downloaded[blob.digest] = blob.size
            missing.discard(blob.digest)
            if not missing:
                progress.fetched.set()

        async def layer(blob: Descriptor) -> None:
            await fetch(blob)
            report = partial(progress.unpacked.__setitem__, blob.digest)
            sizes[blob.digest] = (await self._unpacker.unpack(blob.digest, room, report)).size
            report(blob.size)
            if room().bytes < 0:
                raise BadImage("its layers unpack to more than images.max_unpacked_mb allows")
            if room().files < 0:
                raise BadImage("its layers hold more files than images.max_files allows")

        # The config comes first: it may show that the image is for another platform.
        await fetch(manifest.config)
        await trio.to_thread.run_sync(self._depot.config, manifest)
        progress.unpacked[manifest.config.digest] = manifest.config.size
        await _all(partial(layer, blob) for blob in {blob.digest: blob for blob in manifest.layers}.values())
        image = await trio.to_thread.run_sync(self._depot.image, digest)
        return Provisioned(image, {blob: size.bytes for blob, size in sizes.items()})
