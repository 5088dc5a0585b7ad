"""The work that makes one image runnable: fetch the blobs that are missing, and unpack them under limits."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import trio

from pinfold.daemon.config.images import ImagesConfig
from pinfold.daemon.services.disk import DiskSpace
from pinfold.daemon.services.images import registries
from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.daemon.services.images.repository import Login, Repository
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.files.faults import host_fault
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.images import ImageProgress
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.images import ImageDefaults
from pinfold.protocols.oci.manifests import Descriptor, Manifest, bad_image
from pinfold.protocols.oci.references import Reference
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadImage, HostDiskFull, HostFault, HostUnavailable, SandboxLost
from pinfold.protocols.worker.facts import TreeSize
from pinfold.protocols.worker.interface import Worker
from pinfold.store import images
from pinfold.store.store import StorageUnavailable, Store

#: The most downloads at once for each image. This is Docker's default.
MAX_DOWNLOADS = 3
#: The most layers unpacked at once for each image. Each is held to the room that those before it have left.
MAX_UNPACKING = max(2, min(len(os.sched_getaffinity(0)), 8))
PROGRESS_SECONDS = 0.1


@dataclass(slots=True)
class Progress:
    """A pull's progress in packed bytes, by blob."""

    downloaded: dict[str, int] = field(default_factory=dict)
    unpacked: dict[str, int] = field(default_factory=dict)
    #: Set once every blob is here and verified, or the work has ended.
    fetched: trio.Event = field(default_factory=trio.Event)
    #: The fault of the host that it last had to wait out.
    setback: str | None = None

    def view(self) -> ImageProgress:
        return ImageProgress(
            downloaded_bytes=sum(self.downloaded.values()), unpacked_bytes=sum(self.unpacked.values())
        )


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an image's blobs come from. Without a login, the registry has served the reference anonymously."""

    reference: Reference
    #: A tenant's login. What it fetches is shared with nobody.
    login: Login | None = field(default=None, repr=False)
    #: The sizes of the blobs which that tenant has already.
    owned: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Provisioned:
    image: ImageDefaults
    #: The bytes that each layer unpacked to.
    sizes: dict[str, int]


@contextlib.contextmanager
def as_problems() -> Iterator[None]:
    try:
        yield
    except (BadImage, HostFault, SandboxLost, OSError, ExceptionGroup) as raised:
        error = first_error(raised)
        if isinstance(error, BadImage):
            raise bad_image(f"The image cannot be used: {error}.") from None
        if not isinstance(error, HostFault | SandboxLost | OSError):
            raise error from error.__cause__
        cause = host_fault(error) if isinstance(error, OSError) else error
        if isinstance(cause, HostDiskFull):
            raise StorageUnavailable(cause) from None
        detail = f"The host could not prepare the image: {str(cause).rstrip('.')}. Try again, or tell the operator."
        raise Problem(503, "image_unavailable", detail) from cause


