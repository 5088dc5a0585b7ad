"""What the operator's proxy is asked. This one connects to nothing, so no address here is ever reached."""

import socket
from functools import partial

import httpx
import pytest
import trio

from pinfold.isolation.net.dialer import PrivateAddress, dial
from pinfold.isolation.net.proxy import serve_proxy
from pinfold.isolation.net.transport import CheckedTransport
from pinfold.isolation.net.upstream import ProxyError, proxy_failure_reason
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.proxies import parse_proxy
from tests.isolation.net.test_proxy import connect, exchange

PUBLIC, LOGIN = "93.184.215.14", "dTpzM2NyZXQ="


class Names:
    async def getaddrinfo(self, host, port, *_):
        if not (address := {"www.open.test": PUBLIC, "inner.open.test": "127.0.0.1"}.get(host.decode())):
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))]


class Company:
    """Its refusals quote the request, as Squid's do."""

    def __init__(self):
        self.asked, self.status, self.content_type = [], 200, "text/html"

    async def __call__(self, stream):
        head = (await stream.receive_some()).decode()
        assert f"Proxy-Authorization: Basic {LOGIN}" in head
        self.asked.append(head.partition(" HTTP/")[0])
        body = "hello" if self.status == 200 or "json" in self.content_type else head
        headers = f"Content-Type: {self.content_type}\r\nContent-Length: {len(body)}"
        await stream.send_all(f"HTTP/1.1 {self.status} Said\r\n{headers}\r\n\r\n{body}".encode())
        if "/late" in head:
            await stream.receive_some()  # It closes just as another request comes.


@pytest.fixture
async def company(nursery, monkeypatch):
    def only_loopback(host, port, opener=trio.open_tcp_stream, **options):
        assert host == "127.0.0.1"
        return opener(host, port, **options)

    monkeypatch.setattr(trio, "open_tcp_stream", only_loopback)
    handler = Company()
    (listener,) = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
    handler.url = f"http://u:s3cret@127.0.0.1:{listener.socket.getsockname()[1]}"
    handler.proxy = parse_proxy(handler.url)
    trio.socket.set_custom_hostname_resolver(Names())
    return handler


@pytest.fixture
async def guest(nursery, company):
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    listed = AllowList(["*.open.test:80", "listed.test:80"])
    nursery.start_soon(serve_proxy, listener, listed, None, lambda: company.proxy)
    return partial(exchange, listener)


async def get(proxy, url):
    transport = CheckedTransport(AllowList(["listed.test:80", "listed.test:443"]), proxy=proxy)
    async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=60) as client:
        return await client.get(url)


async def test_it_is_given_the_checked_address_and_a_name_only_if_that_is_listed_exactly(company):
    listed = AllowList(["*.open.test:22", "listed.test:22"])
    for host in ("www.open.test", "Listed.test."):
        async with await dial(host, 22, listed, company.proxy) as stream:
            assert await stream.receive_some() == b"hello"  # The server may speak first.
    with pytest.raises(PrivateAddress):
        await dial("inner.open.test", 22, listed, company.proxy)
    with pytest.raises(ProxyError, match=r"lists exactly unknown\.open\.test:22"):
        await dial("unknown.open.test", 22, listed, company.proxy)
    assert company.asked == [f"CONNECT {PUBLIC}:22", "CONNECT listed.test:22"]


async def test_the_daemons_requests_follow_the_same_rule(company):
    assert (await get(company.proxy, "http://listed.test/a?b")).text == "hello"
    company.status = 403
    for url in ("https://listed.test/", "https://www.open.test/", "http://www.open.test/"):
        with pytest.raises(httpx.ConnectError) as refusal:
            await get(company.proxy, url)
        assert "proxy answered HTTP 403" in proxy_failure_reason(refusal.value)
    with pytest.raises(PrivateAddress):
        await get(company.proxy, "http://inner.open.test/")
    tunnels = ["CONNECT listed.test:443", f"CONNECT {PUBLIC}:443", f"CONNECT {PUBLIC}:80"]
    assert company.asked == ["GET http://listed.test/a?b", *tunnels]


async def test_no_request_is_lost_to_a_proxy_that_closes_without_saying_so(company):
    transport = CheckedTransport(AllowList(["listed.test:80"]), proxy=company.proxy)
    async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
        assert [(await client.post("http://listed.test/late")).text for _ in range(2)] == ["hello"] * 2


async def test_a_guests_requests_follow_the_same_rule(company, guest):
    company.status = 403
    for line in ("GET http://listed.test/a", "GET http://www.open.test/", "TRACE http://listed.test/"):
        await guest(f"{line} HTTP/1.1\r\nHost: inner.open.test\r\n\r\n")
    for endpoint in ("inner.open.test:80", "unlisted.test:80"):
        assert (await guest(connect(endpoint))).startswith("HTTP/1.1 403 Pinfold egress")
    assert company.asked == ["GET http://listed.test/a", f"CONNECT {PUBLIC}:80", "CONNECT listed.test:80"]


@pytest.mark.parametrize("status", [403, 407, 503])
async def test_a_refusal_that_quotes_the_login_reaches_no_guest_and_no_log(company, guest, caplog, status):
    company.status = status
    plain = await guest("GET http://listed.test/ HTTP/1.1\r\nHost: a\r\n\r\n")
    tunnel = await guest(connect("listed.test:80"))
    assert (plain.split()[1], tunnel.split()[1]) == ("502" if status == 407 else str(status), "502")
    try:
        own = (await get(company.proxy, "http://listed.test/")).text
    except httpx.ConnectError as error:
        own = str(error)
    assert ("user and password" in own and "user and password" in caplog.text) == (status == 407)
    assert LOGIN not in plain + tunnel + own + caplog.text


async def test_an_apis_own_error_is_passed_on(company):
    company.status, company.content_type = 400, "application/json"
    assert (await get(company.proxy, "http://listed.test/")).text == "hello"


async def test_an_exempt_host_is_dialled_directly_and_is_still_checked(company):
    proxy = parse_proxy(company.url, ("open.test",))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with pytest.raises(PrivateAddress):
            await dial("inner.open.test", port, AllowList(), proxy)
        async with await dial(
            "inner.open.test", port, AllowList([f"inner.open.test:{port}"]), proxy
        ) as stream:
            assert stream.socket.getpeername() == ("127.0.0.1", port)
    assert company.asked == []


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_that_is_down_is_named_as_the_cause(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(httpx.ConnectError, match="proxy cannot be reached"):
            await get(parse_proxy(f"http://127.0.0.1:{closed.getsockname()[1]}"), f"{scheme}://listed.test/")
