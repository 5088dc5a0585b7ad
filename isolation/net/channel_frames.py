"""A `Channel` at work: whole messages over NATS, as `FrameSocket` has them over a socket."""

import math
import socket
from collections.abc import Callable

import trio

from pinfold.protocols.worker import wire
from pinfold.protocols.worker.channel import Arrival, Channel
from pinfold.protocols.worker.link import Packet, Session


class ChannelFrames:
    def __init__(self, session: Session, publish: Callable[[bytes], None]) -> None:
        self.channel = Channel(session, trio.current_time())
        self.written_after: float | None = None
        self._publish = publish
        self._arrivals, self._inbox = trio.open_memory_channel[Arrival](math.inf)
        self._resting = trio.CancelScope()
        self._closed = False

    def send(self, message: bytes, enclosing: socket.socket | None = None) -> None:
        """Queue a message. Messages that are sent together share a packet."""
        self.channel.send(message)
        self._resting.deadline = self.channel.due

    def take_enclosed(self) -> None:
        """Return None, since a socket cannot go to another host."""

    def flush(self) -> None:
        for packet in self.channel.packets(trio.current_time()):
            self._publish(wire.encode(packet))

    async def keep_sending(self) -> None:
        while True:
            self.flush()
            with trio.CancelScope(deadline=self.channel.due) as self._resting:
                await trio.sleep_forever()

    def feed(self, packet: Packet) -> int:
        """Take a packet, and return how many messages it completed. Raises BadMessage."""
        if self._closed:
            return 0
        arrivals = self.channel.receive(packet, trio.current_time())
        for arrival in arrivals:
            self._arrivals.send_nowait(arrival)
        self._resting.deadline = self.channel.due
        return len(arrivals)

    async def receive(self) -> bytes | None:
        try:
            message, self.written_after = await self._inbox.receive()
        except trio.EndOfChannel:
            return None
        return message

    def close(self) -> None:
        self._closed = True
        self._arrivals.close()
