"""Blobs from trio: staging what arrives, and reading it back. Large content moves in threads."""

import io
from collections.abc import AsyncIterable, AsyncIterator
from typing import IO, BinaryIO

import trio

from pinfold.daemon.services.buffers import PIECE_BYTES
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.files import Content
from pinfold.protocols.problems import invalid, not_found
from pinfold.protocols.worker.specs import StoredBlob
from pinfold.store import blobs
from pinfold.store.blobs import CHUNK_BYTES, INLINE_BYTES, Blob, BlobFolder, BlobWriter
from pinfold.store.store import Store

__all__ = ["INLINE_BYTES", "Blob", "BlobWriter", "Blobs"]


def source_of(blob: Blob) -> bytes | StoredBlob:
    """In the form that a sandbox takes."""
    return StoredBlob(blob.digest) if blob.content is None else blob.content


class Blobs:
    """A staged blob belongs to nobody until `store.blobs.refer` commits it."""

    def __init__(self, store: Store, folder: BlobFolder) -> None:
        self._store = store
        self.folder = folder

    async def stage_bytes(self, content: bytes) -> Blob:
        if len(content) <= INLINE_BYTES:
            return self.folder.stage(io.BytesIO(content))
        return await self.stage_file(io.BytesIO(content))

    async def stage_file(self, file: IO[bytes], max_bytes: int | None = None) -> Blob:
        return await in_thread(self.folder.stage, file, max_bytes)

    async def stage_stream(self, chunks: AsyncIterable[bytes], max_bytes: int | None = None) -> Blob:
        writer = self.folder.writer(max_bytes)
        try:
            gathered = bytearray()
            async for chunk in chunks:
                gathered += chunk
                if len(gathered) >= CHUNK_BYTES:
                    await in_thread(writer.write, bytes(gathered))
                    gathered.clear()
            await in_thread(writer.write, bytes(gathered))
            return await in_thread(writer.finish)
        finally:
            with trio.CancelScope(shield=True):  # Unlinking a large file takes a while.
                await in_thread(writer.__exit__)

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

    def open_source(self, source: bytes | StoredBlob) -> BinaryIO:
        return io.BytesIO(source) if isinstance(source, bytes) else self.folder.path(source.digest).open("rb")

    async def read(self, blob: Blob) -> bytes:
        if blob.content is not None:
            return blob.content
        return await in_thread(self.folder.path(blob.digest).read_bytes)

    async def chunks(self, blob: Blob, start: int = 0, size: int | None = None) -> AsyncIterator[bytes]:
        left = blob.size - start if size is None else size
        with self.open(blob) as file:
            file.seek(start)
            while left and (chunk := await in_thread(file.read, min(left, PIECE_BYTES))):
                left -= len(chunk)
                yield chunk
