"""Keeps the daemon connected to one worker on another host, which it does not trust.

A cut only delays calls. The connection ends when the worker's process does, when a whole lease passes with no
contact, or when the worker breaks the protocol. After that last the daemon does not listen to it for a while.
"""

import logging
import math
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from pinfold.daemon.workers.blob_server import BlobServer
from pinfold.daemon.workers.client import WorkerClient
from pinfold.daemon.workers.connection import Connection, WorkerGone, relay_logs
from pinfold.daemon.workers.fetches import Fetch
from pinfold.isolation.net.channel_frames import ChannelFrames
from pinfold.isolation.net.nats_client import Bus, open_nats
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.fleet.join import JoinToken
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.version import VERSION
from pinfold.protocols.worker import link, replies, wire
from pinfold.protocols.worker.channel import heartbeat_seconds
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.facts import WorkerInfo
from pinfold.protocols.worker.link import BadMessage, Closed, Offer, Packet, Probe, Refusal, Session
from pinfold.protocols.worker.specs import Settings

log = logging.getLogger(__name__)

#: After this long without a packet, which is several heartbeats, the worker is out of contact.
SILENT_SECONDS = 4
WATCH_SECONDS = 0.5
#: The time limit from an offer until the worker is configured.
GREETING_SECONDS = 30
#: The pause between sessions, so that a worker cannot keep the daemon busy with greetings.
BETWEEN_SESSIONS_SECONDS = 0.1
DROPPED_SECONDS = 10
#: The pause between two batches of the worker's log.
LOG_SECONDS = 1
MAX_BACKLOG_BYTES = 256 * MB
MAX_UNANSWERED_CALLS = 100_000
#: The limit on messages that get nothing done, such as heartbeats and refused wants: in a burst, and each second.
IDLE_BURST, IDLE_RATE = 5000, 200
#: A packet that moves less than this, and completes no answer, gets nothing done.
USEFUL_BYTES = 4096
MAX_REASON_CHARACTERS = 300

_SECOND_WORKER = (
    "Another `pinfold worker run` is in contact under this join token. "
    "Stop one of them, or give each its own with `pinfold worker add`."
)


@dataclass(slots=True)
class _Session:
    frames: ChannelFrames
    connection: Connection
    scope: trio.CancelScope
    #: The worker has been greeted and configured.
    adopted: bool = False


