"""Whole messages over a stream socket, each behind its length."""

import socket
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Protocol

import trio

from pinfold.protocols.worker.link import BadMessage

_LENGTH = struct.Struct("!I")
_READ_BYTES = 256 * 1024
_PIECES_A_WRITE = 64
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY_BYTES = socket.CMSG_LEN(_DESCRIPTOR.size)


class Frames(Protocol):
    """Whole messages, once each and in order."""

    #: On trio's clock, a time before which the last message received was not written. None if it came at once.
    written_after: float | None

    def send(self, message: bytes, enclosing: socket.socket | None = None) -> None:
        """Queue a message. This never waits. The peer may get a copy of `enclosing` with it, or may not."""

    def take_enclosed(self) -> socket.socket | None:
        """Take the socket that came with the last message received, if one did."""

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
        self._unsent: deque[bytes | memoryview] = deque()
        self._blocked = trio.Event()
        #: How many bytes have been returned as messages, lengths included.
        self._position = 0
        #: Each socket that has come, with the position of a byte of its message.
        self._enclosed: deque[tuple[int, socket.socket]] = deque()

    def send(self, message: bytes, enclosing: socket.socket | None = None) -> None:
        """Queue a message. If the peer has gone, `receive` reports that."""
        if len(message) > self._max_bytes:
            raise ValueError(f"a message of {len(message)} bytes is over the limit of {self._max_bytes}")
        was_blocked = bool(self._unsent)
        self._unsent += _LENGTH.pack(len(message)), message
        if was_blocked:
            return
        if enclosing is not None:
            with suppress(OSError):
                self._write([(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(enclosing.fileno()))])
        if not self._flush():
            self._blocked.set()

    def take_enclosed(self) -> socket.socket | None:
        is_due = self._enclosed and self._enclosed[0][0] < self._position
        return self._enclosed.popleft()[1] if is_due else None

    def _write(self, ancillary: Sequence[tuple[int, int, bytes]] = ()) -> None:
        unsent = self._unsent
        sent = self._socket.sendmsg(islice(unsent, _PIECES_A_WRITE), ancillary, socket.MSG_NOSIGNAL)
        while unsent and len(unsent[0]) <= sent:
            sent -= len(unsent.popleft())
        if sent:
            unsent[0] = memoryview(unsent[0])[sent:]

    def _flush(self) -> bool:
        try:
            while self._unsent:
                self._write()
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
        if unwanted := self.take_enclosed():
            unwanted.close()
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
                    self._position += end
                    return message
            await trio.lowlevel.wait_readable(self._socket)
            try:
                data, ancillary, _, _ = self._socket.recvmsg(
                    _READ_BYTES, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                continue
            except ConnectionError:
                return None
            if not data:
                return None
            received += data
            # A read that brings a descriptor ends within the bytes that were sent with it.
            for _, _, descriptors in ancillary:
                for (descriptor,) in _DESCRIPTOR.iter_unpack(descriptors):
                    self._enclosed.append(
                        (self._position + len(received) - 1, socket.socket(fileno=descriptor))
                    )
