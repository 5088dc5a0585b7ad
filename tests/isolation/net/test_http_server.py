"""On a listener and streams that are no sockets. The proxy's and the gateway's tests use real ones."""

import errno
from functools import partial

import pytest
import trio
import trio.testing

from pinfold.isolation.net.http_peer import QUIET_SECONDS
from pinfold.isolation.net.http_server import serve_http
from pinfold.isolation.net.proxy import serve_proxy
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.problems import Problem

POST = b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\nhi"


class Relay(trio.abc.Listener):
    """Accepts whatever it is given: a stream, or an exception to raise."""

    def __init__(self):
        self.arrivals, self._arrived = trio.open_memory_channel(10)
        self.closed = False

    def connect(self):
        guest, ours = trio.testing.memory_stream_pair()
        self.arrivals.send_nowait(ours)
        return guest

    async def accept(self):
        if isinstance(arrival := await self._arrived.receive(), Exception):
            raise arrival
        return arrival

    async def aclose(self):
        self.closed = True


class Breaking(trio.abc.HalfCloseableStream):
    """Once the guest closes, this is gone: everything raises."""

    def __init__(self, stream):
        self._stream = stream

    async def receive_some(self, max_bytes=None):
        return await self._stream.receive_some(max_bytes) or await self.gone()

    async def gone(self, *_):
        raise trio.BrokenResourceError

    send_all = send_eof = wait_send_all_might_not_block = aclose = gone


@pytest.fixture
def relay():
    return Relay()


async def echo(exchange):
    try:
        await exchange.reply(200, (await exchange.body(10)).decode())
    except Problem as problem:
        await exchange.reply(problem.status)


async def finish(guest, request):
    await guest.send_all(request)
    return b"".join([data async for data in guest])


def last(request):
    return request.replace(b"Host: h", b"Host: h\r\nConnection: close")


async def test_a_connection_carries_one_request_after_another(nursery, relay):
    nursery.start_soon(serve_http, relay, echo)
    assert (await finish(relay.connect(), POST + last(POST))).count(b'\r\n\r\n"hi"') == 2


async def test_a_refused_body_is_passed_over_for_the_next_request(nursery, relay):
    nursery.start_soon(serve_http, relay, echo)
    large = POST.replace(b": 2", b": 100002") + b"x" * 100_000
    replies = await finish(relay.connect(), large + last(POST))
    assert replies.startswith(b"HTTP/1.1 413")
    assert replies.endswith(b'"hi"')


async def test_a_stream_that_breaks_cancels_its_handler_and_frees_its_slot(nursery, relay, caplog):
    started = trio.Event()

    async def stall_once(exchange):
        if started.is_set():
            return await echo(exchange)
        await exchange.body(10)
        started.set()
        await trio.sleep_forever()

    nursery.start_soon(partial(serve_http, relay, stall_once, max_connections=1))
    guest, ours = trio.testing.memory_stream_pair()
    relay.arrivals.send_nowait(Breaking(ours))
    await guest.send_all(POST)
    await started.wait()
    await guest.aclose()
    assert (await finish(relay.connect(), last(POST))).endswith(b'"hi"')
    assert caplog.text == ""


async def test_a_handler_that_fails_is_logged_and_ends_only_its_connection(nursery, relay, caplog):
    async def fail_on_get(exchange):
        if exchange.method == "GET":
            raise RuntimeError("a bug")
        await echo(exchange)

    nursery.start_soon(serve_http, relay, fail_on_get)
    assert await finish(relay.connect(), b"GET / HTTP/1.1\r\nHost: h\r\n\r\n") == b""
    assert "a bug" in caplog.text
    assert (await finish(relay.connect(), last(POST))).endswith(b'"hi"')


async def test_a_late_head_gets_400_and_an_unused_connection_is_only_closed(nursery, relay, autojump_clock):
    nursery.start_soon(partial(serve_http, relay, echo, head_seconds=30))
    assert (await finish(relay.connect(), b"POST / HT")).startswith(b"HTTP/1.1 400")
    assert await finish(relay.connect(), b"") == b""


async def test_accepting_is_tried_again_after_an_os_error(nursery, relay, autojump_clock):
    nursery.start_soon(serve_http, relay, echo)
    relay.arrivals.send_nowait(OSError(errno.EMFILE, "Too many open files"))
    assert (await finish(relay.connect(), last(POST))).endswith(b'"hi"')


@pytest.mark.parametrize("error", [trio.BrokenResourceError, trio.ClosedResourceError, RuntimeError])
async def test_any_other_error_from_accepting_is_raised_and_closes_the_listener(relay, error):
    relay.arrivals.send_nowait(error())
    with pytest.RaisesGroup(error):
        await serve_http(relay, echo)
    assert relay.closed


async def test_a_tunnel_stays_open_while_only_the_far_side_sends(nursery, relay, mock_clock):
    (origin,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    endpoint = f"127.0.0.1:{origin.socket.getsockname()[1]}"
    nursery.start_soon(serve_proxy, relay, AllowList([endpoint]))
    guest = relay.connect()
    await guest.send_all(f"CONNECT {endpoint} HTTP/1.1\r\nHost: h\r\n\r\nearly".encode())
    async with origin, await origin.accept() as far:
        assert (await guest.receive_some()).startswith(b"HTTP/1.1 200")
        assert await far.receive_some() == b"early"
        for _ in range(3):
            mock_clock.jump(QUIET_SECONDS - 1)
            await far.send_all(b"more")
            assert await guest.receive_some() == b"more"
            await trio.testing.wait_all_tasks_blocked()
    assert await guest.receive_some() == b""
