"""HTTP requests over the connections of `dialer`. It is apart, so that a worker need not import httpx."""

import logging
import math
import ssl
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import httpcore
import httpx
import trio

from pinfold.isolation.net import trust
from pinfold.isolation.net.dialer import first_to_connect, ways_to
from pinfold.isolation.net.upstream import (
    ask_for_tunnel,
    proxy_failure_reason,
    refusal,
    unreachable,
    without_body,
)
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.proxies import Proxy

MAX_CONNECTIONS = 100
MAX_IDLE_CONNECTIONS = 20
IDLE_SECONDS = 5

_HTTPX_ERRORS: dict[type[Exception], type[httpx.TransportError]] = {
    httpcore.ConnectTimeout: httpx.ConnectTimeout,
    httpcore.ReadTimeout: httpx.ReadTimeout,
    httpcore.WriteTimeout: httpx.WriteTimeout,
    httpcore.PoolTimeout: httpx.PoolTimeout,
    httpcore.ConnectError: httpx.ConnectError,
    httpcore.ReadError: httpx.ReadError,
    httpcore.WriteError: httpx.WriteError,
    httpcore.LocalProtocolError: httpx.LocalProtocolError,
    httpcore.RemoteProtocolError: httpx.RemoteProtocolError,
    httpcore.UnsupportedProtocol: httpx.UnsupportedProtocol,
}

log = logging.getLogger(__name__)


class _Backend(httpcore.TrioBackend):
    def __init__(self, listed: AllowList, proxy: Proxy | None) -> None:
        self._listed, self._proxy = listed, proxy

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        async def connect(target: str, via: Proxy | None) -> httpcore.AsyncNetworkStream:
            if via is None:
                return await httpcore.TrioBackend().connect_tcp(target, port)
            try:
                stream = await httpcore.TrioBackend().connect_tcp(via.host, via.port)
            except httpcore.ConnectError:
                raise unreachable() from None
            await ask_for_tunnel(
                via, target, port, stream.write, stream.read, stream.aclose, httpcore.NetworkError
            )
            return stream

        with trio.move_on_after(math.inf if timeout is None else timeout):
            try:
                ways = await ways_to(host, port, self._listed, self._proxy)
                return await first_to_connect(ways, connect, httpcore.ConnectError)
            except OSError as error:
                raise httpcore.ConnectError(error) from error
        raise httpcore.ConnectTimeout


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except tuple(_HTTPX_ERRORS) as error:
        kind = next(ours for theirs, ours in _HTTPX_ERRORS.items() if isinstance(error, theirs))
        raise kind(str(error)) from error


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._response.aiter_stream():
                yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()


def _response(reply: httpcore.Response) -> httpx.Response:
    return httpx.Response(
        reply.status, headers=reply.headers, stream=_Body(reply), extensions=reply.extensions
    )


class CheckedTransport(httpx.AsyncBaseTransport):
    """A transport that checks every address, for `httpx.AsyncClient(transport=…, trust_env=False)`.

    A request may raise PrivateAddress. httpx's own transport has no argument for the backend. TLS still verifies the
    name, not the address.
    """

    def __init__(
        self,
        listed: AllowList,
        context: ssl.SSLContext | None = None,
        proxy: Proxy | None = None,
        max_connections: int | None = MAX_CONNECTIONS,
    ) -> None:
        self._listed, self._proxy = listed, proxy
        pool = partial(
            httpcore.AsyncConnectionPool,
            ssl_context=context or trust.host_context(),
            max_connections=max_connections,
            max_keepalive_connections=MAX_IDLE_CONNECTIONS,
            keepalive_expiry=IDLE_SECONDS,
        )
        self._connections = pool(network_backend=_Backend(listed, proxy))
        # Some proxies close after each reply without saying so, and a request that met the close would be lost.
        self._to_proxy = pool(network_backend=httpcore.TrioBackend(), max_keepalive_connections=0)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, proxy = request.url, self._proxy
        outgoing = httpcore.Request(
            request.method,
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=request.stream,
            extensions=request.extensions,
        )
        place = url.raw_host.decode(), url.port or 80
        try:
            with _as_httpx_errors():
                is_named = url.scheme == "http" and self._listed.names(*place)
                if proxy and is_named and proxy.forwards(request.method, *place):
                    return await self._forward(proxy, outgoing, b"http://" + url.netloc + url.raw_path)
                return _response(await self._connections.handle_async_request(outgoing))
        except httpx.ConnectError as error:
            if why := proxy_failure_reason(error):
                log.warning("no connection to %s: %s", place[0], why)
            raise

    async def _forward(self, proxy: Proxy, request: httpcore.Request, target: bytes) -> httpx.Response:
        request.url = httpcore.URL(scheme="http", host=proxy.host, port=proxy.port, target=target)
        request.headers += proxy.headers
        try:
            reply = await self._to_proxy.handle_async_request(request)
        except httpcore.ConnectError:
            raise httpcore.ConnectError(fault := unreachable()) from fault
        if reply.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            await reply.aclose()
            raise httpcore.ConnectError(fault := refusal(reply.status)) from fault
        if proxy.may_quote_login(reply.status, reply.headers):
            await reply.aclose()
            return httpx.Response(
                reply.status, headers=without_body(reply.headers), stream=httpx.ByteStream(b"")
            )
        return _response(reply)

    async def aclose(self) -> None:
        await self._connections.aclose()
        await self._to_proxy.aclose()
