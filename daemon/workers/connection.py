"""Calls to a worker over one connection. Any number may be in flight. An answer that breaks the rules ends it."""

import itertools
import logging
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import trio
from msgspec import Raw

from pinfold.daemon.workers.fetches import Fetch
from pinfold.isolation.net.frames import Frames, FrameSocket
from pinfold.protocols.worker import link, replies, wire
from pinfold.protocols.worker.errors import ERRORS, SandboxLost, WorkerError
from pinfold.protocols.worker.interface import Stream
from pinfold.protocols.worker.link import BadMessage
from pinfold.protocols.worker.needs import needs_of
from pinfold.protocols.worker.wire import Call, Cancel, Hello, Method

log = logging.getLogger(__name__)

Target = tuple[str, ...] | int


class WorkerGone(SandboxLost):
    def __init__(self) -> None:
        super().__init__("The worker stopped while the run was in progress.")


@dataclass(slots=True)
class Pending:
    id: int
    name: str
    method: Method
    arguments: Sequence[object]
    answered: trio.Event = field(default_factory=trio.Event)
    #: False if the worker went before it answered.
    has_reply: bool = False
    result: Any = None
    error: tuple[str, str] | None = None
    abandoned: bool = False
    #: The socket behind a resulting stream, if the worker handed that over. The caller closes it.
    enclosed: socket.socket | None = None

    def value(self) -> Any:
        """Return the result, or raise the error. Call this once the call is answered."""
        if not self.has_reply:
            raise WorkerGone
        if self.error:
            name, message = self.error
            raise ERRORS.get(name, WorkerError)(message)
        return self.result


class Connection:
    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._pending: dict[int, Pending] = {}
        self._ids = itertools.count(1)
        self._running = trio.CancelScope()
        self.ended = trio.Event()
        #: The blobs that each awaited call names, by the call's id.
        self.fetches: dict[int, Fetch] = {}
        #: What the worker did, if that ended the connection.
        self.fault: BadMessage | None = None

    @classmethod
    def over(cls, sock: socket.socket) -> Self:
        return cls(FrameSocket(sock, wire.MAX_MESSAGE_BYTES))

    @property
    def closed(self) -> bool:
        return self.ended.is_set()

    @property
    def unanswered(self) -> int:
        return len(self._pending)

    def largest_answer(self) -> int:
        """Return the most bytes that the answer to any call in flight may have."""
        return max((replies.max_bytes(p.name, p.arguments) for p in self._pending.values()), default=0)

    async def greet(self, epoch: int) -> None:
        """Say hello. Raises WorkerError if the worker refuses this daemon, WorkerGone if it has died, or BadMessage."""
        self._frames.send(wire.encode(Hello(wire.VERSION, epoch)))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._frames.keep_sending)
            message = await self._frames.receive()
            nursery.cancel_scope.cancel()
        if message is None:
            raise WorkerGone
        if error := link.decode(wire.A_REPLY, message).error:
            raise WorkerError(error[1])

    async def run(self) -> None:
        """Carry calls and replies until the worker goes, or is dropped."""
        try:
            with self._running:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._frames.keep_sending)
                    try:
                        while (message := await self._frames.receive()) is not None:
                            self._deliver(message)
                    except BadMessage as fault:
                        self.fault = fault
                    nursery.cancel_scope.cancel()
        finally:
            self.close()

    def close(self) -> None:
        self._running.cancel()
        self.ended.set()
        self.fetches.clear()
        while self._pending:
            self._pending.popitem()[1].answered.set()

    def drop(self, what_it_sent: str) -> WorkerGone:
        """Drop the worker for a fault that only several answers together show.

        Return the error for the caller to raise.
        """
        if not self.closed:
            self.fault = BadMessage(what_it_sent)
            self.close()
        return WorkerGone()

    def _deliver(self, message: bytes) -> None:
        reply = link.decode(wire.A_REPLY, message)
        if (pending := self._pending.get(reply.id)) is None:
            raise BadMessage("an answer to a call that was not made, or was answered already")
        if len(message) > replies.max_bytes(pending.name, pending.arguments):
            raise BadMessage(f"{len(message):,} bytes in answer to `{pending.name}`")
        if reply.error:
            pending.error = reply.error[0], reply.error[1][: replies.MAX_ERROR_CHARACTERS]
        else:
            pending.result = link.decode(pending.method.result, reply.value)
            replies.check(pending.name, pending.arguments, pending.result)
            if pending.method.gives is Stream:
                pending.enclosed = self._frames.take_enclosed()
        del self._pending[reply.id]
        self.fetches.pop(reply.id, None)
        pending.has_reply, pending.arguments = True, ()
        pending.answered.set()
        if pending.abandoned:
            self._discard(pending)

    def _discard(self, pending: Pending) -> None:
        if pending.method.gives is Stream and pending.has_reply and not pending.error:
            self.tell(pending.result, "close")
        if pending.enclosed:
            pending.enclosed.close()

    def tell(self, target: Target, method: str, *arguments: object) -> None:
        """Make a call that has no answer."""
        if not self.closed:
            self._frames.send(wire.encode(Call(None, target, method, Raw(wire.encode(arguments)))))

    def begin(self, target: Target, method: str, *arguments: object) -> Pending:
        if self.closed:
            raise WorkerGone
        pending = Pending(next(self._ids), method, wire.METHODS[wire.interface_of(target)][method], arguments)
        self._frames.send(wire.encode(Call(pending.id, target, method, Raw(wire.encode(arguments)))))
        self._pending[pending.id] = pending
        if (needs := needs_of(method, arguments)).blobs or needs.image:
            self.fetches[pending.id] = Fetch(needs)
        return pending

    async def call(self, target: Target, method: str, *arguments: object) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        pending = self.begin(target, method, *arguments)
        await self.wait(pending)
        return pending.value()

    async def wait(self, pending: Pending) -> None:
        """Wait for a call's answer. If this is cancelled, so is the call."""
        try:
            await pending.answered.wait()
        except trio.Cancelled:
            pending.abandoned = True
            if pending.answered.is_set():
                self._discard(pending)
            else:
                self.fetches.pop(pending.id, None)
                self._frames.send(wire.encode(Cancel(pending.id)))
            raise


async def relay_logs(connection: Connection, fields: Mapping[str, str], pause: float = 0) -> None:
    """Put the worker's log in the daemon's, with a `pause` after each batch, until the connection ends."""
    with suppress(WorkerError):
        while True:
            for record in await connection.call((), "logs"):
                shown = {"from": "worker", **fields}
                if record.traceback:
                    shown["traceback"] = record.traceback[-replies.MAX_LOG_CHARACTERS :]
                level = next((n for n in (logging.ERROR, logging.WARNING) if record.level >= n), logging.INFO)
                log.log(level, "%s", record.message[: replies.MAX_LOG_CHARACTERS], extra={"fields": shown})
            await trio.sleep(pause)
