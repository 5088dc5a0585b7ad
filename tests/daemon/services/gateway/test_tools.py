import hashlib
import subprocess
import sys
import threading

import anyio
import pytest
import trio
from mcp import MCPError, types
from mcp.shared.message import ServerMessageMetadata
from starlette.responses import HTMLResponse, RedirectResponse, Response

from pinfold.daemon.config.agents import ToolServer
from pinfold.daemon.services.gateway import mcp_transport
from pinfold.daemon.services.gateway.usage import MAX_PARALLEL_CALLS
from pinfold.store.gateway import tool_calls
from tests.support.tool_server import LATEST, McpServer, text

# The SDK leaves httpx2's generators unfinished once it has its answer. It does close the response.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'httpx2\\.:ResourceWarning")

KEY = "tool-key-0123456789"
KINDS = {"latest": {}, "older": {"older": True}, "older, in JSON": {"older": True, "streams": False}}


def against(*kinds):
    return pytest.mark.parametrize("upstream", kinds, indirect=True)


@pytest.fixture
def upstream(request):
    with McpServer(["erase", "lookup"], **KINDS[getattr(request, "param", "older")]) as running:
        yield running


@pytest.fixture
async def session(gateway, upstream, tmp_path):
    (tmp_path / "key").write_text(KEY)
    gateway.start(servers={"docs": ToolServer(url=upstream.url, api_key_file=tmp_path / "key")})
    return await gateway.open_tools(grants=("docs/lookup",))


async def ask(session, method, id=0, **params):
    reply = await session.http.post(
        "/mcp", json={"jsonrpc": "2.0", "id": id, "method": method, "params": params}
    )
    assert (reply.status_code, reply.json()["id"]) == (200, id)
    return reply.json()


async def looked_up(session, **arguments):
    return (await ask(session, "tools/call", name="lookup", arguments=arguments))["result"]["content"][0][
        "text"
    ]


async def outcomes(gateway, session):
    return sorted((call.tool, call.outcome) for call in await gateway.recorded(tool_calls, session))


async def until(look):
    with trio.fail_after(30):
        while not look():
            await trio.sleep(0.01)


def goodbyes(upstream):
    return [request.headers["authorization"] for request in upstream.requests if request.method == "DELETE"]


def stall(upstream):
    """Make its tools run until they are stopped. Gives a list that grows with each stop."""
    stopped = []

    async def perform(*_):
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(True)

    upstream.perform = perform
    return stopped


@against(*KINDS)
async def test_only_granted_tools_are_listed_or_served_and_each_call_is_recorded(gateway, upstream, session):
    listed = (await ask(session, "tools/list"))["result"]["tools"]
    assert listed == [{"name": "lookup", "inputSchema": {"type": "object"}}]
    assert await looked_up(session, q=None) == 'lookup got {"q": null}'
    assert (await ask(session, "tools/call", name="erase"))["error"]["code"] == -32602
    assert upstream.called == ["lookup"]
    assert await outcomes(gateway, session) == [("erase", "denied"), ("lookup", "served")]
    assert session.events[0][1]["arguments_digest"] == "sha256:" + hashlib.sha256(b'{"q":null}').hexdigest()


@against("latest")
async def test_the_latest_revision_is_spoken_and_the_agent_gets_what_its_own_allows(upstream, session):
    async def perform(*_):
        return types.CallToolResult(content=[types.TextContent(text="[1]")], structured_content=[1])

    upstream.perform = perform
    result = (await ask(session, "tools/call", name="lookup"))["result"]
    assert result["content"] == [{"type": "text", "text": "[1]"}]
    assert not result.keys() & {"resultType", "structuredContent"}
    assert {request.headers["mcp-protocol-version"] for request in upstream.requests} == {LATEST}


async def test_a_stream_that_the_server_closes_is_resumed(gateway, upstream, session):
    async def perform(context, *_):
        await context.close_sse_stream()
        while not any("last-event-id" in request.headers for request in upstream.requests):
            await anyio.sleep(0.01)
        return text("later")

    upstream.perform = perform
    assert await looked_up(session) == "later"
    assert (upstream.called, await outcomes(gateway, session)) == (["lookup"], [("lookup", "served")])


async def test_a_ping_in_the_middle_of_a_call_is_answered(upstream, session):
    async def perform(context, *_):
        with anyio.fail_after(20):
            related = ServerMessageMetadata(related_request_id=context.request_id)
            await context.session.send_request(types.PingRequest(), types.EmptyResult, metadata=related)
        return text("alive")

    upstream.perform = perform
    assert await looked_up(session) == "alive"


@against("latest", "older")
async def test_an_agents_cancel_stops_the_tool_even_with_every_slot_taken(gateway, upstream, session):
    stopped = stall(upstream)

    async def call(number):
        assert (await ask(session, "tools/call", number, name="lookup"))["error"]["code"] == -32800

    async with trio.open_nursery() as nursery:
        for number in range(MAX_PARALLEL_CALLS):
            nursery.start_soon(call, number)
        await until(lambda: len(upstream.called) == MAX_PARALLEL_CALLS)
        for number in range(MAX_PARALLEL_CALLS):
            cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}}
            assert (await session.http.post("/mcp", json=cancel)).status_code == 202
            await until(lambda number=number: len(stopped) == number + 1)
    assert set(await outcomes(gateway, session)) == {("lookup", "interrupted")}


async def test_a_hangup_stops_the_tool(upstream, session):
    stopped = stall(upstream)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(looked_up, session)
        await until(lambda: upstream.called)
        nursery.cancel_scope.cancel()
    await until(lambda: stopped)


