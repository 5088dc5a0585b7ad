import json
import logging
import socket
import threading

import httpx
import pytest
import trio

from pinfold.daemon.config.agents import ModelRoute
from pinfold.daemon.services.gateway import model_proxy, usage
from pinfold.daemon.services.gateway.model_proxy import ModelProxy
from pinfold.protocols.acp.pins import SCRIPTED_ROUTE, Dialect
from pinfold.store.gateway import model_calls, usage_since
from tests.support.providers import JSON, SSE, Provider

KEY = "sk-provider-0123456789"
CHAT = "/v1/chat/completions"
PATHS = [CHAT, "/v1/responses", "/v1/messages"]


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture
def route(provider, tmp_path):
    (tmp_path / "key").write_text(f"{KEY}\r\n", encoding="utf-8-sig")
    fields = {"dialects": tuple(Dialect), "base_url": provider.base_url, "api_key_file": tmp_path / "key"}
    return lambda **changes: {"primary": ModelRoute(model="admitted", **fields | changes)}


@pytest.fixture
async def session(gateway, route):
    gateway.start(route())
    return await gateway.open(ModelProxy, route="primary")


def costing(tokens):
    body = json.dumps({"usage": {"prompt_tokens": 1, "completion_tokens": tokens - 1}}).encode()
    return lambda request: (200, JSON, [body])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_goes_out_with_the_routes_model_and_key_and_is_recorded(
    gateway, provider, session, path, stream
):
    body = {"model": "dear", "stream": stream, "messages": [{"role": "user", "content": "Hello"}]}
    reply = await session.http.post(f"{path}?beta=true", json=body, headers={"anthropic-version": "1"})
    [sent] = provider.requests
    assert (sent.target, sent.json["model"]) == (f"{path}?beta=true", "admitted")
    assert sent.headers["anthropic-version"] == "1"
    assert sent.headers["x-api-key" if path == "/v1/messages" else "authorization"].endswith(KEY)
    assert session.caller.token not in str(sent.headers)
    assert "Hello" in reply.text
    [call] = await gateway.recorded(model_calls, session)
    assert (call.status, call.input_tokens, call.output_tokens) == (200, -(-len(sent.body) // 4), 4)
    assert not call.estimated
    assert session.events == [("model.call", call.model_dump(mode="json"))]


@pytest.mark.parametrize("method", ["generateContent", "streamGenerateContent?alt=sse"])
async def test_a_gemini_call_goes_to_the_routes_model_with_its_key_and_is_recorded(
    gateway, provider, session, method
):
    own = {"authorization": "", "x-goog-api-key": session.caller.token, "x-goog-user-project": "theirs"}
    body = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
    reply = await session.http.post(f"/v1beta/models/dear:{method}", json=body, headers=own)
    [sent] = provider.requests
    assert (sent.target, sent.json) == (f"/v1/models/admitted:{method}", body)
    assert [(k, v) for k, v in sent.headers.items() if k.startswith(("x-", "auth"))] == [
        ("x-goog-api-key", KEY)
    ]
    assert "Hello" in reply.text
    assert reply.text.startswith("data: ") == method.startswith("stream")
    [call] = await gateway.recorded(model_calls, session)
    assert (call.later_dialect, call.input_tokens, call.output_tokens) == (
        "gemini",
        -(-len(sent.body) // 4),
        4,
    )
    assert not call.estimated
    assert session.events == [("model.call", call.model_dump(mode="json"))]


async def test_gemini_is_refused_in_googles_form_once_the_budget_is_spent(gateway):
    gateway.start()
    session = await gateway.open(ModelProxy, route=SCRIPTED_ROUTE, token_budget=1)
    assert (await session.http.post("/v1beta/models/m:countTokens", json={})).json() == {"totalTokens": 1}
    assert (await session.http.post("/v1beta/models/m:generateContent", json={})).status_code == 200
    error = (await session.http.post("/v1beta/models/m:generateContent", json={})).json()["error"]
    assert (error["code"], error["status"]) == (402, "FAILED_PRECONDITION")
    assert error["details"][0]["reason"] == "budget_exhausted"
    assert (await session.http.get("/v1beta/models")).json()["error"]["status"] == "NOT_FOUND"


async def test_a_token_opens_only_its_own_sessions_endpoint(gateway, provider, session):
    other = await gateway.open(ModelProxy, route="primary")
    for header in (f"Bearer {other.caller.token}", "Bearer", "Bearer é".encode()):
        refused = await session.http.post("/v1/messages", json={}, headers={"authorization": header})
        assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    assert not provider.requests
    own = {"authorization": "", "x-api-key": session.caller.token}
    assert (await session.http.post("/v1/messages", json={}, headers=own)).status_code == 200


@pytest.mark.parametrize(
    ("pins", "path", "code"),
    [
        ({}, "/v1/files", "unknown_path"),
        ({"model_wires": ("openai-responses",)}, CHAT, "dialect_not_declared"),
        ({}, "/v1/messages", "dialect_not_routed"),
        ({"route": None}, CHAT, "no_model_route"),
        ({"route": "gone"}, CHAT, "unknown_model_route"),
        ({"tenant": "other"}, CHAT, "unknown_model_route"),
    ],
)
async def test_a_refused_call_never_reaches_the_provider(gateway, provider, route, pins, path, code):
    gateway.start(route(dialects=["openai-chat"]))
    session = await gateway.open(ModelProxy, **{"route": "primary"} | pins)
    reply = await session.http.post(path, json={"input": "x" * 3_000_000})
    assert reply.json()["error"]["code"] == code
    assert not provider.requests


async def test_an_event_is_passed_on_before_the_next_is_written(provider, session):
    seen = threading.Event()

    def chunks():
        yield b"data: first\n\n"
        yield b"data: %r\n\n" % seen.wait(30)

    provider.answer = lambda request: (200, SSE, chunks())
    got = b""
    async with session.http.stream("POST", CHAT, json={"stream": True}) as reply:
        async for chunk in reply.aiter_raw():
            got += chunk
            seen.set()
    assert got == b"data: first\n\ndata: True\n\n"


async def test_hanging_up_on_a_stalled_stream_ends_the_call_and_is_not_free(gateway, provider, session):
    over = threading.Event()

    def chunks():
        yield b"data: first\n\n"
        over.wait(30)

    provider.answer = lambda request: (200, SSE, chunks())
    async with session.http.stream("POST", CHAT, json={"stream": True}):
        [begun] = await gateway.recorded(model_calls, session)
    with trio.fail_after(20):
        while not session.events:
            await trio.sleep(0.01)
    over.set()
    [call] = await gateway.recorded(model_calls, session)
    assert begun.input_tokens > 0, "a crash would have left the call on record"
    assert (call.status, call.estimated, call.input_tokens) == (200, True, begun.input_tokens)


async def test_a_stream_that_the_provider_breaks_off_does_not_look_whole(gateway, provider, session):
    provider.answer = lambda request: (200, SSE, [b"data: first\n\n", None])
    with pytest.raises(httpx.RemoteProtocolError):
        await session.http.post(CHAT, json={"stream": True})
    [call] = await gateway.recorded(model_calls, session)
    assert call.output_tokens > 0


@pytest.mark.parametrize(("status", "relayed"), [(200, 200), (429, 429), (401, 400), (307, 400)])
async def test_a_provider_that_quotes_its_key_does_not_pass_it_on(
    gateway, provider, session, caplog, status, relayed
):
    caplog.set_level(logging.INFO)
    headers = {"x-request-id": KEY, "set-cookie": f"a={KEY}", "retry-after": "7", "location": "/v1/messages"}
    halves = [f'{{"error": "{KEY[:9]}'.encode(), f'{KEY[9:]}"}}'.encode()]
    provider.answer = lambda request: (status, JSON | headers, halves)
    await session.http.post(CHAT, json={})
    reply = await session.http.post(CHAT, json={})
    assert reply.status_code == relayed
    assert KEY not in f"{reply.text}{reply.headers.raw}{session.events}{caplog.text}"
    assert reply.headers.get("retry-after") == ("7" if status == relayed else None)
    assert [request.headers["cookie"] for request in provider.requests] == [None, None]
    assert ((await gateway.recorded(model_calls, session))[0].input_tokens > 0) == (status == 200)


async def test_a_key_file_is_read_at_each_call_and_a_bad_one_is_never_quoted(
    provider, session, tmp_path, caplog
):
    (tmp_path / "key").write_text(f"{KEY}\nsecond line")
    reply = await session.http.post(CHAT, json={})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "key_unavailable")
    assert KEY not in reply.text + caplog.text
    (tmp_path / "key").write_text("sk-replacement")
    await session.http.post(CHAT, json={})
    assert provider.requests[0].headers["authorization"] == "Bearer sk-replacement"


async def test_a_provider_that_is_down_or_silent_is_reported(gateway, route):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        gateway.start(route(base_url=f"http://127.0.0.1:{held.getsockname()[1]}/v1", timeout_seconds=0.1))
        session = await gateway.open(ModelProxy, route="primary")
        assert (await session.http.post(CHAT, json={})).status_code == 502
        held.listen()
        assert (await session.http.post(CHAT, json={})).status_code == 504
    assert [call.input_tokens for call in await gateway.recorded(model_calls, session)] == [0, 1]


async def burst(sessions, count):
    statuses = []

    async def call(session):
        statuses.append((await session.http.post(CHAT, json={"max_tokens": 100})).status_code)

    async with trio.open_nursery() as nursery:
        for session in sessions * count:
            nursery.start_soon(call, session)
    return sorted(statuses)


async def test_parallel_calls_stop_at_the_sessions_budget(gateway, provider, route):
    provider.answer = costing(100)
    gateway.start(route(), session_tokens=250)
    greedy = await gateway.open(ModelProxy, route="primary", token_budget=10**6)
    frugal = await gateway.open(ModelProxy, route="primary", token_budget=50)
    assert await burst([greedy], 40) == [200] * 3 + [402] * 37
    assert await burst([frugal], 5) == [200] + [402] * 4


async def test_a_tenants_budget_spans_its_sessions_and_a_restart_but_not_a_period(
    gateway, provider, route, monkeypatch
):
    provider.answer = costing(100)
    config = {"routes": route(tenants=["default", "other"]), "tenants": {"default": 450}}
    gateway.start(**config)
    sessions = [await gateway.open(ModelProxy, route="primary") for _ in range(4)]
    assert await burst(sessions, 5) == [200] * 5 + [402] * 15
    gateway.start(**config)
    later = await gateway.open(ModelProxy, route="primary")
    assert "Tenant 'default' has spent 500 of its 450" in (await later.http.post(CHAT, json={})).text
    assert await burst([await gateway.open(ModelProxy, "other", route="primary")], 6) == [200] * 6
    assert await burst([await gateway.open(ModelProxy, route=SCRIPTED_ROUTE)], 1) == [200]
    monkeypatch.setattr(gateway.ledger, "period_start", lambda: "9999-01-01T00:00:00.000000Z")
    assert await burst([later], 1) == [200]


async def test_a_request_over_the_limit_is_refused_whether_or_not_it_says_its_length(session, monkeypatch):
    async def unannounced():
        yield b" " * 2_000_000

    assert (await session.http.post(CHAT, json={"input": "x" * 1_000_000})).status_code == 200
    monkeypatch.setattr(model_proxy, "MAX_REQUEST_BYTES", 1_000_000)
    for content in (b" " * 2_000_000, unannounced()):
        assert (await session.http.post(CHAT, content=content)).status_code == 413


async def test_a_session_has_a_limited_number_of_calls(session, monkeypatch):
    monkeypatch.setattr(usage, "MAX_CALLS_PER_SESSION", 2)
    assert await burst([session], 3) == [200, 200, 403]


@pytest.mark.parametrize(
    ("request_", "answers"),
    [
        ("not http\r\n\r\n", [b"400"]),
        ("GET / HTTP/1.1\r\nhost: h\r\nx: " + "y" * 70_000, [b"400"]),
        ("HEAD / HTTP/1.1\r\nhost: h\r\nconnection: close\r\n\r\n", [b"401"]),
        (
            "{head}content-length: 2\r\n\r\n{{}}{head}content-length: 1\r\nconnection: close\r\n\r\n[",
            [b"200", b"400"],
        ),
        ("{head}content-encoding: zstd\r\nconnection: close\r\n\r\n", [b"415"]),
    ],
    ids=["garbage", "endless head", "HEAD", "pipelined", "compressed"],
)
async def test_odd_http_is_answered_and_the_server_goes_on(session, request_, answers):
    head = f"POST {CHAT} HTTP/1.1\r\nhost: h\r\nx-api-key: {session.caller.token}\r\n"
    async with await trio.open_tcp_stream("127.0.0.1", session.port) as stream:
        await stream.send_all(request_.format(head=head).encode())
        got = b""
        while got.count(b"HTTP/1.1 ") < len(answers):
            got += (more := await stream.receive_some())
            assert more
    assert [part[:3] for part in got.split(b"HTTP/1.1 ")[1:]] == answers
    assert (await session.http.post(CHAT, json={})).status_code == 200


@pytest.mark.parametrize(
    ("request_", "key"),
    [
        ({"fallbacks": [{"model": "dear"}]}, "allow_other_models"),
        ({"speed": "fast"}, "allow_higher_prices"),
        ({"mcp_servers": [{"url": "https://a.example"}]}, "allow_remote_servers"),
    ],
)
async def test_a_choice_reaches_the_provider_only_once_the_route_allows_it(
    gateway, provider, route, session, request_, key
):
    refused = await session.http.post("/v1/messages", json=request_)
    assert key in refused.json()["error"]["message"]
    assert not provider.requests
    gateway.start(route(**{key: True}))
    allowed = await gateway.open(ModelProxy, route="primary")
    assert (await allowed.http.post("/v1/messages", json=request_)).status_code == 200


async def test_a_route_fits_a_request_to_its_provider(gateway, provider, route):
    gateway.start(route(output_token_cap=4096, omit_stream_options=True))
    session = await gateway.open(ModelProxy, route="primary")
    await session.http.post(CHAT, json={"stream": True, "stream_options": {}, "max_tokens": 32_000})
    assert provider.requests[0].json == {"stream": True, "max_tokens": 4096, "model": "admitted"}


async def test_budgets_count_weighted_tokens_and_still_do_after_a_restart(gateway, provider, route):
    used = {"input_tokens": 10, "cache_read_input_tokens": 1000, "output_tokens": 5}
    provider.answer = lambda request: (200, JSON, [json.dumps({"usage": used}).encode()])
    config = {"routes": route(cached_input_weight=0.1), "tenant_tokens": 200}
    for expected in (200, 200, 402):
        gateway.start(**config)
        session = await gateway.open(ModelProxy, route="primary")
        assert (await session.http.post("/v1/messages", json={})).status_code == expected
    total = await gateway.store.read(lambda db: usage_since(db, "default", ""))
    assert (total.input_tokens, total.cached_input_tokens, total.charged_tokens) == (2020, 2000, 230)


async def test_hanging_up_before_a_whole_reply_is_charged_for_output(gateway, provider, session):
    over = threading.Event()
    provider.answer = lambda request: (over.wait(30), (200, JSON, []))[1]
    with trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: session.http.post(CHAT, json={}))
            while not provider.requests:
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
        while not session.events:
            await trio.sleep(0.01)
    over.set()
    [call] = await gateway.recorded(model_calls, session)
    assert call.output_tokens > 0


@pytest.mark.parametrize("status", [401, 403])
async def test_a_refused_key_is_not_to_be_retried_and_the_user_is_told(provider, session, status):
    provider.answer = lambda request: (status, JSON, [b"{}"])
    reply = await session.http.post(CHAT, json={})
    assert (reply.status_code, reply.headers["x-should-retry"]) == (400, "false")
    assert f"answered HTTP {status}" in dict(session.events)["model.error"]["detail"]


@pytest.mark.parametrize("advice", ["true", "false"])
async def test_the_providers_advice_on_retrying_is_passed_on(provider, session, advice):
    provider.answer = lambda request: (529, JSON | {"x-should-retry": advice}, [b"{}"])
    reply = await session.http.post("/v1/messages", json={})
    assert (reply.status_code, reply.headers["x-should-retry"]) == (529, advice)
    assert "answered HTTP 529" in dict(session.events)["model.error"]["detail"]
