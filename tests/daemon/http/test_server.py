"""The server reaches into Hypercorn. Each test here fails if the part that it relies on moves."""

import json
import os
import socket
from contextlib import asynccontextmanager

import h2.connection
import h2.settings
import pytest
import trio
import trio.testing
from hypercorn.events import RawData
from hypercorn.trio.tcp_server import MAX_RECV, TCPServer
from quart import Response
from quart_trio import QuartTrio

from pinfold.daemon.http import width
from pinfold.daemon.http.connection import Connection, body_of, exits_of
from pinfold.daemon.http.server import IDLE_SECONDS, SEND_SECONDS, Server
from pinfold.daemon.http.width import widen

LARGE_DOCUMENT = str(list(range(1_000_000))).encode()


class App(QuartTrio):
    asgi_http_class = Connection

    def __init__(self):
        super().__init__("test")
        self.ended = trio.Event()
        self.go_on = trio.Event()
        self.heard = None

    async def handle_request(self, request):
        exits_of(request).callback(self.ended.set)
        bodies = {"/": b"whole", "/large": b"x" * 32_000_000}
        if request.path == "/listen":
            self.heard = b"".join([piece async for piece in body_of(request)])
            await self.go_on.wait()
        if request.path == "/stay":
            body_of(request).close()
            body_of(request).stay(True)
            await self.go_on.wait()
            self.heard = b"all"
            return Response(b"whole")
        if request.path == "/wide":
            widen(request)
            self.pieces = [piece async for piece in body_of(request)]
            return Response(b"whole")
        if document := {"/document": b'"whole"', "/large-document": LARGE_DOCUMENT}.get(request.path):
            return Response(document, content_type="application/json")
        return Response(bodies.get(request.path) or self._slowly())

    async def _slowly(self):
        yield b"first"
        await self.go_on.wait()
        yield b"whole"


@pytest.fixture
def app():
    return App()


@asynccontextmanager
async def connected(app):
    server, listener = Server(app, None), socket.create_server(("127.0.0.1", 0))
    async with await trio.open_tcp_stream(*listener.getsockname()) as stream, trio.open_nursery() as nursery:
        nursery.start_soon(server.serve, [listener])
        try:
            yield server, stream
        finally:
            listener.close()
            await trio.aclose_forcefully(stream)
            nursery.cancel_scope.cancel()


async def settle():
    await trio.testing.wait_all_tasks_blocked(0.05)


async def read_until(stream, end):
    got = b""
    while end not in got:
        got += (more := await stream.receive_some())
        assert more, got
    await settle()


async def get(stream, path="/", until=b"whole"):
    await stream.send_all(f"GET {path} HTTP/1.1\r\nHost: h\r\n\r\n".encode())
    await read_until(stream, until)


async def test_an_idle_connection_is_closed_by_our_timer_and_not_by_hypercorns(app, mock_clock):
    async with connected(app) as (_, stream):
        for _ in range(3):
            await get(stream)
            mock_clock.jump(IDLE_SECONDS - 1)
            await settle()
        mock_clock.jump(1)
        assert await stream.receive_some() == b""


async def test_a_reply_may_take_as_long_as_it_needs(app, mock_clock):
    async with connected(app) as (_, stream):
        await get(stream, "/slow", until=b"first")
        mock_clock.jump(3600)
        await settle()
        app.go_on.set()
        await read_until(stream, b"whole")


async def test_a_peer_that_stops_reading_is_dropped(app, mock_clock):
    async with connected(app) as (_, stream):
        await get(stream, "/large", until=b"xxx")
        assert not app.ended.is_set()
        mock_clock.jump(SEND_SECONDS)
        await app.ended.wait()


class Http2:
    def __init__(self, stream):
        self.stream, self.state = stream, h2.connection.H2Connection()
        self.state.initiate_connection()

    async def get(self, number, path):
        headers = {":method": "GET", ":path": path, ":scheme": "http", ":authority": "h"}
        self.state.send_headers(number, list(headers.items()), end_stream=True)
        await self.flush()

    async def flush(self):
        await self.stream.send_all(self.state.data_to_send())
        await settle()


@pytest.mark.parametrize("version", [1, 2])
async def test_a_request_that_stays_does_its_work_without_its_peer_and_then_ends(app, version):
    async with connected(app) as (_, stream):
        if version == 1:
            await stream.send_all(b"GET /stay HTTP/1.1\r\nHost: h\r\n\r\n")
            await settle()
        else:
            await Http2(stream).get(1, "/stay")
        await stream.aclose()
        await settle()
        assert not app.ended.is_set()
        app.go_on.set()
        await app.ended.wait()
    assert app.heard == b"all"


async def test_a_connection_is_not_idle_while_a_request_stays(app, mock_clock):
    async with connected(app) as (_, stream):
        await (peer := Http2(stream)).get(1, "/stay")
        peer.state.reset_stream(1)
        await peer.get(3, "/")
        mock_clock.jump(2 * IDLE_SECONDS)
        await settle()
        app.go_on.set()
        await settle()
    assert app.heard == b"all"


async def test_an_http2_peer_that_leaves_before_a_replys_end_ends_its_request(app):
    async with connected(app) as (_, stream):
        (peer := Http2(stream)).state.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 1})
        await peer.get(1, "/")
        assert not app.ended.is_set()
        await stream.aclose()
        await app.ended.wait()


async def test_a_connection_that_broke_with_a_request_in_line_is_closed(app, mock_clock):
    async with connected(app) as (server, stream):
        await stream.send_all(b"GET /large HTTP/1.1\r\nHost: h\r\n\r\n" * 2)
        await read_until(stream, b"xxx")
        await stream.aclose()
        await app.ended.wait()
        await settle()
        mock_clock.jump(IDLE_SECONDS)
        await settle()
        assert not server._streams


