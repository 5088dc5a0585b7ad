"""Gives a worker on another host the blobs that the calls in flight to it have named, and no others."""

import math
import os
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path

import trio

from pinfold.daemon.workers.fetches import Fetch
from pinfold.isolation.net.nats_client import Bus
from pinfold.protocols.oci import manifests
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker import link, wire
from pinfold.protocols.worker.link import Range, Want
from pinfold.protocols.worker.needs import Blob, Needs
from pinfold.protocols.worker.specs import ImageBlob, StoredBlob

NOT_NEEDED = "nothing that this worker runs needs it"
PAST_THE_END = "it is not that long"
#: How often a range that has been sent is sent again: in a burst, and each second. Further wants get no answer. They
#: are no reason to drop the worker, since an honest one asks again for whatever a cut or a slow link holds up.
REPEAT_BURST, REPEAT_RATE = 32, 8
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
        fetches: Callable[[], Collection[Fetch]],
        on_idle: Callable[[], None],
    ) -> None:
        """`on_idle` is called for each want that gets nothing done."""
        self._folders = {StoredBlob: blobs, ImageBlob: images}
        self._fetches = fetches
        self._on_idle = on_idle
        # One thread of its own, so a worker takes none from a tenant.
        self._thread = trio.CapacityLimiter(1)
        #: When the ranges that were sent again will have been paid for, at `REPEAT_RATE`.
        self._repeats_until = -math.inf

    async def serve(self, bus: Bus) -> None:
        """Serve one range at a time, until cancelled. Raises BadMessage."""
        while True:
            want, now = link.decode(link.A_WANT, await bus.receive()), trio.current_time()
            may_repeat = self._repeats_until < now + REPEAT_BURST / REPEAT_RATE
            answer, served = await trio.to_thread.run_sync(
                self._answer, want, list(self._fetches()), may_repeat, limiter=self._thread
            )
            for fetch in served:
                if fetch.on_progress:
                    fetch.on_progress()
            if not served:
                self._on_idle()
                if answer and not answer.error:
                    self._repeats_until = max(self._repeats_until, now) + 1 / REPEAT_RATE
            if answer:
                bus.publish(link.RANGES, wire.encode(answer))

    def _answer(self, want: Want, fetches: list[Fetch], may_repeat: bool) -> tuple[Range | None, list[Fetch]]:
        """Return the answer, if there is to be one, and the calls to which this range is new."""
        if not (needing := [each for each in fetches if self._is_among(want.blob, each.needs)]):
            return Range(want.id, error=NOT_NEEDED), []
        piece = want.blob, want.offset // link.RANGE_BYTES
        lacking = [each for each in needing if piece not in each.sent]
        if not (lacking or may_repeat):
            return None, []
        try:
            with _path(self._folders[type(want.blob)], want.blob.digest).open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                if want.offset > size:
                    return Range(want.id, error=PAST_THE_END), []
                data = os.pread(file.fileno(), link.RANGE_BYTES, want.offset)
        except OSError as error:
            return Range(want.id, error=error.strerror or "an unknown error"), []
        for each in lacking:
            each.sent.add(piece)
        return Range(want.id, data, size), lacking

    def _is_among(self, blob: Blob, needs: Needs) -> bool:
        if blob in needs.blobs:
            return True
        if needs.image is None or not isinstance(blob, ImageBlob):
            return False
        try:
            return blob.digest == needs.image or blob.digest in _parts(self._folders[ImageBlob], needs.image)
        except (OSError, Problem):
            return False
