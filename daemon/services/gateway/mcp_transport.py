"""The MCP SDK's requests, sent over the daemon's own connections so that they follow `[network]`."""

from typing import Self

import httpx
import httpx2

from pinfold.daemon.services.gateway.upstreams import abandon
from pinfold.daemon.services.outbound import failure_reason
from pinfold.protocols.gateway.redaction import Redactor, redact
from pinfold.protocols.limits import MB

MAX_REPLY_BYTES = 16 * MB
GOODBYE_SECONDS = 1

# The body is handed on decoded and redacted.
_OUTDATED_HEADERS = (b"content-length", b"content-encoding")


class Fault(httpx2.TransportError):
    """A request to a tool server failed. The text is worded to follow the server's name, and a tenant may see it."""


class BrokeOff(Fault):
    """The request was sent, and may have been acted on."""


class _Body(httpx2.AsyncByteStream):
    def __init__(self, reply: httpx.Response, key: str | None) -> None:
        self._reply, self._chunks, self._redactor = reply, reply.aiter_bytes(), Redactor(key)
        self._room = MAX_REPLY_BYTES

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await anext(self._chunks)
        except StopAsyncIteration:
            if held := self._redactor.flush():
                return held
            raise
        except httpx.HTTPError as error:
            raise BrokeOff(f"broke off ({type(error).__name__})") from None
        self._room -= len(chunk)
        if self._room < 0:
            raise BrokeOff(f"sent a reply of over {MAX_REPLY_BYTES // MB} MB")
        return self._redactor.feed(chunk)

    async def aclose(self) -> None:
        await abandon(self._chunks)
        await self._reply.aclose()


class KeyedTransport(httpx2.AsyncBaseTransport):
    """Adds the server's key to each request, and keeps it out of each reply."""

    def __init__(self, http: httpx.AsyncClient, timeout_seconds: float) -> None:
        self._http, self._timeout_seconds = http, timeout_seconds
        self.key: str | None = None
        #: Until it is connected, the SDK must see each refusal, since it takes one as the sign of an older server.
        self.connected = False
        #: The HTTP status of the latest message. The SDK's errors leave it out.
        self.status = 0

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        key = self.key
        headers = httpx.Headers(request.headers.raw)
        headers.update({"accept-encoding": "identity"} | ({"authorization": f"Bearer {key}"} if key else {}))
        # The stream that a GET opens may be silent for ever.
        seconds = {"GET": None, "DELETE": GOODBYE_SECONDS}.get(request.method, self._timeout_seconds)
        outgoing = httpx.Request(
            request.method,
            str(request.url),
            headers=headers,
            content=await request.aread(),
            extensions={"timeout": httpx.Timeout(seconds).as_dict()},
        )
        try:
            reply = await self._http.send(outgoing, stream=True)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            # A GET resumes a request that the server already has.
            kind = BrokeOff if request.method == "GET" else Fault
            raise kind(f"could not be reached ({failure_reason(error) or type(error).__name__})") from None
        except httpx.HTTPError as error:
            # The error's own text can quote a header.
            raise BrokeOff(f"broke off ({type(error).__name__})") from None
        if request.method == "POST":
            self.status = reply.status_code
            if self.connected and _is_refusal(reply):
                await reply.aclose()
                kind = BrokeOff if reply.status_code in (502, 504) else Fault
                raise kind(f"answered HTTP {reply.status_code}")
        kept = [(n, redact(v, key)) for n, v in reply.headers.raw if n.lower() not in _OUTDATED_HEADERS]
        return httpx2.Response(reply.status_code, headers=kept, stream=_Body(reply, key))


def _is_refusal(reply: httpx.Response) -> bool:
    """Whether the server refused the request. An MCP error in JSON, or a 404 for a lost session, is not a refusal."""
    is_json = reply.headers.get("content-type", "").startswith("application/json")
    return reply.status_code in (401, 403) or (reply.is_error and reply.status_code != 404 and not is_json)
