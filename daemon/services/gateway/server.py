"""HTTP/1.1 on a door. An idle door costs one task and no buffer.

The peer is a guest. It gets a bounded number of connections and a bounded body, and whatever it does
ends at most its own connection. When it hangs up, the work done for it is cancelled.
"""

import hmac
import json
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11
import trio

from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem

#: More wait in the listener's backlog.
MAX_CONNECTIONS = 32
MAX_HEAD_BYTES = 64 * 1024
#: Longer than any SDK keeps an idle connection, so that it is the client that closes.
QUIET_SECONDS = 300
ACCEPT_RETRY_SECONDS = 0.1

_PHRASES = {status.value: status.phrase for status in HTTPStatus}

log = logging.getLogger(__name__)


class HungUp(Exception):
    """The guest closed the connection, or fell silent in the middle of a message."""


class _Connection:
    def __init__(self, stream: trio.SocketStream) -> None:
        self.http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self.stream = stream

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            with trio.move_on_after(QUIET_SECONDS), suppress(trio.BrokenResourceError):
                self.http.receive_data(await self.stream.receive_some())
                continue
            raise HungUp
        return event

    async def send(self, *events: h11.Event) -> None:
        data = b"".join(self.http.send(event) or b"" for event in events)
        with trio.move_on_after(QUIET_SECONDS), suppress(trio.BrokenResourceError):
            await self.stream.send_all(data)
            return
        raise HungUp


class Exchange:
    """One request and its reply."""

    def __init__(self, connection: _Connection, request: h11.Request) -> None:
        self._connection = connection
        self._read_whole = trio.Event()
        self.method = request.method.decode()
        self.path, _, self.query = request.target.decode("latin-1").partition("?")
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in request.headers:
            name, value = raw_name.decode(), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]},{value}" if name in self.headers else value

    @property
    def answered(self) -> bool:
        return self._connection.http.our_state is not h11.SEND_RESPONSE

    def require_token(self, token: str) -> None:
        scheme, _, bearer = self.headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", self.headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(one.encode(), token.encode()) for one in offered):
            raise Problem(401, "invalid_api_key", "Send this session's own token, as a bearer or x-api-key.")

    async def body(self, limit: int) -> bytes:
        too_large = Problem(413, "request_too_large", f"A request may hold {limit // MB} MB. Send less.")
        if int(self.headers.get("content-length", 0)) > limit:
            raise too_large
        if self.headers.get("content-encoding", "identity") != "identity":
            raise Problem(415, "unsupported_encoding", "Send the request without compression.")
        if self._connection.http.they_are_waiting_for_100_continue:
            await self._connection.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._connection.receive(), h11.Data):
            body += event.data
            if len(body) > limit:
                raise too_large
        self._read_whole.set()
        return bytes(body)

    async def begin(self, status: int, headers: Iterable[tuple[str, str | bytes]]) -> None:
        await self._connection.send(_head(status, headers))

    async def send(self, chunk: bytes) -> None:
        if chunk:
            await self._connection.send(h11.Data(data=chunk))

    async def end(self) -> None:
        await self._connection.send(h11.EndOfMessage())

    async def reply(self, status: int, document: Any = None) -> None:
        body = b"" if document is None else json.dumps(document).encode()
        head = _head(status, [("content-type", "application/json"), ("content-length", str(len(body)))])
        data = [] if self.method == "HEAD" else [h11.Data(data=body)]
        await self._connection.send(head, *data, h11.EndOfMessage())

    async def _cancel_on_hangup(self, scope: trio.CancelScope) -> None:
        await self._read_whole.wait()
        with suppress(trio.BrokenResourceError):
            if pipelined := await self._connection.stream.receive_some():
                self._connection.http.receive_data(pipelined)
                return
        scope.cancel()


Handler = Callable[[Exchange], Awaitable[None]]


def _head(status: int, headers: Iterable[tuple[str, str | bytes]]) -> h11.Response:
    encoded = [(name.encode(), v.encode() if isinstance(v, str) else v) for name, v in headers]
    return h11.Response(status_code=status, reason=_PHRASES.get(status, ""), headers=encoded)


async def _converse(connection: _Connection, handler: Handler) -> None:
    http = connection.http
    while isinstance(request := await connection.receive(), h11.Request):
        exchange = Exchange(connection, request)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(exchange._cancel_on_hangup, nursery.cancel_scope)
            await handler(exchange)
            nursery.cancel_scope.cancel()
        if http.our_state not in (h11.DONE, h11.MUST_CLOSE):
            return  # A reply that was cut short must look cut short.
        # Closing over an unread body would reset the connection before the guest read its refusal.
        while http.their_state is h11.SEND_BODY:
            await connection.receive()
        if (http.our_state, http.their_state) != (h11.DONE, h11.DONE):
            return
        http.start_next_cycle()


async def _attend(stream: trio.SocketStream, handler: Handler, slots: trio.Semaphore) -> None:
    connection = _Connection(stream)
    try:
        await _converse(connection, handler)
    except* HungUp:
        pass
    except* h11.RemoteProtocolError:
        with suppress(HungUp, h11.LocalProtocolError):
            await connection.send(_head(400, [("content-length", "0"), ("connection", "close")]))
    except* Exception:
        log.exception("a request through a door failed")
    finally:
        stream.socket.close()
        slots.release()


async def serve_door(listener: trio.SocketListener, handler: Handler) -> None:
    """Serve until cancelled, and then close the listener."""
    slots = trio.Semaphore(MAX_CONNECTIONS)
    async with listener, trio.open_nursery() as nursery:
        while True:
            await slots.acquire()
            try:
                nursery.start_soon(_attend, await listener.accept(), handler, slots)
            except OSError as error:
                slots.release()
                log.warning("a door could not accept a connection: %s", error.strerror)
                await trio.sleep(ACCEPT_RETRY_SECONDS)
