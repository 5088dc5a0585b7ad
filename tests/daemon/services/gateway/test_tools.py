import hashlib
from contextlib import ExitStack

import pytest

from pinfold.daemon.config.agents import ToolServer
from pinfold.daemon.services.gateway import tool_servers
from pinfold.daemon.services.gateway.tool_proxy import ToolProxy
from pinfold.store.gateway import tool_calls
from tests.support.providers import JSON, McpServer

KEY = "tool-key-0123456789"


@pytest.fixture(params=["json", "sse"])
def upstream(request):
    with McpServer(["erase", "lookup"], streams=request.param == "sse") as running:
        yield running


@pytest.fixture
async def session(gateway, upstream, tmp_path):
    (tmp_path / "key").write_text(KEY)
    gateway.start(servers={"docs": ToolServer(url=upstream.url, api_key_file=tmp_path / "key")})
    return await gateway.open(ToolProxy, grants=("docs/lookup",))


async def ask(session, method, **params):
    reply = await session.http.post(
        "/mcp", json={"jsonrpc": "2.0", "id": 0, "method": method, "params": params}
    )
    assert (reply.status_code, reply.json()["id"]) == (200, 0)
    return reply.json()


async def outcomes(gateway, session):
    return sorted((call.tool, call.outcome) for call in await gateway.recorded(tool_calls, session))


async def test_only_granted_tools_are_listed_or_served_and_each_call_is_recorded(gateway, upstream, session):
    assert [tool["name"] for tool in (await ask(session, "tools/list"))["result"]["tools"]] == ["lookup"]
    served = await ask(session, "tools/call", name="lookup", arguments={"q": 1})
    assert served["result"]["content"][0]["text"] == 'lookup got {"q": 1}'
    assert (await ask(session, "tools/call", name="erase"))["error"]["code"] == -32602
    assert upstream.called == ["lookup"]
    assert await outcomes(gateway, session) == [("erase", "denied"), ("lookup", "served")]
    assert session.events[0][1]["arguments_digest"] == "sha256:" + hashlib.sha256(b'{"q":1}').hexdigest()


async def test_it_answers_what_real_clients_open_with(session):
    hello = (await ask(session, "initialize", protocolVersion="2025-06-18"))["result"]
    assert (hello["protocolVersion"], hello["serverInfo"]["name"]) == ("2025-06-18", "checkfu-control")
    assert (await ask(session, "server/discover"))["error"]["code"] == -32601
    assert (await ask(session, "ping"))["result"] == {}
    told = await session.http.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"})
    assert (told.status_code, told.content) == (202, b"")
    assert (await session.http.get("/mcp")).status_code == 405
    assert (await session.http.post("/mcp", content=b"{")).json()["error"]["code"] == -32700
    assert (
        await session.http.post("/mcp", json={}, headers={"authorization": "Bearer x"})
    ).status_code == 401


async def test_a_grant_is_void_for_a_tenant_that_the_operator_does_not_list(gateway, upstream, session):
    outsider = await gateway.open(ToolProxy, "other", grants=("docs/lookup",))
    assert (await ask(outsider, "tools/list"))["result"] == {"tools": []}
    assert (await ask(outsider, "tools/call", name="lookup"))["result"]["isError"]
    assert await outcomes(gateway, outsider) == [("lookup", "denied")]
    assert not upstream.requests


async def test_an_upstream_session_is_renewed_when_it_expires_and_ended_with_ours(upstream, session):
    await ask(session, "tools/call", name="lookup")
    upstream.sessions.clear()
    assert "isError" not in (await ask(session, "tools/call", name="lookup"))["result"]
    assert (upstream.called, len(upstream.sessions)) == (["lookup", "lookup"], 1)
    await session.proxy.aclose()
    assert not upstream.sessions


async def test_a_running_session_follows_a_server_that_the_operator_has_moved(gateway, upstream, session):
    await ask(session, "tools/call", name="lookup")
    with McpServer(["lookup"]) as moved:
        gateway.servers = {"docs": ToolServer(url=moved.url)}
        await ask(session, "tools/call", name="lookup")
        await session.proxy.aclose()
        assert (upstream.called, moved.called) == (["lookup"], ["lookup"])
        assert len(upstream.sessions) == 1, "its key file may now hold the new server's key"


async def test_the_servers_key_goes_up_and_never_comes_back(gateway, upstream, session):
    upstream.perform = lambda request, *_: {"error": {"code": 7, "message": request.headers["authorization"]}}
    reply = await ask(session, "tools/call", name="lookup")
    assert reply["error"] == {"code": 7, "message": "Bearer [redacted]"}
    assert await outcomes(gateway, session) == [("lookup", "failed")]


async def test_a_broken_server_is_reported_to_the_model_and_hides_no_other(gateway, upstream, monkeypatch):
    with ExitStack() as stack:
        broken = stack.enter_context(McpServer())
        broken.answer = lambda request: (200, JSON, [b"<html>"])
        gateway.start(servers={"a": ToolServer(url=broken.url), "b": ToolServer(url=upstream.url)})
        session = await gateway.open(ToolProxy, grants=("a/erase", "b/lookup"))
        assert [tool["name"] for tool in (await ask(session, "tools/list"))["result"]["tools"]] == ["lookup"]
        assert session.events[0][0] == "tool.unavailable"
        assert "not an MCP reply" in str((await ask(session, "tools/call", name="erase"))["result"])
    monkeypatch.setattr(tool_servers, "MAX_REPLY_BYTES", 1000)
    assert "a reply of over" in str(
        await ask(session, "tools/call", name="lookup", arguments={"q": "x" * 1000})
    )
