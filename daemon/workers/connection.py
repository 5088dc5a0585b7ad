"""Calls to a worker over one socket. Any number may be in flight."""

import itertools
import socket
from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec import Raw

from pinfold.isolation.net.frames import FrameSocket
from pinfold.protocols.worker import wire
from pinfold.protocols.worker.errors import ERRORS, SandboxLost, WorkerError
from pinfold.protocols.worker.interface import Stream
from pinfold.protocols.worker.wire import Call, Cancel, Hello, Method, Reply

Target = tuple[str, ...] | int


class WorkerGone(SandboxLost):
    def __init__(self) -> None:
        super().__init__("The worker stopped while the run was in progress.")


@dataclass(slots=True)
class Pending:
    id: int
    method: Method
    answered: trio.Event = field(default_factory=trio.Event)
    #: None if the worker went before it answered.
    reply: Reply | None = None
    abandoned: bool = False

    def value(self) -> Any:
        """Once it is answered."""
        if self.reply is None:
            raise WorkerGone
        if self.reply.error:
            name, message = self.reply.error
            raise ERRORS.get(name, WorkerError)(message)
        return self.method.result.decode(self.reply.value)


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self._frames = FrameSocket(sock, wire.MAX_MESSAGE_BYTES)
        self._pending: dict[int, Pending] = {}
        self._ids = itertools.count(1)
        self.ended = trio.Event()

    @property
    def closed(self) -> bool:
        return self.ended.is_set()

    async def greet(self, epoch: int) -> None:
        """Raises WorkerError if the worker refuses this daemon, and WorkerGone if it has died."""
        self._frames.send(wire.encode(Hello(wire.VERSION, epoch)))
        if (message := await self._frames.receive()) is None:
            raise WorkerGone
        if error := wire.decode_reply(message).error:
            raise WorkerError(error[1])

    async def run(self) -> None:
        """Carry calls and replies until the worker goes."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._frames.keep_sending)
                while message := await self._frames.receive():
                    self._deliver(wire.decode_reply(message))
                nursery.cancel_scope.cancel()
        finally:
            self.ended.set()
            while self._pending:
                self._pending.popitem()[1].answered.set()

    def _deliver(self, reply: Reply) -> None:
        pending = self._pending.pop(reply.id)
        pending.reply = reply
        pending.answered.set()
        if pending.abandoned:
            self._discard(pending)

    def _discard(self, pending: Pending) -> None:
        if pending.method.gives is Stream and pending.reply and not pending.reply.error:
            self.tell(pending.method.result.decode(pending.reply.value), "close")

    def tell(self, target: Target, method: str, *arguments: object) -> None:
        """Make a call that has no answer."""
        if not self.closed:
            self._frames.send(wire.encode(Call(None, target, method, Raw(wire.encode(arguments)))))

    def begin(self, target: Target, method: str, *arguments: object) -> Pending:
        if self.closed:
            raise WorkerGone
        pending = Pending(next(self._ids), wire.METHODS[wire.interface_of(target)][method])
        self._frames.send(wire.encode(Call(pending.id, target, method, Raw(wire.encode(arguments)))))
        self._pending[pending.id] = pending
        return pending

    async def call(self, target: Target, method: str, *arguments: object) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        pending = self.begin(target, method, *arguments)
        try:
            await pending.answered.wait()
        except trio.Cancelled:
            pending.abandoned = True
            if pending.answered.is_set():
                self._discard(pending)
            else:
                self._frames.send(wire.encode(Cancel(pending.id)))
            raise
        return pending.value()
