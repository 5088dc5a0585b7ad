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


def body_of(request: Request) -> trio.MemoryReceiveChannel[bytes]:
    return cast(trio.MemoryReceiveChannel[bytes], cast(dict[str, Any], request.scope)[_BODY])


def exits_of(request: Request) -> ExitStack:
    return cast(ExitStack, cast(dict[str, Any], request.scope)[_EXITS])


class Connection(TrioASGIHTTPConnection):
    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        with ExitStack() as cast(dict[str, Any], self.scope)[_EXITS]:
            await self._exchange(receive, send)

    async def _exchange(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        feed, body = trio.open_memory_channel[bytes](1)
        cast(dict[str, Any], self.scope)[_BODY] = body
        request = self._create_request_from_scope(send)
        complete = trio.Event()
        replying = trio.CancelScope()

        async def pump() -> None:
            while (message := await receive())["type"] == "http.request":
                if message["body"]:
                    with suppress(trio.BrokenResourceError):  # The handler has answered without it.
                        await feed.send(message["body"])
                if not message["more_body"]:
                    feed.close()
                    complete.set()
            replying.cancel()

        async def reply(message: ASGISendEvent) -> None:
            if message["type"] == "http.response.body" and not message["more_body"]:
                if not complete.is_set():
                    with trio.move_on_after(LINGER_SECONDS):
                        await complete.wait()
                # Hypercorn reports a disconnect from inside this send, and then readies the next request.
                with trio.CancelScope(shield=True):
                    await send(message)
            else:
                await send(message)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(pump)
            with replying:
                response = await self.app.handle_request(request)
                body.close()
                await self._send_response(reply, response)
            nursery.cancel_scope.cancel()
