"""Hypercorn on our own listeners, with each connection supervised on its own.

Only this and `refusals.py` use Hypercorn's internals. Its public `serve` cannot drop a peer that stops reading,
and lets one connection's failure end them all.
"""

import logging
import math
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Event, RawData
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from quart_trio import QuartTrio

from pinfold.daemon.http import cork
from pinfold.daemon.http.refusals import Http1
from pinfold.daemon.http.width import STATE_KEY, WIDE_BYTES, Width
from pinfold.daemon.listeners import is_local

log = logging.getLogger(__name__)

#: A peer that takes nothing for this long is dropped. A stream can be resumed.
SEND_SECONDS = 120
#: Longer than clients keep an idle connection, so that they do not send into one as it closes.
IDLE_SECONDS = 75
#: How long a stopping server waits for replies that are on their way.
LAST_REPLY_SECONDS = 1
#: The limit on a request's line and headers, while they are incomplete.
MAX_HEAD_BYTES = 16 * 1024


class _Peer:
    """A stream whose sends time out. Hypercorn shields sends from cancellation, so a stalled peer would hold one."""

    def __init__(self, stream: trio.abc.Stream, width: Width) -> None:
        self._stream = stream
        self._width = width

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def receive_some(self, max_bytes: int) -> Awaitable[bytes | bytearray]:
        """Hypercorn has no setting for the size of its reads, but takes more than it asked for."""
        return self._stream.receive_some(WIDE_BYTES if self._width.is_wide else max_bytes)

    def send_now(self, data: bytes) -> bytes | memoryview:
        """Send what the socket takes at once, and return the rest. That needs no timer or turn of the event loop."""
        if isinstance(self._stream, trio.SocketStream):
            with suppress(OSError):
                return memoryview(data)[os.write(self._stream.socket.fileno(), data) :]
        return data

    async def send_all(self, data: bytes) -> None:
        if not (rest := self.send_now(data)):
            return None
        with trio.move_on_after(SEND_SECONDS):
            return await self._stream.send_all(rest)
        await trio.aclose_forcefully(self._stream)
        raise trio.BrokenResourceError("the peer stopped reading")


class _IdleTimer:
    """Replaces Hypercorn's idle timer, which starts a task after each request and outlives a peer that has left.

    It counts the requests itself. Hypercorn overlooks one that goes on without its client, and can miss one's end.
    """

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._requests = 0

    async def around(self, app: QuartTrio, *request: Any) -> None:
        self._requests += 1
        await self.stop()
        try:
            await app(*request)
        finally:
            self._requests -= 1
            await self.restart()

    async def restart(self, *_: object) -> None:
        if not self._requests:
            self.scope.deadline = trio.current_time() + IDLE_SECONDS

    async def stop(self) -> None:
        self.scope.deadline = math.inf

    def expire(self) -> None:
        if self.scope.deadline < math.inf:
            self.scope.cancel()


class _Conversation(TCPServer):
    async def _read_data(self) -> None:
        if type(self.protocol.protocol) is H11Protocol:
            self.protocol.protocol.__class__ = Http1  # Hypercorn has no way to name another class.
        await super()._read_data()

    async def protocol_send(self, event: Event) -> None:
        if not isinstance(event, RawData):
            return await super().protocol_send(event)
        held: cork.Cork = self.state[cork.STATE_KEY]
        was_holding, data = held.is_holding, held.pass_on(event.data)
        # The lock gives every other task a turn first. Only a stream, which could starve them, needs that.
        if was_holding and not self.send_lock.locked():
            data = bytes(cast(_Peer, self.stream).send_now(data))
        if data:
            await super().protocol_send(RawData(data))


class Server:
    def __init__(self, app: QuartTrio, tls: ssl.SSLContext | None) -> None:
        app.config["RESPONSE_TIMEOUT"] = None  # A stream lasts for as long as its peer reads it.
        self._app = app
        self._tls = tls
        self._context = WorkerContext(None)
        self._streams: dict[trio.SocketStream, _IdleTimer] = {}
        self._wide: set[Width] = set()
        self._accepting = trio.CancelScope()
        self._config = Config()
        self._config.errorlog = log
        self._config.include_server_header = False
        self._config.keep_alive_max_requests = 2**31
        self._config.max_app_queue_size = 3  # Room for a small body, its end, and the peer's leaving.
        self._config.h11_max_incomplete_size = MAX_HEAD_BYTES

    async def serve(self, sockets: list[socket.socket]) -> None:
        """Serve on these sockets. They stay open afterwards, so later clients wait for whoever accepts next."""
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(sock.dup())) for sock in sockets]
        async with trio.open_nursery() as connections:
            with self._accepting:
                await trio.serve_listeners(self._converse, listeners, handler_nursery=connections)

    async def _converse(self, plain: trio.SocketStream) -> None:
        timer = self._streams[plain] = _IdleTimer()
        try:
            stream: trio.abc.Stream = plain
            if self._tls is not None and not is_local(plain.socket.getsockname()):
                stream = trio.SSLStream(plain, self._tls, server_side=True, https_compatible=True)
            width = Width(plain, self._wide)
            peer = cast(Any, _Peer(stream, width))
            state = {STATE_KEY: width, cork.STATE_KEY: cork.Cork()}
            app = ASGIWrapper(partial(timer.around, self._app))
            conversation = _Conversation(app, self._config, self._context, state, peer)
            conversation.idle_task = cast(Any, timer)
            with timer.scope:
                await conversation.run()
        except Exception as error:
            log.debug("a connection failed", exc_info=error)
        finally:
            del self._streams[plain]

    async def stop(self, hurry: Callable[[], object]) -> None:
        """Close idle connections, let replies finish, and then cut what is left. Cancel `serve` afterwards.

        `hurry` is called again and again meanwhile, since requests go on arriving.
        """
        self._accepting.cancel()
        await self._context.terminated.set()
        with trio.move_on_after(LAST_REPLY_SECONDS):
            while self._streams:
                hurry()
                for timer in self._streams.values():
                    timer.expire()
                await trio.sleep(0.01)
        for stream in self._streams:
            with suppress(OSError):
                stream.socket.shutdown(socket.SHUT_RDWR)
