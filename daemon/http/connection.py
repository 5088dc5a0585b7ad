"""One request's passage through ASGI.

Quart reads a body as fast as it arrives and buffers all of it. Here the handler sets the pace, so an
upload of any size takes a few chunks of memory, and a refused one is never held at all.
"""

from contextlib import ExitStack, suppress
from typing import Any, Self, cast
from urllib.parse import urlsplit

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, ASGISendEvent, HTTPScope
from quart import Request
from quart_trio.asgi import TrioASGIHTTPConnection
from werkzeug.datastructures import Headers

from pinfold.daemon.http.cork import hold_head

#: After an early refusal, the rest of the body is read and dropped for this long. Closing a socket
#: that has unread data resets it, and the client would never see the refusal.
LINGER_SECONDS = 2
#: Enough for a small body and its end.
_PIECES_AHEAD = 2
_BODY = "pinfold.body"
_EXITS = "pinfold.exits"


class CutShort(Exception):
    """Raised by a reply's body, it closes the connection with the reply unfinished."""


class Body:
    """The pieces of a request's body. If the client leaves, the request is cancelled."""

    def __init__(self, receive: ASGIReceiveCallable, size: int | None, request: trio.Nursery) -> None:
        """`size` is None if the client did not declare it."""
        self._receive = receive
        self._left = size
        self._request = request
        self._stays = self._has_left = False
        self._closed = False
        self._ahead: trio.MemoryReceiveChannel[bytes] | None = None
        #: Set once the server has read all of it.
        self.arrived = trio.Event()
        if size == 0:
            self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._ahead is not None:
            with suppress(trio.EndOfChannel):
                return await self._ahead.receive()
            self._ahead = None
        if piece := await self._read():
            return piece
        raise StopAsyncIteration

    def read_ahead(self) -> None:
        """Call this for a handler that may wait before it reads. A client's leaving is heard only after its body."""

        async def read() -> None:
            with feed:
                for _ in range(_PIECES_AHEAD):
                    if piece := await self._read():
                        feed.send_nowait(piece)

        feed, self._ahead = trio.open_memory_channel[bytes](_PIECES_AHEAD)
        self._request.start_soon(read)

    async def _read(self) -> bytes:
        """Return the next piece. An empty one marks the end."""
        while not self._closed:
            piece = await self._next_piece()
            if self._left is not None:
                self._left -= len(piece)
            if self._left == 0 or self.arrived.is_set():
                self.close()
            if piece:
                return piece
        return b""

    async def _next_piece(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            self._has_left = True
            self.stay(self._stays)
            await trio.sleep_forever()
        if not message["more_body"]:
            self.arrived.set()
        return message["body"]

    def stay(self, stays: bool) -> None:
        """Say whether the request goes on when its client leaves, or has left."""
        self._stays = stays
        if self._has_left and not stays:
            self._request.cancel_scope.cancel()

    def close(self) -> None:
        """Drop the rest. From now on a task reads in the handler's place, so as to hear when the client leaves."""
        if not self._closed:
            self._closed = True
            self._request.start_soon(self._drop_rest)

    async def _drop_rest(self) -> None:
        while True:
            await self._next_piece()


def body_of(request: Request) -> Body:
    return cast(Body, cast(dict[str, Any], request.scope)[_BODY])


def exits_of(request: Request) -> ExitStack:
    return cast(ExitStack, cast(dict[str, Any], request.scope)[_EXITS])


def _request_of(scope: HTTPScope, kind: type[Request]) -> Request:
    headers = Headers([(name.decode("latin1"), value.decode("latin1")) for name, value in scope["headers"]])
    # A client that takes the daemon for a proxy sends a whole URL.
    path = scope["path"] if scope["path"].startswith("/") else urlsplit(scope["path"]).path
    return kind(
        *(scope["method"], scope["scheme"], path, scope["query_string"], headers, "", scope["http_version"]),
        scope=scope,
        send_push_promise=_push_nothing,
    )


async def _push_nothing(path: str, headers: Headers) -> None:
    """No route uses HTTP/2's server push."""


def _declared_size(request: Request) -> int | None:
    """HTTP/1 has no body unless a header announces one. HTTP/2 needs no such header."""
    if "Transfer-Encoding" in request.headers:
        return None
    size = request.content_length
    return 0 if size is None and request.http_version.startswith("1") else size


class Connection(TrioASGIHTTPConnection):
    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        async def reply(message: ASGISendEvent) -> None:
            if message["type"] == "http.response.start":
                body.close()
                body.stay(False)
                hold_head(self.scope, message)
            if message["type"] == "http.response.body" and not message["more_body"]:
                if not body.arrived.is_set():
                    with trio.move_on_after(LINGER_SECONDS):
                        await body.arrived.wait()
                # On HTTP/1, Hypercorn reports a disconnect from inside this send, and then readies the next request.
                # On HTTP/2, it would wait here for ever for a client that has left.
                with trio.CancelScope(shield=request.http_version.startswith("1")):
                    await send(message)
            else:
                await send(message)

        request = _request_of(self.scope, self.app.request_class)
        with ExitStack() as exits:
            try:
                async with trio.open_nursery() as nursery:
                    body = Body(receive, _declared_size(request), nursery)
                    cast(dict[str, Any], self.scope).update({_BODY: body, _EXITS: exits})
                    await self.handle_request(nursery, request, reply)
            except* CutShort:
                pass
