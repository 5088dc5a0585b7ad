"""The bodies in which the SDKs send files, taken apart as they arrive."""

import zlib
from collections.abc import AsyncIterator

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.sansio.multipart import Data, Epilogue, Event, File, MultipartDecoder, NeedData

from pinfold.daemon.http.call import too_large
from pinfold.isolation.sharing.turns import turn
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem

MAX_FILES = 10_000
DISK_ADVICE = "That is the sandbox's disk."
_PIECE_BYTES = 256 * 1024


def _malformed(what: str) -> Problem:
    return Problem(400, "malformed_request", f"The body is not {what}. Send it again.")


async def unzipped(chunks: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    gzip, size = zlib.decompressobj(wbits=31), 0
    async for chunk in chunks:
        while True:
            try:
                async with turn():
                    piece = gzip.decompress(chunk, _PIECE_BYTES)
            except zlib.error:
                raise _malformed("one whole gzip stream") from None
            if gzip.unused_data:
                raise _malformed("one whole gzip stream")
            if (size := size + len(piece)) > max_bytes:
                raise too_large(max_bytes, DISK_ADVICE)
            if not piece:
                break
            yield piece
            chunk = gzip.unconsumed_tail
    if not gzip.eof:
        raise _malformed("one whole gzip stream")


class Form:
    """`multipart/form-data`. Read each file's `content` before asking for the next."""

    def __init__(self, boundary: str, chunks: AsyncIterator[bytes]) -> None:
        self._decoder = MultipartDecoder(boundary.encode(), MB, max_parts=MAX_FILES)
        self._chunks = chunks

    async def _event(self) -> Event:
        try:
            while isinstance(event := self._decoder.next_event(), NeedData):
                if self._decoder.complete:
                    raise _malformed("a whole multipart form")
                self._decoder.receive_data(await anext(self._chunks, None))
        except (ValueError, RequestEntityTooLarge):
            raise _malformed(f"a whole multipart form of at most {MAX_FILES} files") from None
        return event

    async def next_filename(self) -> str | None:
        while not isinstance(event := await self._event(), Epilogue):
            if isinstance(event, File):
                return event.filename
        return None

    async def content(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._event(), Data):
            yield event.data
            if not event.more_data:
                return
