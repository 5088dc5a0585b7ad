"""Serves a worker over NATS to whichever daemon takes up its offer. Its guests go on while there is none."""

import logging
import secrets
from functools import partial

import trio

from pinfold.isolation.net.channel_frames import ChannelFrames
from pinfold.isolation.net.nats_client import Bus
from pinfold.isolation.worker.server import Server
from pinfold.isolation.worker.worker import Worker
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.version import VERSION
from pinfold.protocols.worker import link, wire
from pinfold.protocols.worker.channel import heartbeat_seconds
from pinfold.protocols.worker.link import BadMessage, Closed, Offer, Packet, Probe, Refusal, Session

#: For the operator of this host. What is said here is not passed to the daemon.
log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
#: With no packet for this long the daemon is away, and the worker makes offers.
SILENT_SECONDS = 3
#: How long a session is kept beyond a lease. By then the daemon has given it up.
GRACE_SECONDS = 10
_SERVING = "serving the daemon"


class Refused(Exception):
    """The worker can never be used as it is. The message gives the cause and the fix."""


class Uplink:
    def __init__(self, worker: Worker, bus: Bus, home: str) -> None:
        self._worker = worker
        self._server = Server(worker)
        self._bus = bus
        self._home = home
        self._ticket = secrets.token_hex(8)
        self._sessions: dict[Session, ChannelFrames] = {}
        self._refusal: str | None = None
        self._said: set[str] = set()

    async def serve(self) -> None:
        """Serve until cancelled. Raises Refused."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch)
            while True:
                try:
                    message = link.decode(link.FOR_WORKER, await self._bus.receive())
                except BadMessage as fault:
                    self._refusal = f"The daemon sent {fault}."
                    continue
                match message:
                    case Packet():
                        self._take(message, nursery)
                    case Probe():
                        self._offer()
                    case Refusal(self._home, reason, final):
                        if final:
                            raise Refused(f"The daemon refuses this worker. {reason}")
                        self._refusal = reason

    def _publish(self, message: Offer | Closed) -> None:
        self._bus.publish(link.TO_DAEMON, wire.encode(message))

    def _offer(self) -> None:
        self._publish(Offer(self._home, self._ticket, wire.VERSION, VERSION, ARCHITECTURE))

    def _take(self, packet: Packet, nursery: trio.Nursery) -> None:
        session = packet.session
        if session.home != self._home:
            return
        if session.ticket == self._ticket:
            self._ticket, self._refusal = secrets.token_hex(8), None
            self._sessions[session] = ChannelFrames(session, partial(self._bus.publish, link.TO_DAEMON))
            nursery.start_soon(self._converse, self._sessions[session])
        if (frames := self._sessions.get(session)) is None:
            return self._publish(Closed(session))
        frames.channel.heartbeat_seconds = heartbeat_seconds(self._worker.settings.lease_seconds)
        try:
            frames.feed(packet)
        except BadMessage as fault:
            log.warning("hung up on the daemon, which sent %s", fault)
            frames.close()

    async def _converse(self, frames: ChannelFrames) -> None:
        try:
            await self._server.converse(frames)
        finally:
            del self._sessions[frames.channel.session]
            frames.flush()
            self._publish(Closed(frames.channel.session))

    async def _watch(self) -> None:
        while True:
            is_heard, patience = False, self._worker.settings.lease_seconds + GRACE_SECONDS
            for frames in self._sessions.values():
                silence = trio.current_time() - frames.channel.heard_at
                is_heard |= silence < SILENT_SECONDS
                if silence > patience:
                    frames.close()
            if not is_heard:
                self._offer()
            await trio.sleep(WATCH_SECONDS)
            self._say_state()

    def _say_state(self) -> None:
        """Log the link's state, once for each change."""
        now, detail, error = trio.current_time(), self._refusal, self._bus.last_error
        if any(now < frames.channel.heard_at + SILENT_SECONDS for frames in self._sessions.values()):
            state, detail = _SERVING, None
        elif error and "Authorization Violation" in error:
            # Not final: the server may only have yet to hear of a new worker.
            state, detail = (
                "the join token is refused; if `pinfold worker list` lacks it, add it again",
                error,
            )
        elif error:
            state, detail = "no NATS server of the join token can be reached", error
        else:
            state = "not taken by the daemon yet" if detail else "waiting for the daemon"
        if state not in self._said:
            # Servers are tried in turn, so the two states that are errors may alternate.
            self._said = {*self._said, state} - {_SERVING} if error and state != _SERVING else {state}
            log.info("%s", f"{state}: {detail}" if detail else state)


async def refuse_once_revoked(bus: Bus) -> None:
    await bus.revoked.wait()
    raise Refused("This worker has been removed from its fleet. `pinfold worker add` gives a new join token.")
