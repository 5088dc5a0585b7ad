"""The HTTP/1 server that guests talk to, on any listener. An idle one costs one task and no buffer.

A guest gets a bounded number of connections and a bounded head, and whatever it does ends at most its own
connection.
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
from trio.abc import HalfCloseableStream, Listener

from pinfold.isolation.net.http_peer import CHUNK, QUIET_SECONDS, HungUp, Peer
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem

#: Further connections wait in the listener's backlog.
MAX_CONNECTIONS = 32
#: Closing with input unread resets the connection, and the guest would lose the reply. So input is read and
#: dropped until the guest closes too, or is silent for this long.
LINGER_SECONDS = 1
ACCEPT_RETRY_SECONDS = 0.1

_PHRASES = {status.value: status.phrase for status in HTTPStatus}

Headers = Iterable[tuple[str | bytes, str | bytes]]

log = logging.getLogger(__name__)


class Exchange:
    """One request and its reply. Reading and sending raise HungUp if the guest has gone."""

    def __init__(self, guest: Peer, request: h11.Request) -> None:
        self._guest = guest
        self._read_whole = trio.Event()
        self.method = request.method.decode()
        self.target = request.target.decode("latin-1")
        self.path, _, self.query = self.target.partition("?")
        self.raw_headers = request.headers.raw_items()
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in request.headers:
            name, value = raw_name.decode(), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]},{value}" if name in self.headers else value

    @property
    def answered(self) -> bool:
        return self._guest.http.our_state is not h11.SEND_RESPONSE

    def require_token(self, token: str) -> None:
        scheme, _, bearer = self.headers.get("authorization", "").partition(" ")
        keys = (self.headers.get(name, "") for name in ("x-api-key", "x-goog-api-key"))
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", *keys)
        if not any(hmac.compare_digest(one.encode(), token.encode()) for one in offered):
            detail = "Send this session's own token, as a bearer, x-api-key or x-goog-api-key."
            raise Problem(401, "invalid_api_key", detail)

    async def receive(self) -> bytes:
        """The next piece of the request's body, or nothing at its end."""
        if self._guest.http.they_are_waiting_for_100_continue:
            await self._guest.send(h11.InformationalResponse(status_code=100, headers=[]))
        return await self._guest.receive_body()

    async def body(self, limit: int) -> bytes:
        """The whole body. From here on, the handler is cancelled if the guest hangs up."""
        too_large = Problem(413, "request_too_large", f"A request may hold {limit // MB} MB. Send less.")
        if int(self.headers.get("content-length", 0)) > limit:
            raise too_large
        if self.headers.get("content-encoding", "identity") != "identity":
            raise Problem(415, "unsupported_encoding", "Send the request without compression.")
        body = bytearray()
        while piece := await self.receive():
            body += piece
            if len(body) > limit:
                raise too_large
        self._read_whole.set()
        return bytes(body)

    async def begin(self, status: int, headers: Headers, reason: bytes | None = None) -> None:
        await self._guest.send(_head(status, headers, reason))

    async def send(self, chunk: bytes) -> None:
        if chunk:
            await self._guest.send(h11.Data(data=chunk))

    async def end(self) -> None:
        await self._guest.send(h11.EndOfMessage())

    async def reply(self, status: int, document: Any = None, headers: Headers = ()) -> None:
        body = b"" if document is None else json.dumps(document).encode()
        described = [("content-type", "application/json"), ("content-length", str(len(body)))]
        await self._send_whole(_head(status, [*described, *headers]), body)

    async def refuse(self, status: int, why: str) -> None:
        """Answer in plain text, and take no more requests on this connection."""
        await self._send_whole(*_refusal(status, why))

    async def open_tunnel(self) -> tuple[HalfCloseableStream, bytes]:
        """Accept a CONNECT. Return the bare stream, and what the guest has already sent into it."""
        while await self.receive():
            pass
        await self.begin(200, [], b"Connected")
        return self._guest.stream, self._guest.http.trailing_data[0]

    async def _send_whole(self, head: h11.Response, body: bytes) -> None:
        data = [] if self.method == "HEAD" else [h11.Data(data=body)]
        await self._guest.send(head, *data, h11.EndOfMessage())

    async def run(self, handler: "Handler") -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cancel_on_hangup, nursery.cancel_scope)
            await handler(self)
            nursery.cancel_scope.cancel()

    async def _cancel_on_hangup(self, scope: trio.CancelScope) -> None:
        await self._read_whole.wait()
        with suppress(trio.BrokenResourceError):
            if pipelined := await self._guest.stream.receive_some(CHUNK):
                self._guest.http.receive_data(bytes(pipelined))
                return
        scope.cancel()


