"""A socket pair as a `Stream` of the worker's interface. A worker can hand its end to a daemon on the same host.

It is not a pipe, since large pipes count against a limit that all of an account's sandboxes share.
"""

import socket
from collections.abc import Callable
from contextlib import suppress

import trio

from pinfold.protocols.worker.errors import SandboxLost, StreamBroken
from pinfold.protocols.worker.interface import CHUNK_BYTES


def large_pair() -> tuple[socket.socket, socket.socket]:
    """Make a pair that holds two chunks in each direction, or as much as the host allows."""
    pair = socket.socketpair()
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)  # The kernel doubles it.
    return pair


class PairEnd:
    """One task at a time may receive, and one may send."""

    def __init__(self, sock: socket.socket, on_close: Callable[[], object]) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._on_close = on_close

    def _check_open(self) -> None:
        if self.socket.fileno() < 0:
            raise SandboxLost("The stream was closed while it was in use.")

    async def receive(self) -> bytes:
        while True:
            self._check_open()
            with suppress(trio.ClosedResourceError):
                await trio.lowlevel.wait_readable(self.socket)
            self._check_open()
            try:
                return self.socket.recv(CHUNK_BYTES)
            except BlockingIOError:
                continue
            except ConnectionResetError:  # The peer left input unread. All that it sent has been received.
                return b""

    async def send(self, data: bytes) -> None:
        """Raises StreamBroken if the peer has gone. This is a checkpoint only if it has to wait."""
        rest = memoryview(data)
        while rest:
            self._check_open()
            try:
                rest = rest[self.socket.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                with suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_writable(self.socket)
            except ConnectionError:
                raise StreamBroken("The other end has been closed.") from None

    async def send_eof(self) -> None:
        self._check_open()
        self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """End the stream, also for another process that holds this end."""
        if self.socket.fileno() >= 0:
            self._on_close()
            trio.lowlevel.notify_closing(self.socket)
            self.socket.shutdown(socket.SHUT_RDWR)
            self.socket.close()
