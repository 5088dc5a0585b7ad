import socket
from functools import partial

import httpx
import pytest
import trio

from pinfold.isolation.net.dialer import PrivateAddress, dial
from pinfold.isolation.net.transport import CheckedTransport
from pinfold.protocols.addresses import AllowList


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1"])
async def test_an_unlisted_private_address_is_never_connected_to(listener, host):
    port = listener.getsockname()[1]
    with pytest.raises(PrivateAddress):
        await dial(host, port, AllowList())
    async with httpx.AsyncClient(transport=CheckedTransport(AllowList()), trust_env=False) as client:
        with pytest.raises(PrivateAddress):
            await client.get(f"http://{host}:{port}/")
    with pytest.raises(BlockingIOError):
        listener.accept()


async def test_the_connection_goes_to_the_address_that_was_checked(listener):
    port = listener.getsockname()[1]
    answers = ["127.0.0.2", "127.0.0.1"]

    class Rebinding:
        async def getaddrinfo(self, host, port, *_):
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (answers.pop(), port))]

    trio.socket.set_custom_hostname_resolver(Rebinding())
    async with await dial("moving.test", port, AllowList([f"127.0.0.1:{port}"])) as stream:
        assert stream.socket.getpeername() == ("127.0.0.1", port)
    assert answers == ["127.0.0.2"]


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"not http\r\n\r\n", httpx.RemoteProtocolError),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", httpx.RemoteProtocolError),
        (None, httpx.ReadTimeout),
    ],
)
async def test_a_servers_fault_is_raised_as_httpx_would(nursery, reply, error):
    async def answer(stream):
        await stream.receive_some()
        await (stream.send_all(reply) if reply else trio.sleep_forever())

    (server,) = await nursery.start(partial(trio.serve_tcp, answer, 0, host="127.0.0.1"))
    endpoint = f"127.0.0.1:{server.socket.getsockname()[1]}"
    async with httpx.AsyncClient(
        transport=CheckedTransport(AllowList([endpoint])), trust_env=False
    ) as client:
        with pytest.raises(error):
            await client.get(f"http://{endpoint}/", timeout=httpx.Timeout(60, read=60 if reply else 0.1))