Handler = Callable[[Exchange], Awaitable[None]]


def _head(status: int, headers: Headers, reason: bytes | None = None) -> h11.Response:
    def encode(text: str | bytes) -> bytes:
        return text.encode() if isinstance(text, str) else text

    return h11.Response(
        status_code=status,
        reason=_PHRASES.get(status, "") if reason is None else reason,
        headers=[(encode(name), encode(value)) for name, value in headers],
    )


def _refusal(status: int, why: str) -> tuple[h11.Response, bytes]:
    body = f"{why}\n".encode()
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
    # In the status line too, since that is all that most clients show of a failed CONNECT.
    return _head(status, headers, why.encode()), body


async def _next_request(guest: Peer, head_seconds: float) -> h11.Request | None:
    with trio.move_on_after(head_seconds):
        event = await guest.receive()
        return event if isinstance(event, h11.Request) else None
    if guest.http.trailing_data[0]:
        raise h11.RemoteProtocolError("the head is late")
    return None


async def _answer_requests(guest: Peer, handler: Handler, head_seconds: float) -> None:
    http = guest.http
    while request := await _next_request(guest, head_seconds):
        await Exchange(guest, request).run(handler)
        if http.our_state is not h11.DONE:
            return  # It was the last reply, or it was cut short and must look so.
        while http.their_state is h11.SEND_BODY:
            await guest.receive()
        if (http.our_state, http.their_state) != (h11.DONE, h11.DONE):
            return
        http.start_next_cycle()


async def _linger(stream: HalfCloseableStream) -> None:
    with trio.move_on_after(QUIET_SECONDS), trio.move_on_after(LINGER_SECONDS) as silence:
        await stream.send_eof()
        while await stream.receive_some(CHUNK):
            silence.deadline = trio.current_time() + LINGER_SECONDS


async def _serve_connection(stream: HalfCloseableStream, handler: Handler, head_seconds: float) -> None:
    guest = Peer(stream, h11.SERVER)
    try:
        try:
            await _answer_requests(guest, handler, head_seconds)
        except* h11.RemoteProtocolError:
            head, body = _refusal(400, "Pinfold: the request is malformed, too large or late")
            # h11 raises if a reply has begun, and the guest then sees that one cut short.
            with suppress(h11.LocalProtocolError):
                await guest.send(head)
                await guest.send(h11.Data(data=body))
        await _linger(stream)
    except* (HungUp, trio.BrokenResourceError):
        pass
    except* Exception:
        log.exception("a guest's request failed")
    finally:
        with trio.move_on_after(LINGER_SECONDS), suppress(trio.BrokenResourceError):
            await stream.aclose()


async def serve_http(
    listener: Listener[HalfCloseableStream],
    handler: Handler,
    *,
    max_connections: int = MAX_CONNECTIONS,
    head_seconds: float = QUIET_SECONDS,
) -> None:
    """Serve until cancelled, or until accepting raises other than OSError. Then close the listener.

    A connection is closed if the head of its next request has not come within `head_seconds`.
    """
    slots = trio.Semaphore(max_connections)

    async def serve_in_slot(stream: HalfCloseableStream) -> None:
        await _serve_connection(stream, handler, head_seconds)
        slots.release()

    async with listener, trio.open_nursery() as nursery:
        while True:
            await slots.acquire()
            try:
                nursery.start_soon(serve_in_slot, await listener.accept())
            except OSError as error:
                # Out of descriptors or memory for now; the guest's connection keeps its place.
                slots.release()
                log.warning("could not accept a guest's connection: %s", error.strerror)
                await trio.sleep(ACCEPT_RETRY_SECONDS)
