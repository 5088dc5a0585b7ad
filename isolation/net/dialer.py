"""Outgoing connections to names that a tenant chose.

The name is resolved once, each address is checked, and the connection goes to an address that passed,
so a second answer from DNS cannot change where it leads. The operator's proxy is given that address too.
It is given a name only if the operator listed that very name, which may then lead anywhere.
"""

import logging
import math
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any, TypeVar

import httpcore
import httpx
import trio

from pinfold.isolation.net import trust
from pinfold.isolation.net.upstream import (
    ProxyError,
    ask_for_tunnel,
    proxy_failure_reason,
    refusal,
    unreachable,
    without_body,
)
from pinfold.protocols.addresses import AllowList, canonical, join_endpoint
from pinfold.protocols.proxies import Proxy

S = TypeVar("S")

#: An address that stays silent this long gives way to the next; the last one gets the caller's deadline.
ATTEMPT_SECONDS = 3
MAX_ADDRESSES = 8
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


class PrivateAddress(Exception):
    """The name leads only to private addresses that the operator has not listed."""

    def __init__(self, host: str, port: int) -> None:
        # The address stays out of the message: it would tell a tenant what internal names resolve to.
        self.endpoint = join_endpoint(host, port)
        super().__init__(f"{self.endpoint} is a private address that the operator has not listed")


async def resolve(host: str, port: int, listed: AllowList) -> list[str]:
    """The addresses of `host` that may be used. Raises PrivateAddress, or OSError for an unknown name."""
    try:
        answers = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (ValueError, OverflowError):
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid host and port") from None
    found = dict.fromkeys(str(answer[4][0]) for answer in answers)
    if not (permitted := [text for text in found if listed.permits(host, port, ip_address(text))]):
        raise PrivateAddress(host, port)
    return permitted[:MAX_ADDRESSES]


async def _ways(
    host: str, port: int, listed: AllowList, proxy: Proxy | None
) -> list[tuple[str, Proxy | None]]:
    """Each address or name to try, with the proxy to ask for it, if any."""
    if proxy is None or not proxy.carries(host, port):
        return [(address, None) for address in await resolve(host, port, listed)]
    if listed.names(host, port):
        return [(canonical(host), proxy)]
    try:
        addresses = await resolve(host, port, listed)
    except OSError:
        raise ProxyError(
            f"{host} is unknown to this host's DNS, and the operator's proxy is given a name "
            f"only if the operator lists exactly {join_endpoint(host, port)}"
        ) from None
    return [(address, proxy if proxy.carries(address, port) else None) for address in addresses]


async def _first(
    ways: list[tuple[str, Proxy | None]], connect: Callable[[str, Proxy | None], Awaitable[S]]
) -> S:
    *others, last = ways
    for way in others:
        with trio.move_on_after(ATTEMPT_SECONDS), suppress(OSError, httpcore.ConnectError):
            return await connect(*way)
    return await connect(*last)


async def dial_proxy(proxy: Proxy) -> trio.SocketStream:
    try:
        return await trio.open_tcp_stream(proxy.host, proxy.port)
    except OSError:
        raise unreachable() from None


async def dial(host: str, port: int, listed: AllowList, proxy: Proxy | None = None) -> trio.SocketStream:
    """Connect to a permitted address of `host`. The caller sets the deadline."""

    async def connect(target: str, via: Proxy | None) -> trio.SocketStream:
        if via is None:
            return await trio.open_tcp_stream(target, port)
        stream = await dial_proxy(via)
        await ask_for_tunnel(via, target, port, stream.send_all, stream.receive_some, stream.aclose)
        return stream

    return await _first(await _ways(host, port, listed, proxy), connect)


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
            await ask_for_tunnel(via, target, port, stream.write, stream.read, stream.aclose)
            return stream

        with trio.move_on_after(math.inf if timeout is None else timeout):
            try:
                return await _first(await _ways(host, port, self._listed, self._proxy), connect)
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
