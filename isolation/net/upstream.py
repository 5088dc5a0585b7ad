"""Talking to the operator's proxy. Nothing that it says is quoted, since it may repeat the login."""

from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus

import h11
import trio

from pinfold.isolation.net.http_peer import MAX_HEAD_BYTES
from pinfold.protocols.addresses import join_endpoint
from pinfold.protocols.proxies import Proxy


class ProxyError(OSError):
    """The operator's proxy failed. The message may be shown to a tenant."""


def unreachable() -> ProxyError:
    return ProxyError("the operator's proxy cannot be reached (see [network] proxy)")


def refusal(status: int) -> ProxyError:
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PROXY_AUTHENTICATION_REQUIRED):
        return ProxyError("the operator's proxy wants another user and password (see [network] proxy)")
    return ProxyError(f"the operator's proxy answered HTTP {status} (see its rules, or [network] no_proxy)")


def proxy_failure_reason(error: BaseException | None) -> str | None:
    """What went wrong with the proxy, if that is what caused `error`."""
    while error and not isinstance(error, ProxyError):
        error = error.__cause__ or error.__context__
    return str(error) if error else None


def without_body(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    kept = [(n, v) for n, v in headers if not n.lower().startswith((b"content-", b"transfer-", b"proxy-"))]
    return [*kept, (b"Content-Length", b"0")]


async def ask_for_tunnel(
    proxy: Proxy,
    host: str,
    port: int,
    send: Callable[[bytes], Awaitable[None]],
    receive: Callable[[int], Awaitable[bytes | bytearray]],
    close: Callable[[], Awaitable[None]],
    broken: type[Exception] = trio.BrokenResourceError,
) -> None:
    """Ask the proxy for a tunnel to `host`, over a new connection. If that fails, the connection is closed.

    `broken` is what `send` and `receive` raise when the connection breaks.
    """
    target = join_endpoint(host, port).encode()
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
    try:
        try:
            headers = [(b"Host", target), *proxy.headers]
            await send(http.send(h11.Request(method="CONNECT", target=target, headers=headers)))
            while not isinstance(reply := http.next_event(), h11.Response):
                if reply is h11.NEED_DATA:
                    # A byte at a time: what follows the head is the server's, if it speaks first.
                    http.receive_data(bytes(await receive(1)))
        except (h11.ProtocolError, broken):
            raise ProxyError("the operator's proxy gave no HTTP answer (see [network] proxy)") from None
        if not 200 <= reply.status_code < 300:
            raise refusal(reply.status_code)
    except BaseException:
        with trio.CancelScope(shield=True):
            await close()
        raise
