"""Blobs from trio: staging what arrives, and copying it out. Large content moves in threads."""

import io
import os
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import IO, BinaryIO

import trio

from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux.errors import StartError
from pinfold.protocols.api.files import Content
from pinfold.protocols.problems import invalid, not_found
from pinfold.store import blobs
from pinfold.store.blobs import CHUNK_BYTES, INLINE_BYTES, Blob, BlobFolder, BlobWriter
from pinfold.store.store import Store

__all__ = ["INLINE_BYTES", "Blob", "BlobWriter", "Blobs"]

#: The event loop copies each piece a few times, and a reader that stalls holds one.
DOWNLOAD_BYTES = 256 * 1024


class Blobs:
    """A staged blob belongs to nobody until `store.blobs.refer` commits it."""

    def __init__(self, store: Store, folder: BlobFolder, floor: DiskFloor) -> None:
        self._store = store
        self._floor = floor
        self.folder = folder

    async def stage_bytes(self, content: bytes) -> Blob:
        if len(content) <= INLINE_BYTES:
            return self.folder.stage(io.BytesIO(content))
        return await self.stage_file(io.BytesIO(content))

    async def stage_file(self, file: IO[bytes], max_bytes: int | None = None) -> Blob:
        return await trio.to_thread.run_sync(self.folder.stage, file, max_bytes)

    async def stage_stream(self, chunks: AsyncIterable[bytes], max_bytes: int | None = None) -> Blob:
        writer = self.folder.writer(max_bytes)
        try:
            gathered = bytearray()
            async for chunk in chunks:
                gathered += chunk
                if len(gathered) >= CHUNK_BYTES:
                    await trio.to_thread.run_sync(writer.write, bytes(gathered))
                    gathered.clear()
            await trio.to_thread.run_sync(writer.write, bytes(gathered))
            return await trio.to_thread.run_sync(writer.finish)
        finally:
            with trio.CancelScope(shield=True):  # Unlinking a large file takes a while.
                await trio.to_thread.run_sync(writer.__exit__)

    async def named(self, tenant: str, digest: str, field: str) -> Blob:
        """The blob that a user named in `field`. Another tenant's and a sealed one look like none."""
        if blob := await self._store.read(lambda db: blobs.find(db, tenant, digest)):
            return blob
        raise invalid(field, f"there is no blob {digest}; upload it with POST /v1/blobs", "unknown_blob")

    async def take(self, tenant: str, contents: dict[str, Content]) -> list[Blob]:
        """A request's files, keyed by their field, in order. Nothing is staged if one is unknown."""
        found = {f: await self.named(tenant, c.blob, f"{f}.blob") for f, c in contents.items() if c.blob}
        return [found.get(f) or await self.stage_bytes(c.inline() or b"") for f, c in contents.items()]

    async def get(self, tenant: str, digest: str, *, sealed_too: bool = False) -> Blob:
        if blob := await self._store.read(lambda db: blobs.find(db, tenant, digest, sealed_too=sealed_too)):
            return blob
        raise not_found("blob", digest)

    def open(self, blob: Blob) -> BinaryIO:
        return self.folder.open(blob)

    async def read(self, blob: Blob) -> bytes:
        if blob.content is not None:
            return blob.content
        return await trio.to_thread.run_sync(self.folder.path(blob.digest).read_bytes)

    async def chunks(self, blob: Blob) -> AsyncIterator[bytes]:
        with self.open(blob) as file:
            while chunk := await trio.to_thread.run_sync(file.read, DOWNLOAD_BYTES):
                yield chunk

    async def copy(self, blob: Blob, target: Path, mode: int = 0o444, owner: int | None = None) -> None:
        """Write a new file, and the folders above it. Never a hard link: a guest may own the copy."""

        def write() -> None:
            target.parent.mkdir(parents=True, exist_ok=True)
            with self.open(blob) as source, target.open("xb") as file:
                while chunk := source.read(CHUNK_BYTES):
                    # No disk budget is watched before the guest starts, and a run may name one blob many times.
                    if blob.content is None:
                        trio.from_thread.check_cancelled()
                        self._check_floor(target)
                    file.write(chunk)
                os.fchmod(file.fileno(), mode)
                if owner is not None:
                    os.fchown(file.fileno(), owner, owner)

        if blob.content is None:
            await trio.to_thread.run_sync(write)
        else:
            write()

    def _check_floor(self, path: Path) -> None:
        if self._floor.reached(path):
            raise StartError(
                f"The run's inputs would leave the host less than {self._floor.mb} MB of disk. Send less."
            )
