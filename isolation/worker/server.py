"""Serves a worker to one daemon at a time: the newest."""

import itertools
import logging
import math
import socket
import time
from typing import Any

import msgspec
import trio
from msgspec import Raw

from pinfold.isolation.files.faults import blame_host
from pinfold.isolation.net.frames import Frames, FrameSocket
from pinfold.isolation.net.pairs import PairEnd
from pinfold.isolation.worker.worker import Worker, asked_at
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.sharing import HOST, activity, current_tenant
from pinfold.protocols.worker import replies, wire
from pinfold.protocols.worker.errors import ERRORS, BadFiles, SandboxLost, StreamBroken, WorkerError
from pinfold.protocols.worker.interface import Process, Stream
from pinfold.protocols.worker.needs import NO_NEEDS, Needs, needs_of
from pinfold.protocols.worker.wire import Call, Cancel, Hello, Method, Reply

log = logging.getLogger(__name__)

#: With no daemon and no guest for this long, the worker has nothing to stay for.
IDLE_SECONDS = 10
ACCEPT_PAUSE_SECONDS = 0.1


class _Calls:
    """One daemon's calls. Those still at work are cancelled when it goes, and its streams are closed."""

    def __init__(self, worker: Worker, frames: Frames) -> None:
        self._worker = worker
        self._frames = frames
        self._running: dict[int, trio.CancelScope] = {}
        self._streams: dict[int, Stream] = {}
        self._stream_numbers = itertools.count()

    async def serve(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                while message := await self._frames.receive():
                    asked_at.set(self._frames.written_after)
                    match wire.decode_request(message):
                        case Call() as call:
                            await self._begin(call, nursery)
                        case Cancel(call_id) if call_id in self._running:
                            self._running[call_id].cancel()
                nursery.cancel_scope.cancel()
        finally:
            for stream in self._streams.values():
                stream.close()

    def _find(self, target: tuple[str, ...] | int) -> Any:
        """Find a call's target. A call on a sandbox or its process counts from here on as that tenant's work."""
        current_tenant.set(HOST)
        if isinstance(target, int):
            if target not in self._streams:
                raise StreamBroken("The stream has been closed.")
            return self._streams[target]
        if not target:
            return self._worker
        box = self._worker.find(target[0])
        current_tenant.set(box.tenant)
        activity.note(box.tenant, time.monotonic())
        if len(target) == 1:
            return box
        if target[1] not in box.processes:
            raise SandboxLost("The sandbox has no such process.")
        return box.processes[target[1]]

    def _invoke(self, call: Call, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._find(call.target), call.method)(*arguments)

    async def _fetch_and_invoke(self, call: Call, arguments: tuple[Any, ...], needs: Needs) -> Any:
        if not (needs.blobs and isinstance(call.target, tuple)):
            return await self._invoke(call, arguments)
        async with self._worker.fetched(call.target[0], needs):
            return await self._invoke(call, arguments)

    async def _begin(self, call: Call, nursery: trio.Nursery) -> None:
        method = wire.METHODS[wire.interface_of(call.target)][call.method]
        arguments = method.arguments.decode(call.arguments)
        if call.id is not None:
            self._running[call.id] = trio.CancelScope()
            # The worker itself sees to images, of which it may have the layers already.
            needs = needs_of(call.method, arguments) if call.target else NO_NEEDS
            if method.gives is Process and not needs.blobs:
                # These take a turn of the loop at most, and the daemon may have sent its next call on the process.
                return await self._answer(call, method, arguments, needs)
            return nursery.start_soon(self._answer, call, method, arguments, needs)
        try:
            self._invoke(call, arguments)
        except WorkerError:
            pass  # What it was to stop or close has gone already.
        except Exception:
            log.exception("the worker failed in %s", call.method)
        if isinstance(call.target, int):
            self._streams.pop(call.target, None)

    async def _answer(self, call: Call, method: Method, arguments: tuple[Any, ...], needs: Needs) -> None:
        assert call.id is not None
        reply = Reply(call.id, wire.NOTHING, (WorkerError.__name__, "The call was cancelled."))
        enclosing = None
        try:
            with self._running[call.id]:
                value = await self._fetch_and_invoke(call, arguments, needs)
                if method.gives is Stream:
                    self._streams[number := next(self._stream_numbers)] = value
                    # A daemon that gets it can use the stream without calls, and the worker copies nothing.
                    enclosing = value.socket if isinstance(value, PairEnd) else None
                    value = number
                elif method.gives:
                    value = value is not None
                most = replies.max_bytes(call.method, arguments) - replies.ENVELOPE_BYTES
                if len(encoded := wire.encode(value)) > most:
                    raise BadFiles(f"The answer would be more than {most:,} bytes; ask for less.")
                # Better that this call fails than that the daemon drops the worker.
                replies.check(call.method, arguments, value)
                reply = Reply(call.id, Raw(encoded))
        except Exception as error:
            reply = Reply(call.id, wire.NOTHING, _describe(first_error(error), call.method))
        del self._running[call.id]
        self._frames.send(wire.encode(reply), enclosing)


def _describe(error: BaseException, method: str) -> tuple[str, str]:
    error = blame_host(error)
    if not isinstance(error, WorkerError):
        log.error("the worker failed in %s", method, exc_info=error)
        return WorkerError.__name__, "The worker failed; the daemon's log has the cause."
    name = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in ERRORS)
    return name, str(error)[: replies.MAX_ERROR_CHARACTERS].encode(errors="replace").decode()