def may_pass(problem: Problem) -> bool:
    """Whether the host is at fault, and not the image or its registry."""
    return isinstance(problem, StorageUnavailable) or isinstance(problem.__cause__, HostUnavailable)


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
        self,
        outbound: Outbound,
        config: Callable[[], ImagesConfig],
        store: Store,
        blob_store: ImageBlobStore,
        worker: Worker,
        disk: DiskSpace,
    ) -> None:
        self._outbound = outbound
        self._config = config
        self._store = store
        self._blob_store = blob_store
        self._worker = worker
        self._disk = disk

    def check_room(self, manifest: Manifest | None = None) -> None:
        """Refuse an image that would reach into the disk's headroom, counting the manifest's blobs."""
        self._disk.check_bulk(sum(manifest.blobs.values()) if manifest else 0)

    def check_size(self, manifest: Manifest) -> None:
        if (size := sum(manifest.blobs.values())) > self._config().max_size_mb * MB:
            limit = f"images.max_size_mb is {self._config().max_size_mb}"
            raise Problem(413, "image_too_large", f"The image is {-(-size // MB)} MB packed, and {limit}.")

    async def _fetch(
        self, source: Repository, origin: Origin, image: str, blob: Descriptor, progress: Progress
    ) -> None:
        def report(size: int) -> None:
            progress.downloaded[blob.digest] = size
            self.check_room()

        # A private blob is fetched even if it is here: the registry must prove that it has it too.
        shared = origin.owned.get(blob.digest) == blob.size or await self._store.read(
            lambda db: images.is_public(db, blob.digest, blob.size)
        )
        if not (shared and self._blob_store.blob(blob.digest).exists()):
            draft = self._blob_store.draft()
            try:
                await source.download(blob, draft, report)
                await in_thread(draft.keep)
            finally:
                with trio.CancelScope(shield=True):
                    await in_thread(draft.close)
        if origin.login is None:
            await self._store.write(lambda db: images.mark_public(db, image, blob.digest))

    async def provision(
        self, digest: str, manifest: Manifest, origin: Origin | None, progress: Progress, *, new: bool = True
    ) -> Provisioned:
        """Fetch and unpack an image. This raises only Problem.

        With no `origin`, the blobs are all here already. An image that is not `new` may use the disk's headroom.
        """
        with as_problems():
            async with contextlib.AsyncExitStack() as stack:
                download = None
                if origin:
                    self.check_size(manifest)
                    self.check_room(manifest)
                    repository = await stack.enter_async_context(
                        registries.for_pull(
                            self._outbound, self._config(), origin.reference, origin.login, known_public=True
                        )
                    )
                    download = partial(self._fetch, repository, origin, digest, progress=progress)
                return await self._provision(digest, manifest, download, progress, new)

    async def _follow_unpacking(self, digest: str, progress: Progress, new: bool) -> None:
        while True:
            await trio.sleep(PROGRESS_SECONDS)
            if new:
                self.check_room()
            progress.unpacked[digest] = await self._worker.unpack_progress(digest) or progress.unpacked.get(
                digest, 0
            )

    async def _provision(
        self,
        digest: str,
        manifest: Manifest,
        download: Callable[[Descriptor], Awaitable[None]] | None,
        progress: Progress,
        new: bool,
    ) -> Provisioned:
        downloads, unpacking = trio.Semaphore(MAX_DOWNLOADS), trio.Semaphore(MAX_UNPACKING)
        sizes: dict[str, TreeSize] = {}
        missing = set(manifest.blobs)

        def room() -> TreeSize:
            return TreeSize(
                self._config().max_unpacked_mb * MB - sum(size.bytes for size in sizes.values()),
                self._config().max_files - sum(size.files for size in sizes.values()),
            )

        async def fetch(blob: Descriptor) -> None:
            if download:
                async with downloads:
                    await download(blob)
            progress.downloaded[blob.digest] = blob.size
            missing.discard(blob.digest)
            if not missing:
                progress.fetched.set()

        async def layer(blob: Descriptor) -> None:
            await fetch(blob)
            async with unpacking, trio.open_nursery() as nursery:
                nursery.start_soon(self._follow_unpacking, blob.digest, progress, new)
                sizes[blob.digest] = await self._worker.unpack_layer(blob.digest, room())
                nursery.cancel_scope.cancel()
            progress.unpacked[blob.digest] = blob.size
            if new:
                self.check_room()
            if room().bytes < 0:
                raise BadImage("its layers unpack to more than images.max_unpacked_mb allows")
            if room().files < 0:
                raise BadImage("its layers hold more files than images.max_files allows")

        # The config comes first: it may show that the image is for another platform.
        await fetch(manifest.config)
        config = await in_thread(self._blob_store.config, manifest)
        progress.unpacked[manifest.config.digest] = manifest.config.size
        await _all(partial(layer, blob) for blob in {blob.digest: blob for blob in manifest.layers}.values())
        await self._worker.load_image(digest)
        return Provisioned(ImageDefaults.of(config), {blob: size.bytes for blob, size in sizes.items()})
