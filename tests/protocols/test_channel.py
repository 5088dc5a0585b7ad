import itertools
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from pinfold.protocols.worker import channel
from pinfold.protocols.worker.channel import Channel
from pinfold.protocols.worker.link import BadMessage, Packet, Session
from pinfold.protocols.worker.wire import MAX_MESSAGE_BYTES

SESSION = Session("home", "ticket", "taker")
PACKET_BYTES, WINDOW_BYTES = 16, 64
#: The two sides' clocks differ by an hour.
SKEWS = (0, 3600)


class Network:
    """Two sides, and the packets on their way to each. It checks every arrival."""

    def __init__(self):
        self.now = 0.0
        self.sides = [Channel(SESSION, skew, PACKET_BYTES, WINDOW_BYTES) for skew in SKEWS]
        self.flying = [[], []]
        #: By the side that they are for: each message, and when it was written.
        self.written, self.arrived = [[], []], [[], []]
        self.bytes_sent = 0

    def send(self, side, message):
        self.sides[side].send(message)
        self.written[1 - side].append((message, self.now))

    def wait(self, seconds):
        self.now += seconds
        for side in (0, 1):
            packets = self.sides[side].packets(self.now + SKEWS[side])
            self.flying[1 - side] += packets
            self.bytes_sent += sum(len(packet.data) for packet in packets)

    def deliver(self, side, index=0, keep=False):
        if flying := self.flying[side]:
            index %= len(flying)
            packet = flying[index] if keep else flying.pop(index)
            for arrival in self.sides[side].receive(packet, self.now + SKEWS[side]):
                message, written_at = self.written[side][len(self.arrived[side])]
                assert arrival.message == message
                assert arrival.written_after <= written_at + SKEWS[side]
                self.arrived[side].append(arrival)

    def repeat(self, side, index):
        self.deliver(side, index, keep=True)

    def lose(self, side, index):
        if flying := self.flying[side]:
            del flying[index % len(flying)]

    def cut(self):
        self.flying = [[], []]

    def work(self, seconds=0.05):
        self.wait(seconds)
        for side in (0, 1):
            while self.flying[side]:
                self.deliver(side)

    def settle(self):
        for _ in range(1000):
            self.work()
            if not any(side.backlog for side in self.sides):
                return
        raise AssertionError("the channel is stuck")


sides, indexes = st.integers(0, 1), st.integers(0, 5)
sends = st.tuples(st.just("send"), sides, st.binary(max_size=100))
waits = st.tuples(st.just("wait"), st.sampled_from([0, 0.01, 0.1, 0.3, 2]))
faults = st.tuples(st.sampled_from(["deliver", "deliver", "repeat", "lose"]), sides, indexes)


@settings(max_examples=200)
@given(st.lists(sends | waits | faults | st.just(("cut",)) | st.just(("work",)), min_size=20, max_size=80))
def test_whatever_the_network_does_each_message_comes_once_in_order_and_is_not_dated_late(steps):
    network = Network()
    for name, *arguments in steps:
        getattr(network, name)(*arguments)
    network.settle()
    assert list(map(len, network.arrived)) == list(map(len, network.written))


@given(st.lists(st.tuples(sends, st.sampled_from([0, 0.3, 30])), max_size=10))
def test_a_network_that_is_only_slow_carries_no_byte_twice(steps):
    network = Network()
    for (_, side, message), delay in steps:
        network.send(side, message)
        network.wait(0)
        network.wait(delay)
        network.work()
    network.settle()
    assert network.bytes_sent == sum(12 + len(message) for message, _ in itertools.chain(*network.written))


def test_no_more_than_a_window_is_on_its_way():
    network = Network()
    network.send(0, bytes(10 * WINDOW_BYTES))
    for _ in range(10):
        network.wait(1)
    assert network.bytes_sent == WINDOW_BYTES


def test_a_message_that_a_cut_held_up_is_dated_before_the_cut_and_the_next_after_it():
    network = Network()
    for _ in range(10):
        network.work(1)
    network.send(0, b"late")
    # So long that many marks are forgotten.
    for _ in range(3 * channel.MAX_MARKS):
        network.wait(1)
        network.cut()
    network.settle()
    network.send(0, b"prompt")
    network.work()
    late, prompt = (arrival.written_after - SKEWS[1] for arrival in network.arrived[1])
    assert 0 <= late <= 10
    assert network.now - 1.1 <= prompt <= network.now


def test_a_peer_that_reports_a_gap_in_every_packet_gets_one_window_for_them_all():
    side = Channel(SESSION, 0, PACKET_BYTES, WINDOW_BYTES)
    side.send(bytes(1000))
    sent = side.packets(0)
    for round in range(100):
        side.receive(Packet(SESSION, 0, 0, b"", 0, round, 0), 0)
        sent += side.packets(0)
    assert sum(len(packet.data) for packet in sent) == 2 * WINDOW_BYTES


@pytest.mark.parametrize(
    "fields",
    [
        {"data": bytes(PACKET_BYTES + 1)},
        {"received": 1},
        {"data": struct.pack("!IQ", MAX_MESSAGE_BYTES + 1, 0)},
    ],
    ids=["large packet", "never sent", "large message"],
)
def test_a_packet_that_breaks_the_rules_is_refused(fields):
    packet = replace(Packet(SESSION, 0, 0, b"", 0, -1, 0), **fields)
    with pytest.raises(BadMessage):
        Channel(SESSION, 0, PACKET_BYTES, WINDOW_BYTES).receive(packet, 0)
