"""The images that this worker can mount. Each is made ready on first use, from its digest alone."""

import math
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Set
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
from pinfold.protocols.oci.manifests import Manifest
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadImage, HostFault, HostUnavailable
from pinfold.protocols.worker.facts import TreeSize
from pinfold.protocols.worker.specs import ImageBlob

#: The limit for a layer that is unpacked again. The daemon held it to the operator's limits when it first came.
_UNLIMITED = TreeSize(sys.maxsize, sys.maxsize)
#: What each file of a layer is charged beside its bytes.
FILE_COST = 2048


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise host_fault(error) from error
    except Problem as problem:
        raise BadImage(problem.detail) from None


def _manifest(digest: str, content: bytes) -> Manifest:
    if not isinstance(manifest := manifests.parse_manifest(content), Manifest):
        raise BadImage(f"{digest} is an index, and not an image")
    return manifest


class Images:
    def __init__(self, folder: Path, blobs: LocalBlobs, floor: DiskFloor, nursery: trio.Nursery) -> None:
        self._cache = LayerCache(folder)
        self._blobs = blobs
        self._nursery = nursery
        self._unpacker = Unpacker(self._cache, blobs.image, floor)
        self._loaded: dict[str, Image] = {}
        #: A layer that was collected and unpacked anew during a sync must not be marked as synced.
        self._tidying = trio.Lock()
        #: The packed layers of each image that has been read, and when it was last asked for.
        self._layers: dict[str, list[str]] = {}
        self._used_at: dict[str, float] = {}
        self._loading = Counter[str]()
        #: An image that is not loaded waits while layers are being chosen to go.
        self._trimming = trio.Lock()
        #: Set once a layer has been unpacked since the last `trim`.
        self.grown = trio.Event()
        nursery.start_soon(remove_all, self._cache.orphans())

    async def unpack(self, digest: str, limit: TreeSize) -> TreeSize:
        with _faults():
            if unpacked := await trio.to_thread.run_sync(self._cache.unpacked, digest):
                return unpacked.size
            with self._blobs.holding(packed := [ImageBlob(digest)]):
                await self._blobs.fetch(packed)
                unpacked = await self._unpacker.unpack(digest, limit)
        self.grown.set()
        return unpacked.size

    def progress(self, digest: str) -> int:
        return self._unpacker.progress.get(digest, 0)

    async def load(self, digest: str) -> Image:
        """Make an image ready. Layers deleted under the worker are unpacked again, even while the deletion goes on."""
        if (image := self._loaded.get(digest)) and image.is_whole():
            self._used_at[digest] = time.time()
            return image
        self._loading += Counter([digest])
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
        finally:
            self._loading -= Counter([digest])
        self._loaded[digest] = image
        return image

    async def _load(self, digest: str) -> Image:
        with _faults():
            manifest = _manifest(digest, await self._content(digest))
            config = manifests.parse_config(
                await self._content(manifest.config.digest), manifest, ARCHITECTURE
            )
            digests = [layer.digest for layer in manifest.layers]
            async with self._trimming:
                self._layers[digest], self._used_at[digest] = digests, time.time()
            for layer in digests:
                await self.unpack(layer, _UNLIMITED)
            layers = await trio.to_thread.run_sync(self._cache.stack, digests, config.rootfs.diff_ids)
            account = await trio.to_thread.run_sync(accounts.of_image, config.process.user or "", layers)
        defaults = ImageDefaults.of(config)
        stamps = tuple(self._cache.stamps.get(f"sha256:{layer.name}") for layer in layers)
        return Image(digest, layers, defaults.env, defaults.workdir, account, stamps)

    def _has_blobs(self, digest: str) -> bool:
        try:
            manifest = _manifest(digest, self._blobs.image(digest).read_bytes())
            return all(self._blobs.image(blob).exists() for blob in manifest.blobs)
        except FileNotFoundError:
            return False

    async def _content(self, digest: str) -> bytes:
        with self._blobs.holding(blobs := [ImageBlob(digest)]):
            await self._blobs.fetch(blobs)
            return await trio.to_thread.run_sync(self._blobs.image(digest).read_bytes)

    async def prune(self, wanted_blobs: Set[str]) -> None:
        """Delete the layers that are not wanted. No sandbox may have one of them mounted."""
        self._loaded = {digest: image for digest, image in self._loaded.items() if digest in wanted_blobs}
        for digest in self._layers.keys() - wanted_blobs - self._loading.keys():
            del self._layers[digest], self._used_at[digest]
        async with self._tidying, self._unpacker.keeping:
            with _faults():
                trash = await trio.to_thread.run_sync(self._cache.move_to_trash, wanted_blobs)
            self._nursery.start_soon(remove_all, trash)

    async def trim(
        self, max_bytes: int, in_use: Callable[[], Set[str]], forget: Callable[[str], Awaitable[None]]
    ) -> None:
        """Remove the least recently used layers until `max_bytes` is met, but none of an image that is `in_use`.

        `forget` drops the spares and mounts of an image.
        """
        self.grown = trio.Event()
        async with self._trimming:
            held = await trio.to_thread.run_sync(self._cache.held)
            diff_ids = {digest: layer.diff_id for digest, (layer, _) in held.items()}
            sizes = {
                layer.diff_id: layer.size.bytes + FILE_COST * layer.size.files for layer, _ in held.values()
            }
            used_at = {layer.diff_id: unpacked_at for layer, unpacked_at in held.values()}
            busy = {*in_use(), *self._loading}
            for image, layers in self._layers.items():
                for diff_id in filter(None, map(diff_ids.get, layers)):
                    used_at[diff_id] = max(
                        used_at[diff_id], math.inf if image in busy else self._used_at[image]
                    )
            excess, going = sum(sizes.values()) - max_bytes, set()
            for diff_id in sorted(used_at, key=used_at.__getitem__):
                if excess > 0 and used_at[diff_id] < math.inf:
                    going.add(diff_id)
                    excess -= sizes[diff_id]
            if not going:
                return
            whole = {
                image for image, layers in self._layers.items() if going.isdisjoint(map(diff_ids.get, layers))
            }
            # Before anything is awaited, so that no new sandbox gets one of the others.
            self._loaded = {digest: image for digest, image in self._loaded.items() if digest in whole}
            for image in self._layers.keys() - whole:
                await forget(image)
            staying = (digest for digest, diff_id in diff_ids.items() if diff_id not in going)
            await self.prune({*whole, *staying, *(layer for image in whole for layer in self._layers[image])})

    async def sync(self) -> None:
        async with self._tidying:
            await trio.to_thread.run_sync(self._cache.sync)
