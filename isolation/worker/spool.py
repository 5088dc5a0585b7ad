"""One output stream of a process, held until the daemon has stored it."""

import fcntl
import os
import threading
import time
from contextlib import suppress

import trio

from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import WorkerError

#: With this much unread, the spool stops taking more, and the process waits.
MAX_UNREAD_BYTES = 4 * MB
_READ_BYTES = 64 * 1024
#: A flood is dropped in large steps: the pipe is made this large, and a nearly empty one is left to fill.
_FLOOD_BYTES = MB
_FLOOD_PAUSE_SECONDS = 0.0002
#: After this many small writes that the reader has yet to take, further ones gather in the pipe. They wait there
#: until the reader takes some, or for this long at most. Otherwise each would wake the worker.
_SMALL_WRITES, _GATHER_SECONDS = 4, 0.005


class Spool:
    def __init__(self, pipe: int | None, max_bytes: int | None) -> None:
        """This takes ownership of the pipe's reading end. What follows the first `max_bytes` is dropped."""
        self.truncated = False
        self.pipe = pipe
        self._max_bytes = max_bytes
        self._data = bytearray()
        #: The offsets of `_data[0]`, and of the first byte that no reader has had.
        self._start = self._unread = 0
        self._small_writes = 0
        self._changed = trio.Event()
        if pipe is not None:
            os.set_blocking(pipe, False)

    @property
    def end(self) -> int:
        return self._start + len(self._data)

    @property
    def closed(self) -> bool:
        return self.pipe is None

    async def changed(self) -> None:
        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    def add(self, data: bytes) -> None:
        """Append data to a spool that has no pipe."""
        self._data += data
        self.wake()

    def drop_before(self, offset: int) -> None:
        if offset > self._start:
            del self._data[: offset - self._start]
            self._start = offset

    def take(self, offset: int, max_bytes: int) -> bytes:
        self.check(offset)
        data = bytes(self._data[offset - self._start : offset - self._start + max_bytes])
        was_paused = self._full() or self._small_writes >= _SMALL_WRITES
        self._unread = max(self._unread, offset + len(data))
        if self._unread == self.end:
            self._small_writes = 0
        if was_paused:
            self.wake()
        return data

    def check(self, offset: int) -> None:
        if not self._start <= offset <= self.end:
            raise WorkerError(f"The output is held from {self._start} to {self.end}, and not at {offset}.")

    def _full(self) -> bool:
        return self._max_bytes is None and self.end - self._unread >= MAX_UNREAD_BYTES

    async def fill(self) -> None:
        """Read until the pipe ends. If cancelled, take what the pipe holds at that moment."""
        try:
            while self.pipe is not None:
                if self._full():
                    await self.changed()
                    continue
                await trio.lowlevel.wait_readable(self.pipe)
                before = self.end
                self._read(_READ_BYTES)
                self._small_writes = self._small_writes + 1 if self.end - before < _READ_BYTES // 2 else 0
                if self._small_writes >= _SMALL_WRITES and not self.closed:
                    with trio.move_on_after(_GATHER_SECONDS):
                        await self.changed()
        finally:
            if self.pipe is not None:
                self._read(fcntl.fcntl(self.pipe, fcntl.F_GETPIPE_SZ))
            self.close()

    def _read(self, size: int) -> None:
        assert self.pipe is not None
        try:
            data = os.read(self.pipe, size)
        except BlockingIOError:
            return
        kept = data if self._max_bytes is None else data[: self._max_bytes - self.end]
        self._data += kept
        if len(kept) < len(data):
            self.truncated = True
            threading.Thread(target=_drop_all, args=(self.pipe,), daemon=True).start()
            self.pipe = None
        elif not data:
            self.close()
        self.wake()

    def close(self) -> None:
        if self.pipe is not None:
            os.close(self.pipe)
            self.pipe = None
            self.wake()


def _drop_all(pipe: int) -> None:
    """Discard the rest of a pipe. With splice, the kernel frees the pages without copying them."""
    with open(pipe, "rb", buffering=0), open(os.devnull, "wb", buffering=0) as nowhere:
        os.set_blocking(pipe, True)
        with suppress(PermissionError):  # The account has too many large pipes already.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _FLOOD_BYTES)
        while size := os.splice(pipe, nowhere.fileno(), _FLOOD_BYTES):
            if size < _READ_BYTES:
                time.sleep(_FLOOD_PAUSE_SECONDS)
