"""A run's log. It is stored as `output` events, so it streams live and survives a crash."""

import base64
import codecs
import json
from collections.abc import Awaitable, Callable

from pinfold.daemon.services.events import event
from pinfold.protocols.endings import Exit
from pinfold.protocols.worker import specs
from pinfold.protocols.worker.interface import CHUNK_BYTES, Process
from pinfold.store import events
from pinfold.store.db import Db
from pinfold.store.events import NewEvent
from pinfold.store.store import StorageUnavailable

MAX_LOG_BYTES = 256 * 1024
#: Output waits this long for more. A short run's log then shares the commit of its outcome.
GATHER_SECONDS = 0.02


def output_data(chunk: bytes) -> dict[str, str]:
    try:
        return {"text": chunk.decode()}
    except UnicodeDecodeError:
        return {"text": chunk.decode(errors="replace"), "base64": base64.b64encode(chunk).decode()}


def output_event(chunk: bytes, seal: str | None = None) -> NewEvent:
    return event("output", output_data(chunk), seal=seal)


def read_log(db: Db, tenant: str, run_id: str) -> bytes:
    """The bytes that the newest attempt wrote."""
    chunks, seq = [], events.last_of_type(db, tenant, run_id, "started")
    while batch := events.after(db, tenant, run_id, seq):
        seq = batch[-1].seq
        for data in (json.loads(e.data) for e in batch if e.type == "output"):
            chunks.append(base64.b64decode(data["base64"]) if "base64" in data else data["text"].encode())
    return b"".join(chunks)


class Output:
    def __init__(
        self, publish: Callable[[NewEvent, int], Awaitable[object]], seal: str | None, stored: int
    ) -> None:
        """`publish` is given an event and the log's new length. `stored` is how much an earlier daemon logged."""
        self.truncated = False
        self._publish = publish
        self._seal = seal
        self._stored = stored
        self._pending = bytearray()

    @property
    def size(self) -> int:
        return self._stored + len(self._pending)

    def write(self, data: bytes) -> None:
        kept = data[: MAX_LOG_BYTES - self.size]
        self.truncated |= len(kept) < len(data)
        self._pending += kept

    async def follow(self, process: Process) -> Exit:
        """Log the process's output, from the first byte that is not stored, until it ends."""
        offset = self._stored
        while True:
            chunk = await process.read(specs.Output.STDOUT, offset, CHUNK_BYTES, 0, GATHER_SECONDS)
            offset += len(chunk.data)
            self.write(chunk.data)
            self.truncated |= chunk.truncated
            if chunk.exit:
                return chunk.exit
            # A sealed log is always one event, since the number and times of events would leak what it holds.
            if self._seal is None:
                await self._flush()

    async def _flush(self) -> None:
        # Keep back a character that is not all here yet.
        _, whole = codecs.utf_8_decode(self._pending, "replace", False)
        if not whole:
            return
        try:
            await self._publish(output_event(bytes(self._pending[:whole])), self._stored + whole)
        except StorageUnavailable:
            return  # It stays pending, and goes with the outcome.
        del self._pending[:whole]
        self._stored += whole

    def rest(self) -> list[NewEvent]:
        return [output_event(bytes(self._pending), self._seal)] if self._pending or self._seal else []
