"""A stand-in for a worker on another host, over real NATS, that sends whatever a test tells it to."""

import math
from contextlib import asynccontextmanager
from functools import partial

import trio
from msgspec import Raw

from pinfold.isolation.net.channel_frames import ChannelFrames
from pinfold.isolation.net.nats_client import open_nats
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.worker import link, wire
from pinfold.protocols.worker.facts import WorkerInfo

INFO = WorkerInfo("wrk_scripted", "", 4, 4096, True, 2)


class ScriptedWorker:
    """By itself it answers the calls in `answers`, and leaves the others to `called`."""

    def __init__(self, bus, bulk, offer):
        self.bus, self.bulk = bus, bulk
        self.offer = (
            link.Offer("home", "ticket", wire.VERSION, "1.0", ARCHITECTURE) if offer is None else offer
        )
        self.answers = {"info": INFO, "configure": None, "renew": []}
        self.refusals = []
        self.frames = None
        self._calls, self._called = trio.open_memory_channel(math.inf)

    def publish(self, data):
        self.bus.publish(link.TO_DAEMON, data)

    def reply(self, call_id, value):
        self.frames.send(wire.encode(wire.Reply(call_id, Raw(wire.encode(value)))))

    async def called(self, method):
        """The id of the next such call."""
        return (await self.next_call(method)).id

    async def next_call(self, method):
        async for call in self._called:
            if call.method == method:
                return call

    async def want(self, blob, offset=0):
        self.bulk.publish(link.WANTS, wire.encode(link.Want(1, blob, offset)))
        return link.A_RANGE.decode(await self.bulk.receive())

    async def _listen(self, nursery):
        while True:
            match message := link.FOR_WORKER.decode(await self.bus.receive()):
                case link.Probe():
                    self.publish(wire.encode(self.offer))
                case link.Refusal():
                    self.refusals.append(message)
                case link.Packet(session):
                    if not self.frames or self.frames.channel.session != session:
                        self.frames = ChannelFrames(session, partial(self.bus.publish, link.TO_DAEMON))
                        nursery.start_soon(self.frames.keep_sending)
                        nursery.start_soon(self._answer, self.frames)
                    self.frames.feed(message)

    async def _answer(self, frames):
        while True:
            match call := wire.decode_request(await frames.receive()):
                case wire.Hello():
                    self.reply(0, None)
                case wire.Call(method=method) if method in self.answers:
                    self.reply(call.id, self.answers[method])
                case wire.Call():
                    self._calls.send_nowait(call)


@asynccontextmanager
async def scripted_worker(token, offer=None, answers=()):
    async with (
        open_nats(token, link.TO_WORKER) as bus,
        open_nats(token, link.RANGES) as bulk,
        trio.open_nursery() as nursery,
    ):
        for each in (bus, bulk):
            await each.wait_connected()
        worker = ScriptedWorker(bus, bulk, offer)
        worker.answers.update(answers)
        nursery.start_soon(worker._listen, nursery)
        yield worker
        nursery.cancel_scope.cancel()
