"""The egress proxy that a door serves: HTTP and CONNECT, to listed hosts and ports only.

Each connection carries one request, so each request's destination is checked. A tunnel is not inspected:
listing a host admits whatever that host's address serves on that port.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from http import HTTPStatus

import h11
import trio

from pinfold.isolation.net.dialer import PrivateAddress, dial
from pinfold.protocols.addresses import AllowList, split_endpoint

#: Per door. Further connections wait in the listener's backlog.
MAX_CONNECTIONS = 64
MAX_HEAD_BYTES = 64 * 1024
#: How many different refused endpoints one door reports.
MAX_REPORTED = 20
#: For a request's head to arrive, and again for its destination to answer.
OPENING_SECONDS = 30
#: With no byte in either direction. A git server may think for minutes before it sends a pack.
IDLE_SECONDS = 300
#: Closing with input unread resets the connection, and the guest would lose the reply.
LINGER_SECONDS = 1
ACCEPT_PAUSE_SECONDS = 0.1
CHUNK = 64 * 1024

_URL = re.compile(r"http://([^/?#]++)([^#]*+)", re.IGNORECASE)
_HOP_HEADERS = frozenset(b"connection expect host keep-alive te upgrade".split())
_GONE = (trio.BrokenResourceError, h11.ProtocolError, OSError)


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        super().__init__(why)
        self.status = status


class _Peer:
    """One side of an exchange. Whatever it receives puts off the idle deadline."""

    def __init__(self, stream: trio.SocketStream, http: h11.Connection, idle: trio.CancelScope) -> None:
        self.stream, self.http, self._idle = stream, http, idle

    async def receive(self) -> bytes:
        data = await self.stream.receive_some(CHUNK)
        self._idle.deadline = trio.current_time() + IDLE_SECONDS
        return bytes(data)

    async def event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.receive())
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.send_all(self.http.send(event) or b"")

    async def pass_body(self, other: "_Peer") -> None:
        while isinstance(event := await self.event(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())


def _forwarded(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    headers = list(headers)
    dropped = set(_HOP_HEADERS)
    # With both, the two ends could disagree on where the body stops.
    if any(name.lower() == b"transfer-encoding" for name, _ in headers):
        dropped.add(b"content-length")
    kept = [(n, v) for n, v in headers if n.lower() not in dropped and not n.lower().startswith(b"proxy-")]
    return [*kept, (b"Connection", b"close")]


def _destination(request: h11.Request) -> tuple[str, str, str]:
    """The endpoint to reach, and for a plain request its Host header and path."""
    target = request.target.decode("latin-1")
    if request.method == b"CONNECT":
        return target, "", ""
    if not (url := _URL.fullmatch(target)):
        raise _Refusal(HTTPStatus.BAD_REQUEST, "this is a proxy; send CONNECT or a whole http:// URL")
    authority, path = url.groups()
    endpoint = authority if re.search(r":[0-9]+$", authority) else f"{authority}:80"
    return endpoint, authority, "/" + path.removeprefix("/")


async def _tunnel(guest: _Peer, server: _Peer) -> None:
    async def pump(source: _Peer, sink: _Peer, data: bytes) -> None:
        try:
            while data := data or await source.receive():
                await sink.stream.send_all(data)
                data = b""
            await sink.stream.send_eof()
        except _GONE:
            nursery.cancel_scope.cancel()

    await guest.send(h11.Response(status_code=200, headers=[], reason=b"Connected"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump, guest, server, guest.http.trailing_data[0])
        nursery.start_soon(pump, server, guest, b"")


async def _forward(guest: _Peer, server: _Peer, request: h11.Request, host: str, path: str) -> None:
    headers = [(b"Host", host.encode()), *_forwarded(request.headers.raw_items())]
    await server.send(h11.Request(method=request.method, target=path, headers=headers))
    if guest.http.they_are_waiting_for_100_continue:
        await guest.send(h11.InformationalResponse(status_code=100, headers=[]))
    await guest.pass_body(server)
    while not isinstance(reply := await server.event(), h11.Response):
        if not isinstance(reply, h11.InformationalResponse):
            raise trio.BrokenResourceError
    headers = _forwarded(reply.headers.raw_items())
    await guest.send(h11.Response(status_code=reply.status_code, headers=headers, reason=reply.reason))
    await server.pass_body(guest)


class _Proxy:
    def __init__(self, listed: AllowList, refused: Callable[[str], None] | None) -> None:
        self._listed, self._refused = listed, refused
        self._reported: set[str] = set()

    def _forbid(self, endpoint: str, why: str) -> _Refusal:
        if self._refused and endpoint not in self._reported and len(self._reported) < MAX_REPORTED:
            self._reported.add(endpoint)
            self._refused(endpoint)
        return _Refusal(HTTPStatus.FORBIDDEN, f"{why}; ask the operator to list it")

    async def _open(self, endpoint: str) -> trio.SocketStream:
        try:
            host, port = split_endpoint(endpoint)
        except ValueError as error:
            raise _Refusal(HTTPStatus.BAD_REQUEST, f"the destination {error}") from None
        # Before any lookup: a name is itself a way to carry data out.
        if not self._listed.covers(host, port):
            raise self._forbid(endpoint, f"{endpoint} is not on this sandbox's egress list")
        try:
            with trio.fail_after(OPENING_SECONDS):
                return await dial(host, port, self._listed)
        except PrivateAddress as error:
            raise self._forbid(endpoint, str(error)) from None
        except trio.TooSlowError:
            raise _Refusal(HTTPStatus.GATEWAY_TIMEOUT, f"{endpoint} did not answer") from None
        except OSError:
            raise _Refusal(HTTPStatus.BAD_GATEWAY, f"{endpoint} is unknown or does not listen") from None

    async def _exchange(self, guest: _Peer, idle: trio.CancelScope) -> None:
        try:
            with trio.fail_after(OPENING_SECONDS):
                request = await guest.event()
        except (trio.TooSlowError, h11.RemoteProtocolError):
            raise _Refusal(HTTPStatus.BAD_REQUEST, "the request is malformed, too large or late") from None
        if not isinstance(request, h11.Request):
            return
        endpoint, host, path = _destination(request)
        async with await self._open(endpoint) as stream:
            server = _Peer(stream, h11.Connection(h11.CLIENT, MAX_HEAD_BYTES), idle)
            if request.method == b"CONNECT":
                await guest.event()
                await _tunnel(guest, server)
                return
            try:
                await _forward(guest, server, request, host, path)
            except _GONE:
                raise _Refusal(HTTPStatus.BAD_GATEWAY, f"the exchange with {endpoint} broke off") from None

    async def attend(self, stream: trio.SocketStream, slots: trio.Semaphore) -> None:
        try:
            with suppress(*_GONE), trio.move_on_after(IDLE_SECONDS) as idle:
                guest = _Peer(stream, h11.Connection(h11.SERVER, MAX_HEAD_BYTES), idle)
                try:
                    await self._exchange(guest, idle)
                except _Refusal as refusal:
                    # h11 raises if a reply has begun, and the guest then sees that one cut short.
                    await _refuse(guest, refusal)
                await stream.send_eof()
                with trio.move_on_after(LINGER_SECONDS):
                    while await stream.receive_some(CHUNK):
                        pass
        finally:
            stream.socket.close()
            slots.release()


async def _refuse(guest: _Peer, refusal: _Refusal) -> None:
    why = f"Pinfold egress: {refusal}".encode()
    body = why + b"\n"
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
    # In the status line too, since that is all that most clients show of a failed CONNECT.
    await guest.send(h11.Response(status_code=refusal.status, headers=headers, reason=why))
    await guest.send(h11.Data(data=body))


async def serve_proxy(
    listener: trio.SocketListener, listed: AllowList, refused: Callable[[str], None] | None = None
) -> None:
    """Serve until cancelled or the listener closes. `refused` hears of each forbidden endpoint once."""
    proxy, slots = _Proxy(listed, refused), trio.Semaphore(MAX_CONNECTIONS)
    async with listener, trio.open_nursery() as nursery:
        while True:
            await slots.acquire()
            try:
                stream = await listener.accept()
            except trio.ClosedResourceError:
                nursery.cancel_scope.cancel()
                return
            except OSError:
                # Out of descriptors or memory for now; the guest's connection keeps its place.
                slots.release()
                await trio.sleep(ACCEPT_PAUSE_SECONDS)
            else:
                nursery.start_soon(proxy.attend, stream, slots)


def proxy_environment(listener: trio.SocketListener) -> dict[str, str]:
    """What points a guest's programs at the door. Add NO_PROXY if it must reach other doors directly."""
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    return dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), url)
