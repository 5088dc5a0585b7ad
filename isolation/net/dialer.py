"""Outgoing connections to names that a tenant chose.

The name is resolved once, each address is checked, and the connection goes to an address that passed,
so a second answer from DNS cannot change where it leads. The operator's proxy is given that address too.
It is given a name only if the operator listed that very name, which may then lead anywhere.
"""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import TypeVar

import trio

from pinfold.isolation.net.upstream import (
    ProxyError,
    ask_for_tunnel,
    unreachable,
)
from pinfold.protocols.addresses import AllowList, canonical, join_endpoint
from pinfold.protocols.proxies import Proxy

S = TypeVar("S")

#: An address that stays silent this long gives way to the next; the last one gets the caller's deadline.
ATTEMPT_SECONDS = 3
MAX_ADDRESSES = 8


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


async def ways_to(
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


async def first_to_connect(
    ways: list[tuple[str, Proxy | None]],
    connect: Callable[[str, Proxy | None], Awaitable[S]],
    *failures: type[Exception],
) -> S:
    """Try each way in turn. `failures` are what `connect` raises besides OSError when a way is closed."""
    *others, last = ways
    for way in others:
        with trio.move_on_after(ATTEMPT_SECONDS), suppress(OSError, *failures):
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

    return await first_to_connect(await ways_to(host, port, listed, proxy), connect)
