"""A packed layer read as the tar archive inside it: once, forwards, and never much at a time."""

import hashlib
import io
import zlib
from collections.abc import Callable, Iterator

import zstandard

CHUNK_BYTES = 1 << 20
#: tarfile reads a long name or an extended header in one piece, at whatever size the archive claims.
MAX_HEADER_BYTES = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_GZIP_FRAMING = 16 + zlib.MAX_WBITS

Read = Callable[[int], bytes]


class BadImage(Exception):
    """The image is malformed, hostile or over a limit. Trying again will not help."""


def _gunzip(source: io.BufferedReader) -> Iterator[bytes]:
    inflater = None
    # Small reads, since zlib copies the input it has not used yet after every full chunk.
    while packed := source.read(CHUNK_BYTES // 4):
        while True:
            # A layer may be many gzip members end to end, as eStargz makes them.
            inflater = inflater or zlib.decompressobj(_GZIP_FRAMING)
            yield (chunk := inflater.decompress(packed, CHUNK_BYTES))
            if inflater.eof:
                packed, inflater = inflater.unused_data, None
                if not packed:
                    break
            elif not (packed := inflater.unconsumed_tail) and len(chunk) < CHUNK_BYTES:
                break
    if inflater:
        raise BadImage("its gzip stream ends early")


def decompress(source: io.BufferedReader) -> Iterator[bytes]:
    """The bytes decide the format: `docker save` and some registries give the wrong media type."""
    magic = source.peek(len(_ZSTD_MAGIC))
    try:
        if magic.startswith(_GZIP_MAGIC):
            yield from _gunzip(source)
            return
        read: Read = source.read
        if magic.startswith(_ZSTD_MAGIC):
            read = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True).read
        while chunk := read(CHUNK_BYTES):
            yield chunk
    except (zlib.error, zstandard.ZstdError) as error:
        raise BadImage(f"it cannot be decompressed ({error})") from None


class TarStream:
    """As much of a file as tarfile needs. It hashes and counts all that passes."""

    def __init__(self, chunks: Iterator[bytes], max_bytes: int) -> None:
        self._chunks = chunks
        self._max_bytes = max_bytes
        self._hash = hashlib.sha256()
        self._buffer = memoryview(b"")
        self._taken = 0

    def _fill(self) -> bool:
        while not self._buffer:
            if (chunk := next(self._chunks, None)) is None:
                return False
            self._taken += len(chunk)
            if self._taken > self._max_bytes:
                raise BadImage("it unpacks to more than images.max_unpacked_mb allows")
            self._hash.update(chunk)
            self._buffer = memoryview(chunk)
        return True

    def pieces(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, or fewer at the end, without a copy."""
        while size > 0 and self._fill():
            piece, self._buffer = self._buffer[:size], self._buffer[size:]
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER_BYTES:
            raise BadImage(f"it has a tar header of {size} bytes")
        return b"".join(self.pieces(size))

    def tell(self) -> int:
        return self._taken - len(self._buffer)

    def seek(self, position: int) -> None:
        if position < self.tell():
            raise BadImage("it has a tar entry that overlaps the one before")
        for _ in self.pieces(position - self.tell()):
            pass

    def finish(self) -> str:
        """Read the padding after the last entry, and give the digest of the whole."""
        while self._fill():
            if any(self._buffer):
                raise BadImage("it has a damaged tar header, or data after the archive's end")
            self._buffer = memoryview(b"")
        return f"sha256:{self._hash.hexdigest()}"
