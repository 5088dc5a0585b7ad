"""Large messages on their way to peers that may be slow. Past an allowance of memory, they wait on disk."""

import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import ExitStack
from pathlib import Path

from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.limits import MB
from pinfold.store.store import StorageUnavailable

#: What is sent at a time. A peer that stalls holds one piece, and the HTTP library's copy of it.
PIECE_BYTES = 128 * 1024
#: The allowance of memory for each holder.
MEMORY_BYTES = 16 * MB


class Held:
    def __init__(self, content: bytes | int, size: int) -> None:
        """`content` is the message, or the descriptor of a file that has it."""
        self._content = content
        self.size = size

    async def pieces(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, PIECE_BYTES):
            if isinstance(self._content, bytes):
                yield self._content[start : start + PIECE_BYTES]
            else:
                yield await in_thread(os.pread, self._content, PIECE_BYTES, start)

    def drop(self) -> None:
        self._content = b""


class Buffers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: Bytes by holder: in all, and in memory.
        self.held = Counter[Hashable]()
        self.in_memory = Counter[Hashable]()

    async def hold(self, holder: Hashable, message: bytes, until: ExitStack) -> Held:
        """Hold a message, in memory or on disk. The caller should then drop it. A single piece is not counted."""
        if (size := len(message)) <= PIECE_BYTES:
            return Held(message, size)
        self.held[holder] += size
        until.callback(self.held.subtract, {holder: size})
        if self.in_memory[holder] + size <= MEMORY_BYTES:
            self.in_memory[holder] += size
            until.callback(self.in_memory.subtract, {holder: size})
            until.callback((held := Held(message, size)).drop)
            return held
        try:
            file = until.enter_context(tempfile.TemporaryFile(dir=self._folder, buffering=0))  # noqa: SIM115
            written = 0
            while written < size:
                written += await in_thread(file.write, memoryview(message)[written:])
        except OSError as error:
            raise StorageUnavailable(error.strerror) from error
        return Held(file.fileno(), size)
