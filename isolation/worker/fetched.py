"""The daemon's content on another host: fetched by digest in ranges, checked, and cached within a bound.

Nothing here is synced, so each worker process starts with none.
"""

import errno
import hashlib
import itertools
import os
import secrets
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import trio

from pinfold.isolation.files.faults import host_fault
from pinfold.isolation.files.removal import remove_all
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.net.nats_client import Bus
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.worker import link, wire
from pinfold.protocols.worker.errors import HostFault
from pinfold.protocols.worker.link import RANGE_BYTES, Range, Want
from pinfold.protocols.worker.needs import Blob

#: The most ranges in flight for one blob or one call's blobs, and in all. They take turns, so a small blob waits
#: little.
RANGES_EACH, MAX_RANGES = 6, 8
#: If no range of any blob comes for this long, a range is asked for again. The wait doubles up to the maximum.
ASK_AGAIN_SECONDS, MAX_ASK_AGAIN_SECONDS = 0.5, 4
#: What a blob is charged beside its bytes.
FILE_COST = 4096


@dataclass(slots=True)
class _Asked:
    came: trio.Event = field(default_factory=trio.Event)
    answer: Range | None = None


class FetchedBlobs(LocalBlobs):
    def __init__(
        self, folder: Path, max_bytes: int, floor: DiskFloor, bus: Bus, nursery: trio.Nursery
    ) -> None:
        """Only blobs that are held may take the cache past `max_bytes`."""
        folder.mkdir(mode=0o700, exist_ok=True)
        leftovers = list(folder.iterdir())
        self._folder = folder / secrets.token_hex(4)
        self._folder.mkdir()
        super().__init__(self._folder, self._folder)
        self._max_bytes = max_bytes
        self._floor = floor
        self._bus = bus
        self._nursery = nursery
        #: The blobs' sizes by digest, least recently used first.
        self._sizes: dict[str, int] = {}
        self._total = 0
        self._holds = Counter[str]()
        self._fetching = ByKey[str, trio.Lock](trio.Lock)
        self._ranges = trio.Semaphore(MAX_RANGES)
        self._asked: dict[int, _Asked] = {}
        # Not from 0, since an answer to the last process may still come.
        self._ids = itertools.count(secrets.randbits(60))
        self._answers = 0
        nursery.start_soon(remove_all, leftovers)
        nursery.start_soon(self._listen)

    # The cache

    @contextmanager
    def holding(self, blobs: Collection[Blob]) -> Iterator[None]:
        digests = [blob.digest for blob in blobs]
        self._holds.update(digests)
        try:
            yield
        finally:
            for digest in digests:
                self._holds[digest] -= 1
                if not self._holds[digest]:
                    del self._holds[digest]
                if digest in self._sizes:
                    self._sizes[digest] = self._sizes.pop(digest)
            if trash := self._evict(self._total - self._max_bytes):
                self._nursery.start_soon(remove_all, trash)

    def _evict(self, size: int) -> list[Path]:
        """Hide unheld blobs until `size` bytes are freed. Deleting is slow, so the caller does that."""
        digests = []
        for digest, each in self._sizes.items():
            if size <= 0:
                break
            if digest not in self._holds:
                digests.append(digest)
                size -= each
        trash = []
        for digest in digests:
            self._total -= self._sizes.pop(digest)
            try:
                trash.append(self.image(digest).rename(self._draft()))
            except OSError:
                trash.append(self.image(digest))
        return trash

    def _draft(self) -> Path:
        return self._folder / f".{secrets.token_hex(8)}"

    async def _make_room(self, size: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        lacking = max(self._total + size - self._max_bytes, size - self._floor.spare_bytes(self._folder))
        with trio.CancelScope(shield=True):
            await remove_all(self._evict(lacking))
        if self._floor.spare_bytes(self._folder) < size:
            raise OSError(errno.ENOSPC, f"less than sandbox.min_free_mb, {self._floor.mb} MB, would be free")

    # Fetching

    def _has(self, blob: Blob) -> bool:
        return blob.digest in self._sizes and self.path(blob).exists()

    async def fetch(self, blobs: Collection[Blob]) -> None:
        missing = [blob for blob in blobs if not self._has(blob)]

        async def fetch_some() -> None:
            while missing:
                async with self._fetching[(blob := missing.pop()).digest]:
                    if not self._has(blob):
                        await self._download(blob)

        if not missing:
            return
        try:
            async with trio.open_nursery() as nursery:
                for _ in range(min(len(missing), RANGES_EACH)):
                    nursery.start_soon(fetch_some)
        except ExceptionGroup as group:
            error = first_error(group)
            raise host_fault(error) if isinstance(error, OSError) else error from None

    async def _download(self, blob: Blob) -> None:
        path, first = self.path(blob), await self._ask(blob, 0)
        self._total -= self._sizes.pop(blob.digest, 0)
        await self._make_room(cost := first.size + FILE_COST)
        offsets, draft = iter(range(RANGE_BYTES, first.size, RANGE_BYTES)), self._draft()

        async def write_some() -> None:
            for offset in offsets:
                await trio.to_thread.run_sync(_write, fd, (await self._ask(blob, offset)).data, offset)

        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._total += cost
        try:
            _write(fd, first.data, 0)
            if first.size > RANGE_BYTES:
                async with trio.open_nursery() as nursery:
                    for _ in range(RANGES_EACH):
                        nursery.start_soon(write_some)
            if await trio.to_thread.run_sync(_digest, draft, abandon_on_cancel=True) != blob.digest:
                raise HostFault(f"what the daemon gave as {blob.digest} has another digest")
            draft.rename(path)
            self._sizes[blob.digest] = cost
        except BaseException:
            self._total -= cost
            self._nursery.start_soon(remove_all, [draft])
            raise
        finally:
            os.close(fd)

    async def _ask(self, blob: Blob, offset: int) -> Range:
        """Ask for a range until it comes. The call that needs it ends with its daemon's connection."""
        async with self._ranges:
            want, seconds = Want(next(self._ids), blob, offset), ASK_AGAIN_SECONDS
            asked = self._asked[want.id] = _Asked()
            try:
                while asked.answer is None:
                    await self._bus.wait_connected()
                    self._bus.publish(link.WANTS, wire.encode(want))
                    await self._wait_while_others_come(asked, seconds)
                    seconds = min(2 * seconds, MAX_ASK_AGAIN_SECONDS)
            finally:
                del self._asked[want.id]
        if asked.answer.error:
            raise HostFault(f"{blob.digest} cannot be read: {asked.answer.error}")
        return asked.answer

    async def _wait_while_others_come(self, asked: _Asked, seconds: float) -> None:
        """Wait while other answers arrive.

        They come in order, so on a slow network this one may still be behind them.
        """
        start = self._answers
        while asked.answer is None:
            before = self._answers
            with trio.move_on_after(seconds):
                await asked.came.wait()
            if self._answers == before or self._answers >= start + MAX_RANGES:
                return

    async def _listen(self) -> None:
        while True:
            try:
                answer = link.decode(link.A_RANGE, await self._bus.receive())
            except link.BadMessage:
                continue
            self._answers += 1
            if asked := self._asked.get(answer.id):
                asked.answer = answer
                asked.came.set()


def _write(fd: int, data: bytes, offset: int) -> None:
    if os.pwrite(fd, data, offset) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
