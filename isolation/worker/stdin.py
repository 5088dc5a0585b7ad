"""The writing end of a process's standard input."""

import os
from typing import BinaryIO

import trio

from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.interface import CHUNK_BYTES


class Stdin:
    def __init__(self, pipe: int | None) -> None:
        #: How much has been written. It is exact even if a write is cancelled.
        self.offset = 0
        self._pipe = pipe
        self._writing = trio.Lock()
        if pipe is not None:
            os.set_blocking(pipe, False)

    async def write(self, offset: int, data: bytes) -> bool:
        """Write the part that is new. False if nothing reads the pipe any more."""
        async with self._writing:
            if offset > self.offset and self._pipe is not None:
                raise WorkerError(f"The input has {self.offset} bytes, so none can follow at {offset}.")
            while self.offset < offset + len(data):
                if self._pipe is None:
                    return False
                try:
                    self.offset += os.write(self._pipe, memoryview(data)[self.offset - offset :])
                except BlockingIOError:
                    try:
                        await trio.lowlevel.wait_writable(self._pipe)
                    except trio.ClosedResourceError:
                        return False
                except OSError:  # A pipe says EPIPE, and a terminal EIO.
                    self.close()
            return True

    async def feed(self, source: BinaryIO) -> None:
        """Write all of `source` and close the pipe, or stop early if the guest no longer reads it."""
        while (data := source.read(CHUNK_BYTES)) and await self.write(self.offset, data):
            pass
        self.close()

    def close(self) -> None:
        if self._pipe is not None:
            trio.lowlevel.notify_closing(self._pipe)
            os.close(self._pipe)
            self._pipe = None
