"""A packed layer read as the tar archive inside it: once, forwards, and never much at a time."""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, cast

import zstandard

from pinfold.isolation.files.tar_memory import forget_entries
from pinfold.protocols.worker.errors import BadImage

CHUNK_BYTES = 1 << 20
#: tarfile reads a long name or an extended header in one piece, at whatever size the archive claims.
MAX_HEADER_BYTES = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_GZIP_FRAMING = 16 + zlib.MAX_WBITS

Read = Callable[[int], bytes]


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


def compression_of(source: io.BufferedReader) -> str:
    """Detect the compression from the bytes, since `docker save` and some registries give the wrong media type."""
    magic = source.peek(len(_ZSTD_MAGIC))
    return "+gzip" if magic.startswith(_GZIP_MAGIC) else "+zstd" if magic.startswith(_ZSTD_MAGIC) else ""


def _decompress(source: io.BufferedReader) -> Iterator[bytes]:
    compression = compression_of(source)
    try:
        if compression == "+gzip":
            yield from _gunzip(source)
            return
        read: Read = source.read
        if compression == "+zstd":
            read = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True).read
        while chunk := read(CHUNK_BYTES):
            yield chunk
    except (zlib.error, zstandard.ZstdError) as error:
        raise BadImage(f"it cannot be decompressed ({error})") from None


class TarStream:
    """A minimal file object for tarfile. It hashes and counts all that passes through it."""

    def __init__(self, source: io.BufferedReader, max_bytes: int) -> None:
        self._chunks = _decompress(source)
        self._max_bytes = max_bytes
        self._hash = hashlib.sha256()
        self._buffer = memoryview(b"")
        self._taken = 0
        self._header_bytes = 0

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
        self._header_bytes += size
        if size < 0 or self._header_bytes > MAX_HEADER_BYTES:
            raise BadImage(f"it has a tar header of more than {MAX_HEADER_BYTES} bytes")
        return b"".join(self.pieces(size))

    def tell(self) -> int:
        return self._taken - len(self._buffer)

    def seek(self, position: int) -> None:
        if position < self.tell():
            raise BadImage("it has a tar entry that overlaps the one before")
        for _ in self.pieces(position - self.tell()):
            pass

    def entries(self) -> Iterator[tarfile.TarInfo]:
        """Yield each header. A file's content comes next in the stream, and need not be read."""
        try:
            archive = tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8")
            while entry := archive.next():
                forget_entries(archive)
                self._header_bytes = 0
                yield entry
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
            # tarfile lets the last four out when an extended header is malformed.
            if self._taken:  # Some tools write an empty layer as no bytes at all.
                raise BadImage(f"it is not a valid tar archive ({str(error)[:200]})") from None

    def finish(self) -> str:
        """Read the padding after the last entry, and return the digest of the whole archive."""
        while self._fill():
            if bytes(self._buffer).strip(b"\0"):
                raise BadImage("it has a damaged tar header, or data after the archive's end")
            self._buffer = memoryview(b"")
        return f"sha256:{self._hash.hexdigest()}"
