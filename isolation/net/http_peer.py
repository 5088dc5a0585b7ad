"""The other end of an HTTP/1 connection, as h11's events on a stream."""

from contextlib import suppress

import h11
import trio
from trio.abc import HalfCloseableStream

MAX_HEAD_BYTES = 64 * 1024
#: Longer than any SDK keeps an idle connection, so that it is the client that closes. And a git server may
#: think for minutes before it sends a pack.
QUIET_SECONDS = 300
CHUNK = 64 * 1024


class HungUp(Exception):
    """The connection broke, or the peer sent or took nothing for too long."""


class Peer:
    def __init__(self, stream: HalfCloseableStream, our_role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(our_role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def receive(self) -> object:
        """The next event. Raises HungUp or h11.RemoteProtocolError."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            with trio.move_on_after(QUIET_SECONDS), suppress(trio.BrokenResourceError):
                self.http.receive_data(bytes(await self.stream.receive_some(CHUNK)))
                continue
            raise HungUp
        return event

    async def receive_body(self) -> bytes:
        """The next piece of a body, or nothing at its end."""
        event = await self.receive()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def send(self, *events: h11.Event) -> None:
        data = b"".join(self.http.send(event) or b"" for event in events)
        with trio.move_on_after(QUIET_SECONDS), suppress(trio.BrokenResourceError):
            await self.stream.send_all(data)
            return
        raise HungUp
