"""Outgoing connections to names that a tenant chose.

The name is resolved once, each address is checked, and the connection goes to an address that passed,
so a second answer from DNS cannot change where it leads.
"""

import socket
import ssl
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import Any

import httpcore
import httpx
import trio

from pinfold.isolation.net import trust
from pinfold.protocols.addresses import AllowList

#: An address that stays silent this long gives way to the next; the last one gets the caller's deadline.
ATTEMPT_SECONDS = 3
MAX_ADDRESSES = 8
MAX_CONNECTIONS = 100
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


class PrivateAddress(Exception):
    """The name leads only to private addresses that the operator has not listed."""

    def __init__(self, host: str, port: int) -> None:
        # The address stays out of the message: it would tell a tenant what internal names resolve to.
        self.endpoint = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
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


async def dial(host: str, port: int, listed: AllowList) -> trio.SocketStream:
    """Connect to a permitted address of `host`. The caller sets the deadline."""
    *others, last = await resolve(host, port, listed)
    for address in others:
        with trio.move_on_after(ATTEMPT_SECONDS):
            try:
                return await trio.open_tcp_stream(address, port)
            except OSError:
                continue
    return await trio.open_tcp_stream(last, port)


class _Backend(httpcore.TrioBackend):
    def __init__(self, listed: AllowList) -> None:
        self._listed = listed

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            *others, last = await resolve(host, port, self._listed)
        except OSError as error:
            raise httpcore.ConnectError(error) from error
        for address in others:
            try:
                return await super().connect_tcp(address, port, ATTEMPT_SECONDS)
            except (httpcore.ConnectError, httpcore.ConnectTimeout):
                continue
        return await super().connect_tcp(last, port, timeout)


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


class CheckedTransport(httpx.AsyncBaseTransport):
    """For `httpx.AsyncClient(transport=…, trust_env=False)`. A request may raise PrivateAddress.

    httpx's own transport has no argument for the backend. TLS still verifies the name, not the address.
    """

    def __init__(self, listed: AllowList, context: ssl.SSLContext | None = None) -> None:
        self._connections = httpcore.AsyncConnectionPool(
            ssl_context=context or trust.host_context(),
            max_connections=MAX_CONNECTIONS,
            keepalive_expiry=IDLE_SECONDS,
            network_backend=_Backend(listed),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        outgoing = httpcore.Request(
            request.method,
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=request.stream,
            extensions=request.extensions,
        )
        with _as_httpx_errors():
            reply = await self._connections.handle_async_request(outgoing)
        return httpx.Response(
            reply.status, headers=reply.headers, stream=_Body(reply), extensions=reply.extensions
        )

    async def aclose(self) -> None:
        await self._connections.aclose()
