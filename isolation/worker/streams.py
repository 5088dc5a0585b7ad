"""Byte streams that leave a sandbox: a guest's connections, and downloads of its files."""

import io
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import trio

from pinfold.isolation.files.faults import file_faults
from pinfold.isolation.sharing.slices import sliced
from pinfold.protocols.sharing import current_tenant
from pinfold.protocols.worker.errors import SandboxLost, StreamBroken, WorkerError
from pinfold.protocols.worker.interface import CHUNK_BYTES, Stream

_GONE = (trio.BrokenResourceError, trio.ClosedResourceError)


class Connection:
    def __init__(self, stream: trio.SocketStream, open_streams: set[Stream]) -> None:
        """The connection stays in `open_streams` until it is closed."""
        self._stream = stream
        self._open_streams = open_streams
        open_streams.add(self)

    async def receive(self) -> bytes:
        try:
            return bytes(await self._stream.receive_some(CHUNK_BYTES // 2))
        except _GONE:
            raise StreamBroken("The connection was closed.") from None

    async def send(self, data: bytes) -> None:
        try:
            await self._stream.send_all(data)
        except _GONE:
            raise StreamBroken("The connection was closed.") from None

    async def send_eof(self) -> None:
        with suppress(*_GONE):
            await self._stream.send_eof()

    def close(self) -> None:
        self._open_streams.discard(self)
        self._stream.socket.close()


class _Sender(io.RawIOBase):
    """A socket as a file that knows its position, which tarfile asks for."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._sent = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._sent += (count := self._socket.send(data))
        return count

    def tell(self) -> int:
        return self._sent


class Download(Connection):
    """A download that a thread writes as fast as it is read, so that none of it is held."""

    def __init__(self, write: Callable[[IO[bytes]], None], open_streams: set[Stream]) -> None:
        near, far = socket.socketpair()
        super().__init__(trio.SocketStream(trio.socket.from_stdlib_socket(near)), open_streams)
        self._error: Exception | None = WorkerError("The download broke off.")
        threading.Thread(target=self._produce, args=(write, far, current_tenant.get()), daemon=True).start()

    def _produce(self, write: Callable[[IO[bytes]], None], far: socket.socket, tenant: str) -> None:
        with far, sliced(tenant):
            try:
                with file_faults(), io.BufferedWriter(_Sender(far), CHUNK_BYTES // 2) as out:
                    write(out)
                self._error = None
            except WorkerError as error:
                # A copy, since the traceback would keep the files of an unfinished walk open.
                self._error = type(error)(str(error))
            except Exception as error:
                self._error = error

    async def receive(self) -> bytes:
        try:
            data = await super().receive()
        except StreamBroken:
            raise SandboxLost("The sandbox was removed during the download.") from None
        if not data and self._error:
            raise self._error
        return data
