"""Bytes that arrive on the event loop, as a file for a thread to read."""

import io
from collections.abc import AsyncIterator
from typing import Any

import trio

from pinfold.isolation.files.tar_stream import CHUNK_BYTES


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    async def _gather(self) -> memoryview:
        gathered = bytearray()
        while len(gathered) < CHUNK_BYTES and (chunk := await anext(self._chunks, None)) is not None:
            gathered += chunk
        return memoryview(gathered)

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or trio.from_thread.run(self._gather)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def as_file(chunks: AsyncIterator[bytes]) -> io.BufferedReader:
    """Wrap chunks as a file. Only a thread of `trio.to_thread` can read it."""
    return io.BufferedReader(_Chunks(chunks))
