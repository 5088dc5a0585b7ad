import os
from functools import partial

import httpx
import pytest
import trio

from pinfold.isolation.net import trust
from pinfold.isolation.net.transport import CheckedTransport
from pinfold.protocols.addresses import AllowList
from tests.support.git_host import certify


@pytest.fixture
async def get(nursery, tmp_path):
    """Asks a server whose certificate is `server.pem`, and gives the status."""

    async def answer(stream):
        try:
            await stream.receive_some()
            await stream.send_all(b"HTTP/1.1 204 No Content\r\n\r\n")
        except trio.BrokenResourceError:
            pass

    serve = partial(trio.serve_ssl_over_tcp, host="127.0.0.1", https_compatible=True)
    (listener,) = await nursery.start(serve, answer, 0, certify(tmp_path / "server.pem"))
    endpoint = f"127.0.0.1:{listener.transport_listener.socket.getsockname()[1]}"

    async def get(context):
        transport = CheckedTransport(AllowList([endpoint]), context)
        async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=60) as client:
            return (await client.get(f"https://{endpoint}/")).status_code

    return get


async def test_an_unknown_authority_is_refused_with_the_reason(get):
    with pytest.raises(httpx.ConnectError) as refusal:
        await get(trust.host_context())
    assert "signed certificate" in trust.tls_failure_reason(refusal.value)


async def test_a_bundle_is_read_again_when_it_changes(get, tmp_path):
    certify(bundle := tmp_path / "bundle.pem")
    os.utime(bundle, (0, 0))
    with pytest.raises(httpx.ConnectError):
        await get(trust.bundle_context(bundle))
    bundle.write_bytes((tmp_path / "server.pem").read_bytes())
    assert await get(trust.bundle_context(bundle)) == 204


def test_the_operators_bundle_comes_first_then_the_hosts_then_the_public_one(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(hosts := tmp_path / "host.pem"))
    assert trust.bundle(None) == trust.public_bundle()
    hosts.touch()
    assert trust.bundle(None) == hosts
    assert trust.bundle(tmp_path / "own.pem") == tmp_path / "own.pem"


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-16", "\r\n"), ("utf-8", "\r")])
async def test_a_bundle_is_trusted_however_it_was_saved(get, tmp_path, encoding, line_end):
    (bundle := tmp_path / "bundle.pem").write_text(
        (tmp_path / "server.pem").read_text(), encoding, newline=line_end
    )
    assert await get(trust.bundle_context(bundle)) == 204
