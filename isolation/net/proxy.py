"""A sandbox's egress proxy: HTTP and CONNECT, to listed hosts and ports only.

Each connection carries one request, so each request's destination is checked. A tunnel is not inspected:
listing a host admits whatever that host's address serves on that port.
"""

import re
from collections.abc import Callable, Iterable
from http import HTTPStatus

import h11
import trio
from trio.abc import HalfCloseableStream, Listener

from pinfold.isolation.net.dialer import PrivateAddress, dial, dial_proxy
from pinfold.isolation.net.http_peer import CHUNK, QUIET_SECONDS, HungUp, Peer
from pinfold.isolation.net.http_server import Exchange, serve_http
from pinfold.isolation.net.upstream import ProxyError, refusal, without_body
from pinfold.protocols.addresses import AllowList, split_endpoint
from pinfold.protocols.proxies import Proxy

#: The limit for each listener. Further connections wait in the listener's backlog.
MAX_CONNECTIONS = 64
#: How many different refused endpoints one proxy reports.
MAX_REPORTED = 20
#: The time limit for a request's head to arrive, and again for its destination to answer.
OPENING_SECONDS = 30

_URL = re.compile(r"http://([^/?#]++)([^#]*+)", re.IGNORECASE)
_HOP_HEADERS = frozenset(b"connection expect host keep-alive te upgrade".split())


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        super().__init__(why)
        self.status = status


