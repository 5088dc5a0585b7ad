"""Writing to event streams, and following them live. No event is seen before it is durable."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import trio

from pinfold.daemon.services.buffers import PIECE_BYTES
from pinfold.isolation.sharing.turns import turn
from pinfold.store import events
from pinfold.store.db import Db
from pinfold.store.events import NewEvent, StoredEvent
from pinfold.store.store import Store

#: What is held for a follower that is not taking events. Past this it catches up from the database.
MAX_BUFFERED_BYTES = PIECE_BYTES
#: The most events in one read from the database. A read also ends at about `PIECE_BYTES`.
READ_EVENTS = 250


def event(type: str, data: object, *, seal: str | None = None, final: bool = False) -> NewEvent:
    return NewEvent(type, json.dumps(data, separators=(",", ":")), seal, final)


def _size(batch: Sequence[StoredEvent]) -> int:
    return sum([len(e.data) for e in batch])


class Follower:
    """One reader's place in one stream. Writers never wait for it."""

    def __init__(self, store: Store, tenant: str, stream: str, after: int, large: bool) -> None:
        self.tenant = tenant
        self._store = store
        self._stream = stream
        self._seq = after
        self._large = large
        #: The last read was full, so the next is bulk work, which yields to live work.
        self._replaying = False
        self._buffer: list[StoredEvent] = []
        self._buffered_bytes = 0
        self._behind = True
        self._missed = False
        self._ended = False
        self._woken = trio.Event()

    def offer(self, batch: list[StoredEvent] | None) -> None:
        """Give the follower new events. None means that there are some, which it must read from the database."""
        self._buffered_bytes += _size(batch or ())
        if batch is None or self._buffered_bytes > MAX_BUFFERED_BYTES:
            self._drain()
            self._behind = self._missed = True
        else:
            self._buffer += batch
        self._woken.set()

    def _drain(self) -> list[StoredEvent]:
        batch, self._buffer, self._buffered_bytes = self._buffer, [], 0
        return batch

    def _read(self, db: Db) -> tuple[list[StoredEvent], bool]:
        batch = events.after(
            db, self.tenant, self._stream, self._seq, READ_EVENTS, PIECE_BYTES, large=self._large
        )
        return batch, batch[-1].final if batch else events.ended(db, self.tenant, self._stream)

    async def take(self, timeout: float = math.inf) -> list[StoredEvent] | None:
        """Return the next events, an empty list if `timeout` passes first, or None once the stream has ended."""
        deadline = trio.current_time() + timeout
        while not self._ended:
            if self._behind:
                self._missed = False
                async with turn() if self._replaying else nullcontext():
                    batch, self._ended = await self._store.read(self._read)
                self._replaying = len(batch) == READ_EVENTS or _size(batch) >= PIECE_BYTES
                self._behind = self._missed or bool(batch)
            elif self._buffer:
                self._ended = self._buffer[-1].final
                batch = [e for e in self._drain() if e.seq > self._seq]
            else:
                self._woken = trio.Event()
                with trio.move_on_at(deadline):
                    await self._woken.wait()
                    continue
                return []
            if batch:
                self._seq = batch[-1].seq
                return batch
        return None

    async def pieces(self, large: StoredEvent) -> AsyncIterator[bytes]:
        """Yield, in pieces, the data of a large event that came without it."""
        for start in itertools.count(0, PIECE_BYTES):
            read = partial(events.piece, tenant=self.tenant, stream=self._stream, seq=large.seq)
            async with turn():
                piece = await self._store.read(partial(read, start=start, size=PIECE_BYTES))
            yield piece
            if len(piece) < PIECE_BYTES:
                return

    def __aiter__(self) -> "Follower":
        return self

    async def __anext__(self) -> list[StoredEvent]:
        if (batch := await self.take()) is None:
            raise StopAsyncIteration
        return batch


class EventLog:
    """The event streams. Each is named by the id of its run or job, and is collected with it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._followers: defaultdict[str, set[Follower]] = defaultdict(set)

    def append(self, db: Db, tenant: str, stream: str, batch: Sequence[NewEvent]) -> None:
        """Append events in the caller's transaction, so that they are committed together with what they report."""
        first = events.append(db, tenant, stream, batch)
        db.on_commit(partial(self._deliver, tenant, stream, batch, first, db.now))

    def _deliver(self, tenant: str, stream: str, batch: Sequence[NewEvent], first: int, at: str) -> None:
        if not (followers := [each for each in self._followers.get(stream, ()) if each.tenant == tenant]):
            return
        stored = None
        if all(e.seal is None for e in batch):
            stored = [StoredEvent(seq, e.type, at, e.data, e.final) for seq, e in enumerate(batch, first)]
        for follower in followers:
            follower.offer(stored)

    async def emit(self, tenant: str, stream: str, *batch: NewEvent) -> None:
        """Append events in a transaction of their own, waiting for the disk if need be."""
        await self._store.write_with_retry(lambda db: self.append(db, tenant, stream, batch))

    async def newest(self, tenant: str, stream: str, type: str, characters: int) -> list[str]:
        """Return the data of the newest events of this type, enough to hold `characters` in all, oldest first."""
        return await self._store.read(lambda db: events.newest_of_type(db, tenant, stream, type, characters))

    @contextmanager
    def follow(self, tenant: str, stream: str, after: int = 0, *, large: bool = True) -> Iterator[Follower]:
        """Follow a stream. Unless `large`, an event over `PIECE_BYTES` comes last in its batch, without its data."""
        follower = Follower(self._store, tenant, stream, after, large)
        self._followers[stream].add(follower)
        try:
            yield follower
        finally:
            self._followers[stream].discard(follower)
            if not self._followers[stream]:
                del self._followers[stream]
