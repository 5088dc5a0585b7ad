"""The daemon's content, by digest. A worker on the daemon's own host reads it where it lies."""

import io
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO

from pinfold.isolation.files.faults import host_fault
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.needs import Blob
from pinfold.protocols.worker.specs import ImageBlob, StoredBlob

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


class LocalBlobs:
    def __init__(self, blobs: Path, images: Path) -> None:
        self._folders = {StoredBlob: blobs, ImageBlob: images}

    def holding(self, blobs: Collection[Blob]) -> AbstractContextManager[None]:
        """Keep fetched blobs until the block ends. On the daemon's host, the daemon sees to that."""
        return nullcontext()

    async def fetch(self, blobs: Collection[Blob]) -> None:
        """Make held blobs ready to open, or raise HostFault. On the daemon's host, they are ready already."""

    def path(self, blob: StoredBlob | ImageBlob) -> Path:
        if not (match := _DIGEST.fullmatch(blob.digest)):
            raise WorkerError(f"{blob.digest!r} is not a digest.")
        return self._folders[type(blob)] / match[1]

    def image(self, digest: str) -> Path:
        return self.path(ImageBlob(digest))

    def open(self, source: bytes | StoredBlob | ImageBlob) -> BinaryIO:
        if isinstance(source, bytes):
            return io.BytesIO(source)
        try:
            return self.path(source).open("rb")
        except OSError as error:
            raise type(host_fault(error))(f"{source.digest} cannot be read: {error.strerror}") from error

    def size(self, source: bytes | StoredBlob | ImageBlob) -> int:
        with self.open(source) as file:
            return file.seek(0, io.SEEK_END)
