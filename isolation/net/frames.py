"""Whole messages over a stream socket, each behind its length."""

import socket
import struct
from typing import Protocol

import trio

from pinfold.protocols.worker.link import BadMessage

_LENGTH = struct.Struct("!I")
_READ_BYTES = 256 * 1024


class Frames(Protocol):
    """Whole messages, once each and in order."""

    #: On trio's clock, a time before which the last message received was not written. None if it came at once.
    written_after: float | None

    def send(self, message: bytes) -> None:
        """Queue a message. This never waits."""

    async def keep_sending(self) -> None:
        """Send queued messages. This must be running for all of them to arrive."""

    async def receive(self) -> bytes | None:
        """Return the next message, or None once the peer has gone."""


class FrameSocket:
    """Whole messages over a socket. Sending never waits, so a cancelled sender cannot leave half a message.

    What the socket does not take at once is held, so each sender must bound what it has in flight.
    """

    def __init__(self, sock: socket.socket, max_bytes: int) -> None:
        sock.setblocking(False)
        self.written_after: float | None = None
        self._socket = sock
        self._max_bytes = max_bytes
        self._received = bytearray()
        self._unsent = bytearray()
        self._blocked = trio.Event()

    def send(self, message: bytes) -> None:
        """Queue a message. If the peer has gone, `receive` reports that."""
        if len(message) > self._max_bytes:
            raise ValueError(f"a message of {len(message)} bytes is over the limit of {self._max_bytes}")
        was_blocked = bool(self._unsent)
        self._unsent += _LENGTH.pack(len(message))
        self._unsent += message
        if not was_blocked and not self._flush():
            self._blocked.set()

    def _flush(self) -> bool:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        return not self._unsent

    async def keep_sending(self) -> None:
        """Send what was held, until cancelled."""
        while True:
            await self._blocked.wait()
            while not self._flush():
                await trio.lowlevel.wait_writable(self._socket)
            self._blocked = trio.Event()

    async def receive(self) -> bytes | None:
        """Return the next message, or None once the peer has gone. Raises BadMessage if one is too large."""
        received = self._received
        while True:
            if len(received) >= _LENGTH.size:
                (size,) = _LENGTH.unpack_from(received)
                if size > self._max_bytes:
                    raise BadMessage(f"a message of {size:,} bytes, and the limit is {self._max_bytes:,}")
                if len(received) >= (end := _LENGTH.size + size):
                    with memoryview(received) as view:
                        message = bytes(view[_LENGTH.size : end])
                    del received[:end]
                    return message
            await trio.lowlevel.wait_readable(self._socket)
            try:
                data = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                continue
            except ConnectionError:
                return None
            if not data:
                return None
            received += data