class RemoteWorker:
    def __init__(
        self,
        name: str,
        access: JoinToken,
        epoch: int,
        settings: Settings,
        *,
        blobs: Path,
        images: Path,
        on_change: Callable[[], object] = lambda: None,
    ) -> None:
        """`access` is the daemon's token in the worker's account.

        `on_change` is called when `id`, `in_contact` or `trouble` changes.
        """
        self.name = name
        self.client = WorkerClient()
        #: These are as the worker last gave them, and stay while it is away.
        self.info: WorkerInfo | None = None
        self.release: str | None = None
        self.architecture: str | None = None
        self.in_contact = False
        #: When the worker was last heard from, on trio's clock. None of its leases lasts more than one length past
        #: this.
        self.last_contact: float | None = None
        #: Why it was refused or dropped. None once it has been taken again.
        self.trouble: str | None = None
        self._access = access
        self._epoch = epoch
        self._settings = settings
        self._on_change = on_change
        self._blobs = BlobServer(blobs, images, self._fetches, self._count_idle)
        self._session: _Session | None = None
        self._told: object = (None, False, None)
        self._idle_until = -math.inf

    def id(self) -> str | None:
        """The id of the worker's process. None while there is no connection."""
        return self.info.id if self.info and self.client.connected else None

    def configure(self, settings: Settings) -> None:
        """Apply settings to this connection and every later one. They take effect before any later call."""
        self._settings = settings
        if (session := self._session) and session.adopted and not session.connection.closed:
            session.connection.begin((), "configure", settings)

    async def run(self) -> None:
        """Stay connected until cancelled. The worker's guests go on afterwards, for what is left of their leases."""
        while True:
            try:
                async with (
                    open_nats(self._access, link.TO_DAEMON) as bus,
                    open_nats(self._access, link.WANTS) as bulk,
                    trio.open_nursery() as nursery,
                ):
                    nursery.start_soon(self._blobs.serve, bulk)
                    nursery.start_soon(self._watch, bus)
                    await self._listen(bus, nursery)
            except* BadMessage as group:
                self._note_trouble(f"The worker was dropped: it sent {first_error(group)}.")
            await trio.sleep(DROPPED_SECONDS)

    # What others see

    def _note_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("a worker is not used", extra={"fields": {"worker": self.name, "cause": trouble}})
        self.trouble = trouble
        self._tell()

    def _tell(self) -> None:
        session = self._session
        self.in_contact = bool(session and self.id() and self._silence(session) < SILENT_SECONDS)
        if (state := (self.id(), self.in_contact, self.trouble)) != self._told:
            self._told = state
            self._on_change()

    @staticmethod
    def _silence(session: _Session) -> float:
        """Return how long the worker has been silent. A cut may be one way, so not acknowledging counts too."""
        channel = session.frames.channel
        return trio.current_time() - min(channel.heard_at, channel.waiting_since)

    def _fetches(self) -> Collection[Fetch]:
        return self._session.connection.fetches.values() if self._session else ()

    # What the worker sends

    async def _listen(self, bus: Bus, nursery: trio.Nursery) -> None:
        while True:
            message, session = link.decode(link.FOR_DAEMON, await bus.receive()), self._session
            if isinstance(message, Offer):
                self._consider(message, bus, nursery)
            elif session and message.session == session.frames.channel.session:
                if isinstance(message, Closed):
                    session.frames.close()
                elif self._feed(session, message):
                    continue
            self._count_idle()

    def _feed(self, session: _Session, packet: Packet) -> bool:
        """Pass a packet to the session, and return whether it got anything done."""
        channel = session.frames.channel
        before, completed = channel.moved, session.frames.feed(packet)
        if (size := channel.arriving) > replies.USUAL_BYTES and size > session.connection.largest_answer():
            raise BadMessage(f"a message of {size:,} bytes, which is more than any call asked for")
        self.last_contact = channel.heard_at
        if not self.in_contact:
            self._tell()
        return bool(completed) or channel.moved >= before + USEFUL_BYTES

    def _count_idle(self) -> None:
        now = trio.current_time()
        self._idle_until = max(self._idle_until, now) + 1 / IDLE_RATE
        if self._idle_until > now + IDLE_BURST / IDLE_RATE:
            raise BadMessage(f"more than {IDLE_RATE} messages a second that nothing had asked for")

    def _consider(self, offer: Offer, bus: Bus, nursery: trio.Nursery) -> None:
        if session := self._session:
            # An offer from the same home is the same worker after a cut, or its successor. A heartbeat's answer will
            # tell.
            if offer.home != session.frames.channel.session.home:
                if self._silence(session) < SILENT_SECONDS:
                    bus.publish(link.TO_WORKER, wire.encode(Refusal(offer.home, _SECOND_WORKER, final=False)))
                else:
                    session.frames.close()
            return
        self.release, self.architecture = offer.release, offer.architecture
        self.last_contact = trio.current_time()
        if reason := link.mismatch(offer, VERSION, ARCHITECTURE):
            bus.publish(link.TO_WORKER, wire.encode(Refusal(offer.home, reason, final=True)))
            return self._note_trouble(reason)
        name = Session(offer.home, offer.ticket, secrets.token_hex(4))
        frames = ChannelFrames(name, partial(bus.publish, link.TO_WORKER))
        self._session = _Session(frames, Connection(frames), trio.CancelScope())
        nursery.start_soon(self._converse, self._session)

    # The life of a session

    async def _watch(self, bus: Bus) -> None:
        while True:
            if (session := self._session) is None:
                await bus.wait_connected()
                bus.publish(link.TO_WORKER, wire.encode(Probe()))
            else:
                self._check(session)
            await trio.sleep(WATCH_SECONDS)

    def _check(self, session: _Session) -> None:
        channel, lease_seconds = session.frames.channel, self._settings.lease_seconds
        channel.heartbeat_seconds = heartbeat_seconds(lease_seconds)
        if self._silence(session) > max(lease_seconds, SILENT_SECONDS):
            log.warning("a worker has been silent for a whole lease", extra={"fields": {"worker": self.name}})
            session.scope.cancel()
        elif channel.backlog > MAX_BACKLOG_BYTES or session.connection.unanswered > MAX_UNANSWERED_CALLS:
            self._note_trouble("The worker was dropped: it has fallen too far behind with its calls.")
            session.scope.cancel()
        self._tell()

    async def _converse(self, session: _Session) -> None:
        connection = session.connection
        try:
            with session.scope:
                session.scope.relative_deadline = GREETING_SECONDS
                await connection.greet(self._epoch)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(connection.run)
                    await self._adopt(session)
                    session.scope.deadline = math.inf
                    nursery.start_soon(relay_logs, connection, {"worker": self.name}, LOG_SECONDS)
                    await connection.ended.wait()
                    nursery.cancel_scope.cancel()
        except* WorkerGone:
            pass
        except* WorkerError as group:
            said = ascii(str(first_error(group)))[1:-1][:MAX_REASON_CHARACTERS]
            self._note_trouble(f"The worker refuses this daemon: {said}")
        finally:
            session.frames.close()
            connection.close()
            self._tell()
            with trio.CancelScope(shield=True):
                await trio.sleep(BETWEEN_SESSIONS_SECONDS)
            self._session = None
        if connection.fault:
            raise connection.fault

    async def _adopt(self, session: _Session) -> None:
        info, settings = await session.connection.call((), "info"), None
        while settings is not self._settings:
            await session.connection.call((), "configure", settings := self._settings)
        self.info, self.trouble, session.adopted = info, None, True
        self.client.use(session.connection)
        fields = {
            "worker": self.name,
            "release": self.release,
            "vcpu": info.vcpu,
            "memory_mb": info.memory_mb,
        }
        log.info("a worker has connected", extra={"fields": fields})
        self._tell()
