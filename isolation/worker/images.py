"""The images that this worker can mount. Each is made ready on first use, from its digest alone."""

import logging
import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.faults import host_fault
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
from pinfold.protocols.worker.errors import BadImage
from pinfold.protocols.worker.facts import TreeSize

log = logging.getLogger(__name__)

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
        nursery.start_soon(_delete, self._cache.orphans())

    async def unpack(self, digest: str, limit: TreeSize) -> TreeSize:
        with _faults():
            return (await self._unpacker.unpack(digest, limit)).size

    def progress(self, digest: str) -> int:
        return self._unpacker.progress.get(digest, 0)

    async def load(self, digest: str) -> Image:
        if image := self._loaded.get(digest):
            return image
        with _faults():
            manifest, config = await trio.to_thread.run_sync(self._read, digest)
            digests = [layer.digest for layer in manifest.layers]
            for layer in digests:
                await self._unpacker.unpack(layer, _UNLIMITED)
            layers = await trio.to_thread.run_sync(self._cache.stack, digests, config.rootfs.diff_ids)
            account = await trio.to_thread.run_sync(accounts.of_image, config.process.user or "", layers)
        defaults = ImageDefaults.of(config)
        return self._loaded.setdefault(digest, Image(digest, layers, defaults.env, defaults.workdir, account))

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
            self._nursery.start_soon(_delete, trash)

    async def sync(self) -> None:
        async with self._tidying:
            await trio.to_thread.run_sync(self._cache.sync)


async def _delete(paths: list[Path]) -> None:
    for path in paths:
        try:
            await trio.to_thread.run_sync(
                safe_paths.remove if path.is_dir() else Path.unlink, path, abandon_on_cancel=True
            )
        except OSError as error:
            log.warning("could not delete %s: %s", path, error)