async def test_a_peer_that_leaves_ends_its_request(app):
    async with connected(app) as (_, stream):
        await get(stream, "/slow", until=b"first")
        assert not app.ended.is_set()
        await stream.aclose()
        await app.ended.wait()


@pytest.mark.parametrize(
    ("rest", "heard"),
    [
        (b"\r\n", b""),
        (b"Content-Length: 4\r\n\r\nbody", b"body"),
        (b"Transfer-Encoding: chunked\r\n\r\n2\r\nbo\r\n2\r\ndy\r\n0\r\n\r\n", b"body"),
        (b"Content-Length: 4\r\n\r\nbo", None),
        (b"Transfer-Encoding: chunked\r\n\r\n2\r\nbo\r\n", None),
    ],
)
async def test_a_peer_that_leaves_before_the_reply_ends_its_request_and_half_a_body_is_not_whole(
    app, rest, heard
):
    async with connected(app) as (_, stream):
        await stream.send_all(b"POST /listen HTTP/1.1\r\nHost: h\r\n" + rest)
        await settle()
        assert not app.ended.is_set()
        await stream.aclose()
        await app.ended.wait()
    assert app.heard == heard


async def test_a_body_that_nobody_reads_does_not_hold_up_the_next_request(app):
    async with connected(app) as (_, stream):
        pieces = b"1\r\nx\r\n" * 100 + b"0\r\n\r\n"
        await stream.send_all(b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n" + pieces)
        await read_until(stream, b"whole")
        app.ended = trio.Event()
        await get(stream)
        assert app.ended.is_set()


async def test_only_so_many_requests_read_large_pieces_and_each_gives_its_place_back(app, monkeypatch):
    body = os.urandom(8 << 20)
    async with connected(app) as (_, stream):
        for places, is_wide in ((1, True), (0, False), (1, True)):
            monkeypatch.setattr(width, "MAX_WIDE", places)
            await stream.send_all(b"PUT /wide HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % len(body))
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, len(body))
            await stream.send_all(body)
            await read_until(stream, b"whole")
            # The first read began before the request did.
            assert (b"".join(app.pieces) == body, max(map(len, app.pieces[1:])) > MAX_RECV) == (True, is_wide)


@pytest.fixture
def sent(monkeypatch):
    sent, original = [], TCPServer.protocol_send

    async def record(self, event):
        sent.append(event)
        await original(self, event)

    monkeypatch.setattr(TCPServer, "protocol_send", record)
    return sent


async def test_a_document_goes_in_one_write_with_its_head_and_a_head_alone_is_not_held_back(app, monkeypatch):
    written, write = [], os.write
    monkeypatch.setattr(os, "write", lambda fd, data: written.append(bytes(data)) or write(fd, data))
    async with connected(app) as (_, stream):
        await get(stream, "/document")
        await stream.send_all(b"HEAD /document HTTP/1.1\r\nHost: h\r\n\r\n")
        await read_until(stream, b"\r\n\r\n")
    writes = [data.partition(b"\r\n\r\n") for data in written]
    assert [(head[:12], body) for head, _, body in writes] == [
        (b"HTTP/1.1 200", b'"whole"'),
        (b"HTTP/1.1 200", b""),
    ]


async def test_a_document_that_the_socket_does_not_take_at_once_arrives_whole(app):
    async with connected(app) as (_, stream):
        await stream.send_all(b"GET /large-document HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
        received = b"".join([piece async for piece in stream])
    assert received.partition(b"\r\n\r\n")[2] == LARGE_DOCUMENT


async def test_hypercorn_is_spared_empty_sends(app, sent):
    async with connected(app) as (_, stream):
        await get(stream)
    assert RawData(b"whole") in sent
    assert RawData(b"") not in sent


async def test_a_reply_that_ends_during_a_stop_is_the_connections_last(app, mock_clock):
    async with connected(app) as (server, stream), trio.open_nursery() as nursery:
        await get(stream, "/slow", until=b"first")
        nursery.start_soon(server.stop, lambda: None)
        await trio.testing.wait_all_tasks_blocked()
        app.go_on.set()
        await read_until(stream, b"0\r\n\r\n")
        assert await stream.receive_some() == b""
        mock_clock.autojump_threshold = 0


UPGRADE = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
HANDSHAKE = f"{UPGRADE}Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n"


@pytest.mark.parametrize(
    ("sent", "status", "code"),
    [
        (f"GET / HTTP/1.1\r\nHost: h\r\n{HANDSHAKE}\r\n", 400, "upgrade_not_supported"),
        (f"GET / HTTP/1.1\r\nHost: h\r\n{UPGRADE}\r\n", 400, "upgrade_not_supported"),
        ("GET / HTTP/1.1\r\n\r\n", 400, "malformed_request"),
        ("hello\r\n\r\n", 400, "malformed_request"),
        ("GET http://[ HTTP/1.1\r\nHost: h\r\n\r\n", 400, "malformed_request"),
        ("GET ?a HTTP/1.1\r\nHost: h\r\n\r\n", 400, "malformed_request"),
        ("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: x\r\n\r\n", 400, "malformed_request"),
        ("POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: gzip\r\n\r\n", 501, "not_implemented"),
        ("GET / HTTP/1.1\r\nHost: " + "h" * 17_000, 431, "headers_too_large"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_what_never_reaches_the_app_is_refused_with_a_problem_document(app, sent, status, code):
    async with connected(app) as (_, stream):
        await stream.send_all(sent.encode())
        head, _, body = b"".join([piece async for piece in stream]).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status)
    assert b"content-type: application/problem+json" in head
    assert (json.loads(body)["status"], json.loads(body)["code"]) == (status, code)
