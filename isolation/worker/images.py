"""The images that this worker can mount. Each is made ready on first use, from its digest alone."""

import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import trio

from pinfold.isolation.files.faults import host_fault
from pinfold.isolation.files.removal import remove_all
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.images.layer_cache import LayerCache
from pinfold.isolation.images.unpacker import Unpacker
from pinfold.isolation.linux import accounts
from pinfold.isolation.linux.image import Image
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE, ImageDefaults
from pinfold.protocols.oci.manifests import Config, Manifest
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadImage, HostFault, HostUnavailable
from pinfold.protocols.worker.facts import TreeSize

#: For a layer that is unpacked again. The daemon held it to the operator's limits when it first came.
_UNLIMITED = TreeSize(sys.maxsize, sys.maxsize)


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise host_fault(error) from error
    except Problem as problem:
        raise BadImage(problem.detail) from None


class Images:
    def __init__(self, folder: Path, blobs: LocalBlobs, floor: DiskFloor, nursery: trio.Nursery) -> None:
        self._cache = LayerCache(folder)
        self._blobs = blobs
        self._nursery = nursery
        self._unpacker = Unpacker(self._cache, blobs.image, floor)
        self._loaded: dict[str, Image] = {}
        #: A layer that was collected and unpacked anew during a sync must not be marked as synced.
        self._tidying = trio.Lock()
        nursery.start_soon(remove_all, self._cache.orphans())

    async def unpack(self, digest: str, limit: TreeSize) -> TreeSize:
        with _faults():
            return (await self._unpacker.unpack(digest, limit)).size

    def progress(self, digest: str) -> int:
        return self._unpacker.progress.get(digest, 0)

    async def load(self, digest: str) -> Image:
        """Layers that were deleted under the worker are unpacked again, even while the deletion goes on."""
        if (image := self._loaded.get(digest)) and image.is_whole():
            return image
        try:
            image = await self._load(digest)
        except (BadImage, HostFault) as error:
            # It has been loaded before, so if its blobs are still here then it is not at fault.
            if (
                image
                and not isinstance(error, HostUnavailable)
                and await trio.to_thread.run_sync(self._has_blobs, digest)
            ):
                raise HostUnavailable("an image's layers were deleted, and are not back yet") from error
            raise
        self._loaded[digest] = image
        return image

    async def _load(self, digest: str) -> Image:
        with _faults():
            manifest, config = await trio.to_thread.run_sync(self._read, digest)
            digests = [layer.digest for layer in manifest.layers]
            for layer in digests:
                await self._unpacker.unpack(layer, _UNLIMITED)
            layers = await trio.to_thread.run_sync(self._cache.stack, digests, config.rootfs.diff_ids)
            account = await trio.to_thread.run_sync(accounts.of_image, config.process.user or "", layers)
        defaults = ImageDefaults.of(config)
        stamps = tuple(self._cache.stamps.get(f"sha256:{layer.name}") for layer in layers)
        return Image(digest, layers, defaults.env, defaults.workdir, account, stamps)

    def _has_blobs(self, digest: str) -> bool:
        try:
            return all(self._blobs.image(blob).exists() for blob in self._read(digest)[0].blobs)
        except FileNotFoundError:
            return False

    def _read(self, digest: str) -> tuple[Manifest, Config]:
        manifest = manifests.parse_manifest(self._blobs.image(digest).read_bytes())
        if not isinstance(manifest, Manifest):
            raise BadImage(f"{digest} is an index, and not an image")
        config = self._blobs.image(manifest.config.digest).read_bytes()
        return manifest, manifests.parse_config(config, manifest, ARCHITECTURE)

    async def prune(self, wanted_blobs: Set[str]) -> None:
        """No sandbox may have an unwanted layer mounted."""
        self._loaded = {digest: image for digest, image in self._loaded.items() if digest in wanted_blobs}
        async with self._tidying, self._unpacker.keeping:
            with _faults():
                trash = await trio.to_thread.run_sync(self._cache.move_to_trash, wanted_blobs)
            self._nursery.start_soon(remove_all, trash)

    async def sync(self) -> None:
        async with self._tidying:
            await trio.to_thread.run_sync(self._cache.sync)