def _forwarded(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    headers = list(headers)
    dropped = set(_HOP_HEADERS)
    # With both, the two ends could disagree on where the body stops.
    if any(name.lower() == b"transfer-encoding" for name, _ in headers):
        dropped.add(b"content-length")
    kept = [(n, v) for n, v in headers if n.lower() not in dropped and not n.lower().startswith(b"proxy-")]
    return [*kept, (b"Connection", b"close")]


def _destination(exchange: Exchange) -> tuple[str, str, str]:
    """The endpoint to reach, and for a plain request its Host header and path."""
    if exchange.method == "CONNECT":
        return exchange.target, "", ""
    if not (url := _URL.fullmatch(exchange.target)):
        raise _Refusal(HTTPStatus.BAD_REQUEST, "this is a proxy; send CONNECT or a whole http:// URL")
    authority, path = url.groups()
    endpoint = authority if re.search(r":[0-9]+$", authority) else f"{authority}:80"
    return endpoint, authority, "/" + path.removeprefix("/")


async def _tunnel(exchange: Exchange, server: HalfCloseableStream) -> None:
    """Relay a tunnel until both sides have finished, either breaks, or neither has sent a byte for too long."""

    async def pump(source: HalfCloseableStream, sink: HalfCloseableStream, data: bytes) -> None:
        try:
            while data := data or bytes(await source.receive_some(CHUNK)):
                nursery.cancel_scope.deadline = trio.current_time() + QUIET_SECONDS
                await sink.send_all(data)
                data = b""
            await sink.send_eof()
        except trio.BrokenResourceError:
            nursery.cancel_scope.cancel()

    guest, early = await exchange.open_tunnel()
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.deadline = trio.current_time() + QUIET_SECONDS
        nursery.start_soon(pump, guest, server, early)
        nursery.start_soon(pump, server, guest, b"")


async def _forward(exchange: Exchange, server: Peer, host: str, path: str, via: Proxy | None) -> None:
    """Forward a plain HTTP request and its reply. With `via`, the server is the operator's proxy."""
    headers = [(b"Host", host.encode()), *_forwarded(exchange.raw_headers), *(via.headers if via else ())]
    target = f"http://{host}{path}" if via else path
    await server.send(h11.Request(method=exchange.method, target=target, headers=headers))
    while piece := await exchange.receive():
        await server.send(h11.Data(data=piece))
    await server.send(h11.EndOfMessage())
    while not isinstance(reply := await server.receive(), h11.Response):
        if not isinstance(reply, h11.InformationalResponse):
            raise HungUp
    status, headers = reply.status_code, _forwarded(reply.headers.raw_items())
    if via and status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        raise refusal(status)
    if via and via.may_quote_login(status, headers):
        await exchange.begin(status, without_body(headers), reply.reason)
    else:
        await exchange.begin(status, headers, reply.reason)
        while piece := await server.receive_body():
            await exchange.send(piece)
    await exchange.end()


class _Proxy:
    def __init__(
        self, listed: AllowList, refused: Callable[[str], None] | None, upstream: Callable[[], Proxy | None]
    ) -> None:
        self._listed, self._refused, self._upstream = listed, refused, upstream
        self._reported: set[str] = set()

    def _forbid(self, endpoint: str, why: str) -> _Refusal:
        if self._refused and endpoint not in self._reported and len(self._reported) < MAX_REPORTED:
            self._reported.add(endpoint)
            self._refused(endpoint)
        return _Refusal(HTTPStatus.FORBIDDEN, f"{why}; ask the operator to list it")

    async def _open(self, method: str, endpoint: str) -> tuple[trio.SocketStream, Proxy | None]:
        """Connect for a request. The stream leads to the endpoint, or else to the proxy that is returned with it."""
        try:
            host, port = split_endpoint(endpoint)
        except ValueError as error:
            raise _Refusal(HTTPStatus.BAD_REQUEST, f"the destination {error}") from None
        # Before any lookup: a name is itself a way to carry data out.
        if not self._listed.covers(host, port):
            raise self._forbid(endpoint, f"{endpoint} is not on this sandbox's egress list")
        try:
            with trio.fail_after(OPENING_SECONDS):
                proxy = self._upstream()
                if proxy and self._listed.names(host, port) and proxy.forwards(method, host, port):
                    return await dial_proxy(proxy), proxy
                return await dial(host, port, self._listed, proxy), None
        except PrivateAddress as error:
            raise self._forbid(endpoint, str(error)) from None
        except trio.TooSlowError:
            raise _Refusal(HTTPStatus.GATEWAY_TIMEOUT, f"{endpoint} did not answer") from None
        except ProxyError:
            raise
        except OSError:
            raise _Refusal(HTTPStatus.BAD_GATEWAY, f"{endpoint} is unknown or does not listen") from None

    async def _relay(self, exchange: Exchange) -> None:
        endpoint, host, path = _destination(exchange)
        stream, via = await self._open(exchange.method, endpoint)
        async with stream:
            if exchange.method == "CONNECT":
                await _tunnel(exchange, stream)
                return
            try:
                await _forward(exchange, Peer(stream, h11.CLIENT), host, path, via)
            except (HungUp, h11.ProtocolError):
                raise _Refusal(HTTPStatus.BAD_GATEWAY, f"the exchange with {endpoint} broke off") from None

    async def __call__(self, exchange: Exchange) -> None:
        try:
            await self._relay(exchange)
        except (_Refusal, ProxyError) as why:
            status = why.status if isinstance(why, _Refusal) else HTTPStatus.BAD_GATEWAY
            if not exchange.answered:
                await exchange.refuse(status, f"Pinfold egress: {why}")


async def serve_proxy(
    listener: Listener[HalfCloseableStream],
    listed: AllowList,
    refused: Callable[[str], None] | None = None,
    upstream: Callable[[], Proxy | None] = lambda: None,
) -> None:
    """Serve as `serve_http` does. `refused` hears of each forbidden endpoint once."""
    proxy = _Proxy(listed, refused, upstream)
    await serve_http(listener, proxy, max_connections=MAX_CONNECTIONS, head_seconds=OPENING_SECONDS)


def proxy_environment(listener: trio.SocketListener) -> dict[str, str]:
    """What points a guest's programs at the proxy. Add NO_PROXY if they must reach other listeners directly."""
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    return dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), url)
