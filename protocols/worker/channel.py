"""Messages of any size, once each and in order, over packets that may be lost, repeated or overtaken.

Each side sends one stream of bytes. A packet says where its bytes belong, and how many have arrived from the other
side. A side that sees a gap says so, and the other goes back to there. Nothing is sent again for mere slowness.
An empty packet shows a gap at the end of the stream, and is the heartbeat.

A packet also bears a mark, which is a count, and a message names the last mark that its sender had seen when it was
written. So the receiver knows a moment on its own clock before which the message was not written. A worker counts a
lease from then, and so no delay or repeat can extend one.
"""

import math
import struct
from bisect import bisect_right
from typing import NamedTuple

from pinfold.protocols.worker.link import BadMessage, Packet, Session
from pinfold.protocols.worker.wire import MAX_MESSAGE_BYTES

PACKET_BYTES = 256 * 1024
#: How many bytes may be unacknowledged. It is also the most that a gap makes a side send again.
WINDOW_BYTES = 4 * PACKET_BYTES
#: How long an acknowledgement waits for an outgoing message to travel with.
ACKNOWLEDGE_SECONDS = 0.1
#: The heartbeat while something that was sent has not been acknowledged.
ASK_SECONDS = 0.25
#: The least time between two rewinds, so that a peer cannot ask for a whole window with every packet.
REWIND_SECONDS = 0.05
MARK_SECONDS = 0.02
#: Beyond this many marks, every second mark of the older half is forgotten.
MAX_MARKS = 1024

#: A message's header: its size, and the last mark that its sender had seen.
_HEADER = struct.Struct("!IQ")


class Arrival(NamedTuple):
    message: bytes
    #: The message was written no earlier than this, by the receiver's clock.
    written_after: float


def heartbeat_seconds(lease_seconds: float) -> float:
    """Choose the heartbeat's interval.

    A renewal counts from the packet before it, so a lease loses up to one interval.
    """
    return min(max(lease_seconds / 10, 0.05), 1)


class Channel:
    def __init__(
        self,
        session: Session,
        now: float,
        packet_bytes: int = PACKET_BYTES,
        window_bytes: int = WINDOW_BYTES,
    ) -> None:
        self.session = session
        self.heartbeat_seconds = 1.0
        #: When the last packet came.
        self.heard_at = now
        self._packet_bytes, self._window_bytes = packet_bytes, window_bytes

        #: The stream from `_acknowledged` on.
        self._outgoing = bytearray()
        self._acknowledged = self._sent = self._most_sent = 0
        #: How many times this side has rewound.
        self._round = 0
        self._sent_at = self._rewound_at = -math.inf
        #: Since when sent bytes have been waiting without any acknowledgement.
        self.waiting_since = math.inf

        #: The part of a message that has come.
        self._incoming = bytearray()
        self._received = self._told = 0
        #: The other side's last round that had a gap.
        self._gap = -1
        self._tell_at = math.inf

        #: Each mark, and when it was first sent. The other side knew of the session by none earlier than this.
        self._marks = [(0, now)]
        self._seen_mark = 0

    @property
    def backlog(self) -> int:
        """The number of bytes that are held until they are acknowledged."""
        return len(self._outgoing)

    @property
    def moved(self) -> int:
        """The number of bytes that have arrived, in both directions together."""
        return self._received + self._acknowledged

    @property
    def arriving(self) -> int:
        """The full size of the message that has partly arrived, or 0."""
        return _HEADER.unpack_from(self._incoming)[0] if len(self._incoming) >= _HEADER.size else 0

    def send(self, message: bytes) -> None:
        if len(message) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message of {len(message)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        self._outgoing += _HEADER.pack(len(message), self._seen_mark)
        self._outgoing += message

    def _sendable(self) -> int:
        return self._acknowledged + min(len(self._outgoing), self._window_bytes) - self._sent

    @property
    def due(self) -> float:
        """When `packets` will next have a packet to send."""
        if self._sendable():
            return -math.inf
        pause = min(self.heartbeat_seconds, ASK_SECONDS if self._outgoing else math.inf)
        return min(self._sent_at + pause, self._tell_at)

    def packets(self, now: float) -> list[Packet]:
        """Return the packets to send now."""
        packets = []
        while self.due <= now:
            start = self._sent - self._acknowledged
            data = bytes(self._outgoing[start : start + min(self._sendable(), self._packet_bytes)])
            packets.append(
                Packet(
                    self.session, self._round, self._sent, data, self._received, self._gap, self._mark(now)
                )
            )
            self._sent += len(data)
            self._most_sent = max(self._most_sent, self._sent)
            self._sent_at, self._told, self._tell_at = now, self._received, math.inf
            if data:
                self.waiting_since = min(self.waiting_since, now)
        return packets

    def _mark(self, now: float) -> int:
        mark, since = self._marks[-1]
        if now >= since + MARK_SECONDS:
            self._marks.append((mark := mark + 1, now))
            if len(self._marks) > MAX_MARKS:
                del self._marks[1 : MAX_MARKS // 2 : 2]
        return mark

    def receive(self, packet: Packet, now: float) -> list[Arrival]:
        """Take a packet, and return the messages that it completes. After BadMessage, the channel cannot be used."""
        if len(packet.data) > self._packet_bytes:
            raise BadMessage(
                f"a packet of {len(packet.data):,} bytes, and the limit is {self._packet_bytes:,}"
            )
        if packet.received > self._most_sent:
            raise BadMessage("word that bytes arrived which were never sent")
        self.heard_at, self._seen_mark = now, max(self._seen_mark, packet.mark)
        self._take_acknowledgement(packet, now)
        if packet.offset > self._received:
            is_news, self._gap = packet.round > self._gap, max(self._gap, packet.round)
            self._tell_by(now if is_news else now + ACKNOWLEDGE_SECONDS)
        elif packet.data:
            new = packet.data[self._received - packet.offset :]
            self._incoming += new
            self._received += len(new)
            is_much = self._received - self._told >= self._packet_bytes
            self._tell_by(now if is_much else now + ACKNOWLEDGE_SECONDS)
        return self._whole_messages()

    def _tell_by(self, when: float) -> None:
        self._tell_at = min(self._tell_at, when)

    def _take_acknowledgement(self, packet: Packet, now: float) -> None:
        if packet.received > self._acknowledged:
            del self._outgoing[: packet.received - self._acknowledged]
            self._acknowledged, self._sent = packet.received, max(self._sent, packet.received)
            self.waiting_since = now if self._most_sent > self._acknowledged else math.inf
        if packet.gap == self._round and now >= self._rewound_at + REWIND_SECONDS:
            self._round, self._sent, self._rewound_at = self._round + 1, self._acknowledged, now

    def _whole_messages(self) -> list[Arrival]:
        arrivals, incoming = [], self._incoming
        while len(incoming) >= _HEADER.size:
            size, mark = _HEADER.unpack_from(incoming)
            if size > MAX_MESSAGE_BYTES:
                raise BadMessage(f"a message of {size:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}")
            if len(incoming) < (end := _HEADER.size + size):
                break
            with memoryview(incoming) as view:
                message = bytes(view[_HEADER.size : end])
            del incoming[:end]
            # No later message can name an earlier mark.
            del self._marks[: max(bisect_right(self._marks, (mark, math.inf)) - 1, 0)]
            arrivals.append(Arrival(message, self._marks[0][1]))
        return arrivals