class Server:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._epoch = -1
        #: The cancel scope of the daemon that is being served.
        self._serving: trio.CancelScope | None = None
        self._alone_since = trio.current_time()

    async def serve(self, listener: socket.socket) -> None:
        """Serve daemons until the worker has been idle for long enough."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._accept, listener, nursery)
            while self._worker.has_guests or trio.current_time() < self._alone_since + IDLE_SECONDS:
                await trio.sleep(IDLE_SECONDS / 2)
            nursery.cancel_scope.cancel()

    async def _accept(self, listener: socket.socket, nursery: trio.Nursery) -> None:
        listener.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                nursery.start_soon(self._serve_socket, listener.accept()[0])
            except OSError:
                await trio.sleep(ACCEPT_PAUSE_SECONDS)

    async def _serve_socket(self, sock: socket.socket) -> None:
        with sock:
            await self.converse(FrameSocket(sock, wire.MAX_MESSAGE_BYTES))

    async def converse(self, frames: Frames) -> None:
        """Serve one daemon, until it goes or is refused, or a newer one comes."""
        try:
            if (greeting := await frames.receive()) is None:
                return
            hello = wire.decode_request(greeting)
            refusal = self._refusal(hello) if isinstance(hello, Hello) else "It sent no greeting."
            frames.send(
                wire.encode(Reply(0, wire.NOTHING, (WorkerError.__name__, refusal) if refusal else None))
            )
            if isinstance(hello, Hello) and not refusal:
                self._epoch = hello.epoch
                await self._serve_daemon(frames)
        except* (ValueError, LookupError, msgspec.MsgspecError) as group:
            log.warning("hung up on a daemon that sent a malformed message: %r", first_error(group))

    def _refusal(self, hello: Hello) -> str | None:
        if hello.version != wire.VERSION:
            return f"The worker speaks version {wire.VERSION} of the wire, and the daemon {hello.version}."
        # A daemon that was restored from a backup has an old epoch. It must not meet a newer one's guests.
        if hello.epoch < self._epoch and (self._serving or self._worker.has_guests):
            return f"The worker has served epoch {self._epoch}, and the daemon's is {hello.epoch}."
        return None

    async def _serve_daemon(self, frames: Frames) -> None:
        if self._serving:
            self._serving.cancel()
        self._worker.forget_daemon()
        scope = None
        try:
            async with trio.open_nursery() as nursery:
                self._serving, self._alone_since = (scope := nursery.cancel_scope), math.inf
                nursery.start_soon(frames.keep_sending)
                await _Calls(self._worker, frames).serve()
                scope.cancel()
        finally:
            if self._serving is scope:
                self._serving, self._alone_since = None, trio.current_time()
