"""A sandbox's streams in the forms that the daemon uses: trio's listeners, downloads and uploads."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Self

import trio

from pinfold.protocols.ids import new_id
from pinfold.protocols.worker.errors import SandboxLost, StreamBroken
from pinfold.protocols.worker.interface import CHUNK_BYTES, Sandbox, Stream
from pinfold.protocols.worker.specs import Export, Upload


@contextmanager
def _as_broken() -> Iterator[None]:
    try:
        yield
    except (StreamBroken, SandboxLost) as error:
        raise trio.BrokenResourceError from error


class GuestStream(trio.abc.HalfCloseableStream):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._received = b""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self._received:
            await trio.lowlevel.checkpoint()
        else:
            with _as_broken():
                self._received = await self._stream.receive()
        data = self._received[:max_bytes]
        self._received = self._received[len(data) :]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with _as_broken():
            await self._stream.send(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def send_eof(self) -> None:
        with _as_broken():
            await self._stream.send_eof()

    async def aclose(self) -> None:
        self._stream.close()
        await trio.lowlevel.checkpoint()


class GuestListener(trio.abc.Listener[GuestStream]):
    """Accepts a guest's connections to one port. Once closed, it leaves new ones waiting for the next daemon."""

    def __init__(self, box: Sandbox, port: int) -> None:
        self._box, self._port = box, port

    async def accept(self) -> GuestStream:
        return GuestStream(await self._box.accept(self._port))

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class Chunks:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not (data := await self._stream.receive()):
            raise StopAsyncIteration
        return data


@asynccontextmanager
async def download(box: Sandbox, folder: str, export: Export, max_bytes: int) -> AsyncIterator[Chunks]:
    stream = await box.get(folder, export, max_bytes)
    try:
        yield Chunks(stream)
    finally:
        stream.close()


@asynccontextmanager
async def uploaded(box: Sandbox, chunks: AsyncIterable[bytes]) -> AsyncIterator[Upload]:
    """Upload the bytes to the sandbox, and yield them as a source that lasts for the block."""
    upload, offset, gathered = Upload(new_id("upl")), 0, bytearray()
    try:
        async for chunk in chunks:
            gathered += chunk
            while len(gathered) >= CHUNK_BYTES:
                await box.upload(upload.name, offset, bytes(gathered[:CHUNK_BYTES]))
                del gathered[:CHUNK_BYTES]
                offset += CHUNK_BYTES
        await box.upload(upload.name, offset, bytes(gathered))
        yield upload
    finally:
        box.discard_upload(upload.name)


@asynccontextmanager
async def egress(
    box: Sandbox,
    endpoints: Sequence[str],
    on_refusal: Callable[[str], None],
    *,
    port: int = 0,
    known: int = 0,
) -> AsyncIterator[dict[str, str]]:
    """Let the guest reach these `host:port`s through a proxy, and yield the variables that point at it.

    By the end of the block, `on_refusal` has had each endpoint that was refused, after the first `known`.
    """

    async def report(wait: bool) -> None:
        nonlocal known
        for endpoint in await box.refused(known, wait):
            known += 1
            on_refusal(endpoint)

    async def keep_reporting() -> None:
        while True:
            await report(wait=True)

    environment = await box.allow_egress(endpoints, port)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_reporting)
        yield environment
        nursery.cancel_scope.cancel()
    await report(wait=False)
