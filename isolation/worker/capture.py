"""All that a step writes to one stream, up to its limit: in memory while it is short, and then in a file."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

import trio

from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import HostDiskFull

#: More than this goes to the file.
BUFFER_BYTES = MB
PIECE_BYTES = 64 * 1024


class Capture:
    def __init__(self, pipe: int, path: str, max_bytes: int, head_bytes: int, floor: DiskFloor) -> None:
        """The caller closes the pipe's reading end afterwards."""
        self.path = path
        self.head = b""
        self.size = 0
        self.overflowed = False
        self.pipe = pipe
        self._max_bytes = max_bytes
        self._head_bytes = head_bytes
        self._floor = floor
        self._buffer = bytearray()
        self._open = True

    async def fill(self, on_overflow: Callable[[], None]) -> None:
        """Read until the pipe ends or the limit is passed. If cancelled, take what the pipe holds at that moment."""
        os.set_blocking(self.pipe, False)
        try:
            while self._open:
                await trio.lowlevel.wait_readable(self.pipe)
                if self._read(BUFFER_BYTES if self.size > PIECE_BYTES else PIECE_BYTES) == PIECE_BYTES:
                    # The pipe was full. In a larger one, the writer waits less for the worker.
                    with suppress(OSError):
                        fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, BUFFER_BYTES)
                if self.overflowed:
                    on_overflow()
                elif len(self._buffer) >= BUFFER_BYTES:
                    await self.flush()
        finally:
            self.take_rest()

    def take_rest(self) -> None:
        """Take what the pipe holds at this moment."""
        if self._open:
            os.set_blocking(self.pipe, False)
            self._read(fcntl.fcntl(self.pipe, fcntl.F_GETPIPE_SZ))

    def _read(self, size: int) -> int:
        try:
            data = os.read(self.pipe, size)
        except BlockingIOError:
            return 0
        kept = data[: self._max_bytes - self.size]
        self.head += kept[: self._head_bytes - len(self.head)]
        self.size += len(kept)
        self._buffer += kept
        self.overflowed = len(kept) < len(data)
        self._open = bool(data) and not self.overflowed
        return len(data)

    async def flush(self) -> None:
        """Write the buffer out, so that the file has the whole stream."""

        def write() -> None:
            if self._floor.reached(os.path.dirname(self.path)):
                raise HostDiskFull(f"less than sandbox.min_free_mb, {self._floor.mb} MB, is free")
            with open(self.path, "ab") as file:
                file.write(self._buffer)
            self._buffer.clear()

        await in_thread(write)

    def pieces(self) -> Iterator[bytes]:
        """Yield the captured bytes in pieces. This blocks if there is a file."""
        if self.size > len(self._buffer):
            with open(self.path, "rb") as file:
                yield from iter(lambda: file.read(PIECE_BYTES), b"")
        for start in range(0, len(self._buffer), PIECE_BYTES):
            yield bytes(self._buffer[start : start + PIECE_BYTES])

    async def discard(self) -> None:
        if self.size > len(self._buffer):
            await in_thread(os.unlink, self.path)
