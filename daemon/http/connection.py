"""One request's passage through ASGI.

Quart reads a body as fast as it arrives and buffers all of it. Here the handler sets the pace, so an
upload of any size takes a few chunks of memory, and a refused one is never held at all.
"""

from contextlib import ExitStack, suppress
from typing import Any, cast

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, ASGISendEvent
from quart import Request
from quart_trio.asgi import TrioASGIHTTPConnection

#: After an early refusal, the rest of the body is read and dropped for this long. Closing a socket
#: that has unread data resets it, and the client would never see the refusal.
LINGER_SECONDS = 2
_BODY = "pinfold.body"
_EXITS = "pinfold.exits"


class CutShort(Exception):
    """Raised by a reply's body, it closes the connection with the reply unfinished."""


def body_of(request: Request) -> trio.MemoryReceiveChannel[bytes]:
    return cast(trio.MemoryReceiveChannel[bytes], cast(dict[str, Any], request.scope)[_BODY])


def exits_of(request: Request) -> ExitStack:
    return cast(ExitStack, cast(dict[str, Any], request.scope)[_EXITS])


class Connection(TrioASGIHTTPConnection):
    """Quart runs `handle_messages` and `handle_request` side by side, in one nursery."""

    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        self._feed, body = trio.open_memory_channel[bytes](1)
        self._complete = trio.Event()

        async def reply(message: ASGISendEvent) -> None:
            if message["type"] == "http.response.start":
                body.close()
            if message["type"] == "http.response.body" and not message["more_body"]:
                if not self._complete.is_set():
                    with trio.move_on_after(LINGER_SECONDS):
                        await self._complete.wait()
                # Hypercorn reports a disconnect from inside this send, and then readies the next request.
                with trio.CancelScope(shield=True):
                    await send(message)
            else:
                await send(message)

        with ExitStack() as exits:
            cast(dict[str, Any], self.scope).update({_BODY: body, _EXITS: exits})
            try:
                await super().__call__(receive, reply)
            except* CutShort:
                pass

    async def handle_messages(  # type: ignore[override]  # quart-trio adds the nursery.
        self, nursery: trio.Nursery, request: Request, receive: ASGIReceiveCallable
    ) -> None:
        while (message := await receive())["type"] == "http.request":
            if message["body"]:
                with suppress(trio.BrokenResourceError):  # The handler has answered without it.
                    await self._feed.send(message["body"])
            if not message["more_body"]:
                self._feed.close()
                self._complete.set()
        nursery.cancel_scope.cancel()
