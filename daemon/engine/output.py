"""A run's log. It is stored as `output` events, so it streams live and survives a crash."""

import base64
import codecs
import json
import math
from collections.abc import Awaitable, Callable

import trio

from pinfold.daemon.services.events import event
from pinfold.store import events
from pinfold.store.db import Db
from pinfold.store.events import NewEvent
from pinfold.store.store import StorageUnavailable

MAX_LOG_BYTES = 256 * 1024
#: Output waits this long for more. A short run's log then shares the commit of its outcome.
GATHER_SECONDS = 0.02
#: Between reads of output that is only thrown away, so that a flood cannot hog the event loop.
DISCARD_PAUSE_SECONDS = 0.001
_READ_BYTES = 64 * 1024


def output_event(chunk: bytes, seal: str | None = None) -> NewEvent:
    try:
        data = {"text": chunk.decode()}
    except UnicodeDecodeError:
        data = {"text": chunk.decode(errors="replace"), "base64": base64.b64encode(chunk).decode()}
    return event("output", data, seal=seal)


def read_log(db: Db, tenant: str, run_id: str) -> bytes:
    """The bytes that the newest attempt wrote."""
    chunks, seq = [], events.last_of_type(db, tenant, run_id, "started")
    while batch := events.after(db, tenant, run_id, seq):
        seq = batch[-1].seq
        for data in (json.loads(e.data) for e in batch if e.type == "output"):
            chunks.append(base64.b64decode(data["base64"]) if "base64" in data else data["text"].encode())
    return b"".join(chunks)


class Output:
    def __init__(self, publish: Callable[[NewEvent], Awaitable[object]], seal: str | None) -> None:
        self.limit = MAX_LOG_BYTES
        self.truncated = False
        self._publish = publish
        self._seal = seal
        self._size = 0
        self._pending = bytearray()
        self._publishing = trio.Lock()

    def write(self, data: bytes | bytearray) -> None:
        kept = data[: self.limit - self._size]
        self.truncated |= len(kept) < len(data)
        self._size += len(kept)
        self._pending += kept

    async def drain(self, stream: trio.abc.ReceiveStream) -> None:
        """Log a stream until it ends."""
        due = math.inf
        while True:
            with trio.move_on_at(due):
                if not (data := await stream.receive_some(_READ_BYTES)):
                    return
                self.write(data)
                if self.truncated:
                    await trio.sleep(DISCARD_PAUSE_SECONDS)
            if trio.current_time() >= due:
                due = math.inf
                await self._flush()
            # A sealed log is always one event: their number and times would tell what it holds.
            elif due == math.inf and self._pending and self._seal is None:
                due = trio.current_time() + GATHER_SECONDS

    async def _flush(self) -> None:
        async with self._publishing:
            # Keep back a character that is not all here yet.
            _, whole = codecs.utf_8_decode(self._pending, "replace", False)
            try:
                if whole:
                    await self._publish(output_event(bytes(self._pending[:whole])))
            except StorageUnavailable:
                return  # It stays pending, and goes with the outcome.
            del self._pending[:whole]

    def rest(self) -> list[NewEvent]:
        return [output_event(bytes(self._pending), self._seal)] if self._pending or self._seal else []
