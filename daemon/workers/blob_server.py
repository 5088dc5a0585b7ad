"""Gives a worker on another host the blobs that the calls in flight to it have named, and no others."""

import os
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path

import trio

from pinfold.isolation.net.nats_client import Bus
from pinfold.protocols.oci import manifests
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker import link, wire
from pinfold.protocols.worker.link import Range, Want
from pinfold.protocols.worker.needs import Blob, Needs
from pinfold.protocols.worker.specs import ImageBlob, StoredBlob

NOT_NEEDED = "nothing that this worker runs needs it"
#: How many images' lists of blobs are remembered, over all workers.
MAX_MANIFESTS = 256

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


def _path(folder: Path, digest: str) -> Path:
    if not (match := _DIGEST.fullmatch(digest)):
        raise FileNotFoundError(0, "it is not a digest")
    return folder / match[1]


@lru_cache(MAX_MANIFESTS)
def _parts(images: Path, digest: str) -> frozenset[str]:
    manifest = manifests.parse_manifest(_path(images, digest).read_bytes())
    return frozenset(manifest.blobs if isinstance(manifest, manifests.Manifest) else ())


class BlobServer:
    def __init__(
        self,
        blobs: Path,
        images: Path,
        needs: Callable[[], Collection[Needs]],
        on_refusal: Callable[[], None],
    ) -> None:
        self._folders = {StoredBlob: blobs, ImageBlob: images}
        self._needs = needs
        self._on_refusal = on_refusal
        # One thread of its own, so a worker takes none from a tenant.
        self._thread = trio.CapacityLimiter(1)

    async def serve(self, bus: Bus) -> None:
        """Serve one range at a time, until cancelled. Raises BadMessage."""
        while True:
            want = link.decode(link.A_WANT, await bus.receive())
            answer = await trio.to_thread.run_sync(
                self._answer, want, list(self._needs()), limiter=self._thread
            )
            if answer.error:
                self._on_refusal()
            bus.publish(link.RANGES, wire.encode(answer))

    def _answer(self, want: Want, needs: list[Needs]) -> Range:
        if not any(self._is_among(want.blob, each) for each in needs):
            return Range(want.id, error=NOT_NEEDED)
        try:
            with _path(self._folders[type(want.blob)], want.blob.digest).open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), link.RANGE_BYTES, want.offset)
                return Range(want.id, data, os.fstat(file.fileno()).st_size)
        except OSError as error:
            return Range(want.id, error=error.strerror or "an unknown error")

    def _is_among(self, blob: Blob, needs: Needs) -> bool:
        if blob in needs.blobs:
            return True
        if needs.image is None or not isinstance(blob, ImageBlob):
            return False
        try:
            return blob.digest == needs.image or blob.digest in _parts(self._folders[ImageBlob], needs.image)
        except (OSError, Problem):
            return False
