from contextlib import asynccontextmanager
from functools import partial

import httpx
import pytest
import trio
import trio.testing

from pinfold.isolation.net import proxy
from pinfold.isolation.net.http_peer import QUIET_SECONDS
from pinfold.protocols.addresses import AllowList


class Origin:
    """Answers a request with its own bytes, once they end in `END` or the sender stops."""

    def __init__(self):
        self.connections = 0

    async def __call__(self, stream):
        self.connections += 1
        seen = b""
        async for data in stream:
            if b"END" in (seen := seen + data):
                break
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(seen), seen))


@pytest.fixture
async def origin(nursery):
    handler = Origin()
    (listener,) = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
    handler.port = listener.socket.getsockname()[1]
    handler.endpoint = f"127.0.0.1:{handler.port}"
    return handler


@asynccontextmanager
async def proxying(*entries, refused=None):
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(proxy.serve_proxy, listener, AllowList(entries), refused)
        yield listener
        nursery.cancel_scope.cancel()


async def exchange(listener, text):
    async with await trio.testing.open_stream_to_socket_listener(listener) as stream:
        await stream.send_all(text.encode())
        await stream.send_eof()
        return b"".join([data async for data in stream]).decode()


def connect(endpoint):
    return f"CONNECT {endpoint} HTTP/1.1\r\nHost: {endpoint}\r\n\r\n"


class Names(trio.abc.HostnameResolver):
    """Every name is this test's loopback."""

    def __init__(self):
        self.asked = []

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        self.asked.append(host)
        return [(trio.socket.AF_INET, trio.socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


async def test_a_plain_request_reaches_a_listed_host_without_the_proxys_headers(origin):
    async with proxying(origin.endpoint) as listener:
        url = proxy.proxy_environment(listener)["http_proxy"]
        headers = {"Host": "other.test", "Proxy-Authorization": "secret", "X-Kept": "yes"}
        async with httpx.AsyncClient(proxy=url, trust_env=False) as client:
            for _ in range(2):
                body = b"x" * 300_000 + b"END"
                reply = await client.post(f"http://{origin.endpoint}/a?b", content=body, headers=headers)
                assert reply.text.startswith(f"POST /a?b HTTP/1.1\r\nHost: {origin.endpoint}\r\n")
                assert reply.content.endswith(b"\r\n\r\n" + body)
                assert "X-Kept: yes" in reply.text
                assert "secret" not in reply.text


async def test_a_tunnel_keeps_early_bytes_and_passes_a_half_close(origin):
    async with proxying(origin.endpoint) as listener:
        reply = await exchange(listener, connect(origin.endpoint) + "early")
    assert reply.startswith("HTTP/1.1 200 Connected")
    assert reply.endswith("\r\n\r\nearly")


@pytest.mark.parametrize("entries", [(), ("127.0.0.1:1",), ("other.test:{port}",)])
async def test_what_is_not_listed_is_refused_unresolved_and_reported_once(origin, entries):
    trio.socket.set_custom_hostname_resolver(names := Names())
    heard, named = [], f"data.test:{origin.port}"
    async with proxying(
        *(entry.format(port=origin.port) for entry in entries), refused=heard.append
    ) as listener:
        for endpoint in (origin.endpoint, named):
            for request in (connect(endpoint), f"GET http://{endpoint}/ HTTP/1.1\r\nHost: x\r\n\r\n"):
                reply = await exchange(listener, request)
                assert reply.startswith(f"HTTP/1.1 403 Pinfold egress: {endpoint} is not on")
    assert (heard, names.asked, origin.connections) == ([origin.endpoint, named], [], 0)


async def test_a_private_address_needs_its_own_entry_and_a_name_is_resolved_once(origin):
    trio.socket.set_custom_hostname_resolver(names := Names())
    async with proxying(f"*.test:{origin.port}", f"git.test:{origin.port}") as listener:
        assert "is a private address" in await exchange(listener, connect(f"other.test:{origin.port}"))
        assert origin.connections == 0
        assert (await exchange(listener, connect(f"git.test:{origin.port}") + "END")).endswith("END")
    assert names.asked == [b"other.test", b"git.test"]


async def test_a_second_request_cannot_ride_on_an_admitted_connection(origin):
    async with proxying(origin.endpoint) as listener:
        first = f"GET http://{origin.endpoint}/END HTTP/1.1\r\nHost: x\r\n\r\n"
        reply = await exchange(
            listener, first + "GET http://other.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"
        )
    assert "GET /END" in reply
    assert "other.test" not in reply


@pytest.mark.parametrize(
    "request_text",
    [
        "\x16\x03\x01 hello\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: {0}\r\n\r\n",
        "GET http://user@{0}/ HTTP/1.1\r\nHost: x\r\n\r\n",
        "CONNECT 127.0.0.1:99999 HTTP/1.1\r\nHost: x\r\n\r\n",
        "GET http://{0}/ HTTP/1.1\r\nHost: " + "x" * 200_000 + "\r\n\r\n",
    ],
    ids=["tls", "no-url", "userinfo", "port", "huge"],
)
async def test_a_malformed_request_gets_400(origin, request_text):
    async with proxying(origin.endpoint) as listener:
        assert (await exchange(listener, request_text.format(origin.endpoint))).startswith("HTTP/1.1 400")
    assert origin.connections == 0


async def test_a_host_that_does_not_listen_gets_502():
    with trio.socket.socket() as unused:
        await unused.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{unused.getsockname()[1]}"
        async with proxying(endpoint) as listener:
            assert (await exchange(listener, connect(endpoint))).startswith("HTTP/1.1 502")


@pytest.mark.parametrize("tunnel", [False, True])
async def test_a_silent_connection_holds_its_slot_only_until_its_deadline(
    origin, monkeypatch, mock_clock, tunnel
):
    monkeypatch.setattr(proxy, "MAX_CONNECTIONS", 1)
    opened = trio.testing.open_stream_to_socket_listener
    async with (
        proxying(origin.endpoint) as listener,
        await opened(listener) as idle,
        await opened(listener) as late,
    ):
        await idle.send_all(connect(origin.endpoint).encode() if tunnel else b"GET")
        await late.send_all(connect("other.test:1").encode())
        await trio.testing.wait_all_tasks_blocked(0.05)
        mock_clock.autojump_threshold = 0.05
        assert (await late.receive_some()).startswith(b"HTTP/1.1 403")
        assert trio.current_time() >= (QUIET_SECONDS if tunnel else proxy.OPENING_SECONDS)