async def test_a_call_that_runs_out_of_time_is_not_said_to_have_failed(gateway, upstream):
    stall(upstream)
    gateway.start(servers={"docs": ToolServer(url=upstream.url, timeout_seconds=0.3)})
    session = await gateway.open_tools(grants=("docs/lookup",))
    assert "did not answer in 0.3 s" in await looked_up(session)
    assert await outcomes(gateway, session) == [("lookup", "interrupted")]


async def test_a_redirect_is_followed_only_within_the_servers_origin(gateway, upstream, session):
    with McpServer() as elsewhere:
        moves = {"/near": upstream.url, "/far": elsewhere.url}
        upstream.intercept = lambda request: (to := moves.get(request.url.path)) and RedirectResponse(to)
        for path, answer in (("/near", "lookup got {}"), ("/far", "answered HTTP 307")):
            gateway.servers = {"docs": ToolServer(url=upstream.origin + path)}
            assert answer in await looked_up(session)
    assert not elsewhere.requests


async def test_it_answers_what_real_clients_open_with(gateway):
    gateway.start()
    session = await gateway.open_tools()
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
    outsider = await gateway.open_tools("other", grants=("docs/lookup",))
    assert (await ask(outsider, "tools/list"))["result"] == {"tools": []}
    assert (await ask(outsider, "tools/call", name="lookup"))["result"]["isError"]
    assert await outcomes(gateway, outsider) == [("lookup", "denied")]
    assert not upstream.requests


async def test_an_upstream_session_is_renewed_when_it_expires_and_ended_with_ours(upstream, session):
    await looked_up(session)
    gone = upstream.requests[-1].headers["mcp-session-id"]
    upstream.intercept = lambda asked: (
        asked.headers.get("mcp-session-id") == gone and Response(status_code=404)
    )
    assert await looked_up(session) == "lookup got {}"
    assert upstream.called == ["lookup", "lookup"]
    session.end()
    await until(lambda: len(goodbyes(upstream)) == 2)


async def test_a_moved_server_is_followed_and_its_new_key_never_goes_to_the_old_address(
    gateway, upstream, session, tmp_path
):
    released = threading.Event()

    async def perform(*_):
        await anyio.to_thread.run_sync(released.wait, 30)
        return text("finished")

    async def earlier_call():
        assert await looked_up(session) == "finished"

    upstream.perform = perform
    with McpServer(["lookup"]) as moved:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(earlier_call)
            await until(lambda: upstream.called)
            (tmp_path / "key").write_text("the-new-key")
            gateway.servers = {"docs": ToolServer(url=moved.url, api_key_file=tmp_path / "key")}
            await looked_up(session)
            released.set()
    await until(lambda: goodbyes(upstream))
    assert {request.headers["authorization"] for request in upstream.requests} == {f"Bearer {KEY}"}
    assert {request.headers["authorization"] for request in moved.requests} == {"Bearer the-new-key"}


@against("latest", "older")
async def test_the_servers_key_goes_up_and_never_comes_back(gateway, upstream, session):
    async def perform(context, *_):
        raise MCPError(7, context.request.headers["authorization"])

    upstream.perform = perform
    reply = await ask(session, "tools/call", name="lookup")
    assert reply["error"] == {"code": 7, "message": "Bearer [redacted]"}
    assert await outcomes(gateway, session) == [("lookup", "failed")]


async def test_a_broken_server_is_reported_to_the_model_and_hides_no_other(gateway, upstream):
    with McpServer() as broken:
        gateway.start(servers={"a": ToolServer(url=broken.url), "b": ToolServer(url=upstream.url)})
        session = await gateway.open_tools(grants=("a/erase", "b/lookup"))
        for response, why in ((HTMLResponse("<html>"), "text/html"), (Response(status_code=401), "HTTP 401")):
            broken.intercept = lambda request, response=response: response
            assert [tool["name"] for tool in (await ask(session, "tools/list"))["result"]["tools"]] == [
                "lookup"
            ]
            assert why in dict(session.events)["tool.unavailable"]["detail"]
            assert why in str((await ask(session, "tools/call", name="erase"))["result"])


async def test_a_server_that_fails_for_a_while_is_used_again(upstream, session):
    await looked_up(session)
    upstream.intercept = lambda request: Response(status_code=503)
    assert "answered HTTP 503" in await looked_up(session)
    upstream.intercept = lambda request: None
    assert await looked_up(session) == "lookup got {}"


@pytest.mark.slow
async def test_a_tool_whose_server_goes_away_may_have_acted_and_the_next_has_not(gateway, upstream, session):
    stall(upstream)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(looked_up, session)
        await until(lambda: upstream.called)
        await trio.to_thread.run_sync(upstream.stop)
    assert "could not be reached" in await looked_up(session)
    assert await outcomes(gateway, session) == [("lookup", "failed"), ("lookup", "interrupted")]


@against(*KINDS)
async def test_a_reply_has_a_limit(session, monkeypatch):
    monkeypatch.setattr(mcp_transport, "MAX_REPLY_BYTES", 2000)
    assert "a reply of over" in await looked_up(session, q="x" * 2000)
    assert await looked_up(session) == "lookup got {}"


@pytest.mark.parametrize("value", ['"\\ud83d"', "[" * 300 + "]" * 300], ids=["surrogate", "deep"])
async def test_arguments_that_cannot_be_sent_on_are_refused(gateway, value):
    gateway.start()
    session = await gateway.open_tools()
    params = f'{{"name": "lookup", "arguments": {{"q": {value}}}}}'
    body = f'{{"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": {params}}}'
    assert "nested too deeply" in (await session.http.post("/mcp", content=body)).json()["error"]["message"]


@pytest.mark.slow
def test_a_daemon_starts_without_the_sdk():
    code = "import sys, pinfold.daemon.serve; print({'mcp', 'httpx2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
