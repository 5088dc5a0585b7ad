"""Blobs from trio: staging what arrives, and reading it back. Large content moves in threads."""

import io
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, BinaryIO

import trio

from pinfold.daemon.services.buffers import PIECE_BYTES
from pinfold.daemon.services.bulk import STEP_BLOBS
from pinfold.isolation.sharing.turns import in_bulk_thread, in_thread, turn
from pinfold.protocols.api.files import Content
from pinfold.protocols.problems import invalid, not_found
from pinfold.protocols.worker.specs import StoredBlob
from pinfold.store import blobs, retention
from pinfold.store.blobs import CHUNK_BYTES, INLINE_BYTES, Blob, BlobFolder, BlobWriter
from pinfold.store.store import Store

__all__ = ["INLINE_BYTES", "Blob", "BlobWriter", "Blobs"]


def source_of(blob: Blob) -> bytes | StoredBlob:
    """Convert a blob to the form in which a sandbox takes it."""
    return StoredBlob(blob.digest) if blob.content is None else blob.content


class Blobs:
    """Stages and reads blobs. A staged blob belongs to nobody until `store.blobs.refer` commits it."""

    def __init__(self, store: Store, folder: BlobFolder) -> None:
        self._store = store
        self.folder = folder
        #: No file is deleted while this is held.
        self.deleting = trio.Lock()
        self._holders: dict[trio.lowlevel.Task, set[str]] = {}

    @contextmanager
    def holding(self, afterwards: Callable[[list[str]], object]) -> Iterator[None]:
        """Keep the files that this task stages or finds until the block ends. `afterwards` should then `free` them."""
        task, holder = trio.lowlevel.current_task(), set[str]()
        self._holders[task] = holder
        try:
            yield
        finally:
            del self._holders[task]
            if holder:
                self.folder.claims.release(holder)
                afterwards(list(holder))

    @contextmanager
    def keeping(self, staged: Iterable[Blob]) -> Iterator[None]:
        """Keep staged files during a write that waits for the disk, which may outlast their grace period.

        The grace period is over afterwards, so a file stays only if the write has named it.
        """
        holder = set[str]()
        for blob in staged:
            if blob.content is None:
                self.folder.claims.claim(blob.digest, holder)
            if blob.grace:
                self.folder.claims.end(blob.grace)
        try:
            yield
        finally:
            self.folder.claims.release(holder)

    def _holder(self) -> set[str] | None:
        return self._holders.get(trio.lowlevel.current_task())

    async def free(self, digests: Sequence[str]) -> None:
        """Delete the files of those digests that have no row and no claim."""
        for start in range(0, len(digests), STEP_BLOBS):
            async with self.deleting:
                condemned = self.folder.claims.condemn(digests[start : start + STEP_BLOBS])
                if unnamed := await self._store.read(partial(blobs.without_rows, digests=condemned)):
                    await in_thread(self.folder.delete, unnamed)

    async def reclaim(self) -> None:
        """Delete the blobs that have lost their last reference."""
        done = STEP_BLOBS
        while done == STEP_BLOBS:
            files: list[str] = []
            async with turn():
                done = await self._store.write(partial(retention.loose_blobs, files=files, limit=STEP_BLOBS))
            await self.free(files)

    async def sweep(self) -> None:
        """Reclaim blobs, and also delete stray files in the folder, which a crash or a lost attempt leaves."""
        await self.reclaim()
        await self.free(await in_bulk_thread(self.folder.digests))

    async def _find(self, tenant: str, digest: str, sealed_too: bool = False) -> Blob | None:
        """Find a blob, and claim it for the task's holder. Background work has none: its run or job keeps its blobs."""
        holder, claims, meanwhile = self._holder(), self.folder.claims, set[str]()
        claims.claim(digest, meanwhile)
        try:
            blob = await self._store.read(lambda db: blobs.find(db, tenant, digest, sealed_too=sealed_too))
            if blob and blob.content is None and holder is not None:
                claims.claim(digest, holder)
            return blob
        finally:
            claims.release(meanwhile)

    async def stage_bytes(self, content: bytes) -> Blob:
        if len(content) <= INLINE_BYTES:
            return self.folder.stage(io.BytesIO(content))
        return await self.stage_file(io.BytesIO(content))

    async def stage_file(self, file: IO[bytes], max_bytes: int | None = None) -> Blob:
        return await in_thread(self.folder.stage, file, max_bytes, self._holder())

    async def stage_stream(self, chunks: AsyncIterable[bytes], max_bytes: int | None = None) -> Blob:
        writer = self.folder.writer(max_bytes, self._holder())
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
        """Find the blob that a user named in `field`. Another tenant's blob, or a sealed one, looks missing."""
        if blob := await self._find(tenant, digest):
            return blob
        raise invalid(field, f"there is no blob {digest}; upload it with POST /v1/blobs", "unknown_blob")

    async def take(self, tenant: str, contents: dict[str, Content]) -> list[Blob]:
        """Turn a request's files, keyed by field, into blobs in the same order. Nothing is staged if one is unknown."""
        found = {f: await self.named(tenant, c.blob, f"{f}.blob") for f, c in contents.items() if c.blob}
        return [found.get(f) or await self.stage_bytes(c.inline() or b"") for f, c in contents.items()]

    async def get(self, tenant: str, digest: str, *, sealed_too: bool = False) -> Blob:
        if blob := await self._find(tenant, digest, sealed_too):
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

    async def chunks(
        self, blob: Blob, start: int = 0, size: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        left = blob.size - start if size is None else size
        with self.open(blob) as file:
            file.seek(start)
            while left and (chunk := await in_thread(file.read, min(left, PIECE_BYTES))):
                left -= len(chunk)
                yield chunk
