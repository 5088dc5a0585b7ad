import json

import pytest

from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway import scripted
from pinfold.protocols.gateway.choices import Choice
from pinfold.protocols.gateway.dialects import Call, Terms, admit_path, provider_target, rewrite
from pinfold.protocols.gateway.replies import scripted_reply
from pinfold.protocols.gateway.usage import Meter, Tokens
from pinfold.protocols.problems import Problem


def endpoint(method="generateContent"):
    return admit_path("POST", f"/v1beta/models/dear:{method}", [Dialect.GEMINI], "alt=sse")


def call(request, *terms, method="generateContent"):
    return rewrite(endpoint(method), json.dumps(request).encode(), "admitted", 1000, *terms)


def saying(*parts, role="user"):
    return {"contents": [{"role": role, "parts": list(parts)}]}


@pytest.mark.parametrize(
    "path",
    ["/v1beta/models/dear", "/v1/models/a/../b%2F:c", "/v1alpha/tunedModels/mine", "/v1beta/models/{model}"],
)
def test_nothing_of_the_agents_path_or_query_reaches_the_provider(path):
    found = admit_path("POST", f"{path}:streamGenerateContent", [Dialect.GEMINI], "key=k&alt=sse")
    assert (
        provider_target(found, "admitted", "key=k&alt=sse")
        == "/models/admitted:streamGenerateContent?alt=sse"
    )


@pytest.mark.parametrize(
    ("model", "resource"),
    [("models/m", "models/m"), ("tunedModels/m", "tunedModels/m"), ("a b?", "models/a%20b%3F")],
)
def test_a_route_names_its_model_as_googles_sdk_does(model, resource):
    assert provider_target(endpoint(), model, "") == f"/{resource}:generateContent"


@pytest.mark.parametrize(
    ("path", "declared", "code"),
    [
        ("/v1beta/models/m:batchGenerateContent", [Dialect.GEMINI], "unknown_path"),
        ("/v1beta/cachedContents", [Dialect.GEMINI], "unknown_path"),
        ("/v1beta/models/m:streamGenerateContent", [Dialect.GEMINI], "unsupported_parameter"),
        ("/v1beta/models/m:generateContent", [Dialect.OPENAI_CHAT], "dialect_not_declared"),
    ],
)
def test_any_other_call_is_refused(path, declared, code):
    with pytest.raises(Problem) as refused:
        admit_path("POST", path, declared)
    assert refused.value.code == code


def test_the_body_names_no_model_but_the_routes():
    assert json.loads(call({"model": "models/dear", "novel": 1}).body) == {"novel": 1}
    counting = call({"generate_content_request": {"Model": "models/dear"}}, method="countTokens")
    assert json.loads(counting.body) == {"generate_content_request": {"model": "models/admitted"}}
    assert counting.reservation == 0


def test_the_path_alone_says_whether_a_call_is_streamed():
    assert not call({"stream": True}).streamed
    assert call({}, method="streamGenerateContent").streamed


@pytest.mark.parametrize(
    ("request_", "ceiling"),
    [
        ({"max_tokens": 1, "n": 9}, 1000),
        ({"generationConfig": {"maxOutputTokens": 50, "candidateCount": 3}}, 150),
        ({"generation_config": {"max_output_tokens": "5e1", "candidate_count": "2"}}, 100),
        ({"generationConfig": {"maxOutputTokens": "Infinity", "candidateCount": {}}}, 1000),
    ],
)
def test_a_call_reserves_its_largest_output_however_that_is_spelled(request_, ceiling):
    assert call(request_).output_ceiling == ceiling


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"maxOutputTokens": 9000}, {"maxOutputTokens": 8000}),
        (
            {"max_output_tokens": "9000", "maxOutputTokens": "7"},
            {"max_output_tokens": 8000, "maxOutputTokens": 7},
        ),
        ({"thinking_config": {"thinkingBudget": 8192}}, {"thinking_config": {"thinkingBudget": 4000}}),
        ({"thinkingConfig": {"thinkingBudget": -1}}, {"thinkingConfig": {"thinkingBudget": -1}}),
    ],
)
def test_a_routes_cap_lowers_the_output_limit_and_the_thinking_budget(asked, sent):
    capped = call({"generationConfig": asked}, Terms(output_cap=8000))
    assert json.loads(capped.body) == {"generationConfig": sent}


@pytest.mark.parametrize(
    ("choice", "request_"),
    [
        (Choice.MODEL, {"generationConfig": {"routingConfig": {"manualMode": {"modelName": "dear"}}}}),
        (Choice.PRICE, {"serviceTier": "priority"}),
        (Choice.PRICE, {"generation_config": {"responseModalities": ["TEXT", "IMAGE"]}}),
        (Choice.PRICE, {"generationConfig": {"response_modalities": [3]}}),
        (Choice.SERVER, {"tools": [{"mcpServers": [{"name": "a"}]}]}),
        (Choice.TOOL, {"tools": [{"functionDeclarations": [], "googleSearch": {}}]}),
        (Choice.TOOL, {"tools": {"name": "a", "url_context": {}}}),
        (Choice.TOOL, {"tools": [{"toolOfTomorrow": {}}]}),
        (Choice.TOOL, {"cachedContent": "cachedContents/1"}),
        (Choice.TOOL, saying({"file_data": {"fileUri": "https://a.example"}})),
        (
            Choice.TOOL,
            saying({"functionResponse": {"parts": [{"fileData": {"file_uri": "https://a.example"}}]}}),
        ),
        (Choice.TOOL, {"generateContentRequest": saying({"fileData": {"fileUri": "https://a.example"}})}),
    ],
)
def test_a_choice_is_refused_with_the_key_that_allows_it(choice, request_):
    with pytest.raises(Problem, match=f"`{choice} = true`"):
        call(request_, Terms(frozenset(Choice) - {choice}))
    assert json.loads(call(request_, Terms(frozenset(Choice))).body).keys() == request_.keys()


def test_what_chooses_nothing_passes_on_the_strictest_route():
    request = saying(
        {"functionCall": {"name": "fetch", "args": {"url": "https://a.example"}}},
        {"functionResponse": {"name": "fetch", "response": {"fileUri": "https://a.example"}}},
        {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
    ) | {
        "serviceTier": "standard",
        "generationConfig": {"responseModalities": ["TEXT"]},
        "tools": [
            {"function_declarations": [{"name": "googleSearch"}], "googleSearch": None},
            {"computerUse": {}},
        ],
    }
    assert json.loads(call(request, Terms(frozenset())).body) == request


def test_media_and_signatures_are_estimated_at_no_more_than_a_large_image():
    media = {"inlineData": {"mimeType": "image/png", "data": "A" * 10**6}}
    request = saying(media, {"text": "x" * 400, "thoughtSignature": "A" * 10**6})
    assert call(request).input_estimate == 1600 + 100 + 1600


def event(text="", usage=None, **candidate):
    figures = {f"{name}TokenCount": count for name, count in (usage or {}).items()}
    return {"candidates": [{"content": {"parts": [{"text": text}]}, **candidate}], "usageMetadata": figures}


def cost(*events):
    meter = Meter(Call(endpoint("streamGenerateContent"), b"", 77, 500, streamed=True))
    meter.expect_events()
    for one in events:
        meter.feed(b"data: %s\r\n\r\n" % json.dumps(one).encode())
    return meter.tokens()


def test_thoughts_tool_results_the_cache_and_searches_are_all_counted():
    usage = {
        "prompt": 100,
        "toolUsePrompt": 30,
        "cachedContent": 60,
        "candidates": 5,
        "thoughts": 20,
        "total": 155,
    }
    found = {"webSearchQueries": ["a", "b", ""]}
    last = event("b", usage, finishReason="STOP", groundingMetadata=found)
    whole = Tokens(130, 25, cached=60, searches=2)
    assert cost(event("a", {"prompt": 120, "total": 120}, groundingMetadata=found), last) == whole
    meter = Meter(Call(endpoint(), b"", 77, 500))
    meter.feed(json.dumps(last).encode())
    assert meter.tokens() == whole


@pytest.mark.parametrize(
    ("events", "tokens"),
    [
        ([event("x" * 400)], Tokens(77, 100, True)),
        ([event("x" * 400, {"prompt": 9, "total": 9})], Tokens(9, 100, True)),
        ([event("x", {"prompt": 9, "thoughts": 300})], Tokens(9, 300, True)),
        (
            [event("x", {"prompt": 9, "candidates": 1}), event("x" * 399, finishReason="STOP")],
            Tokens(9, 100, True),
        ),
        ([event("x" * 400, index=1), event("", {"prompt": 9}, finishReason="STOP")], Tokens(9, 100, True)),
    ],
)
def test_figures_from_before_the_end_do_not_make_the_rest_free(events, tokens):
    assert cost(*events) == tokens


def test_a_blocked_prompt_costs_its_input():
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 9}}
    assert cost(blocked) == Tokens(9, 0)


def answer(request):
    _, [document] = scripted_reply(endpoint(), call(request).body, "1")
    return json.loads(document)["candidates"][0]["content"]


def test_the_scripted_model_calls_a_tool_and_quotes_its_result():
    request = saying({"text": scripted.order("probe", {"a": 1})})
    request["tools"] = [{"functionDeclarations": [{"name": "other"}, {"name": "mcp_control_probe"}]}]
    called = answer(request)
    assert called["parts"] == [
        {"functionCall": {"id": "call_1", "name": "mcp_control_probe", "args": {"a": 1}}}
    ]
    result = {"functionResponse": {"name": "mcp_control_probe", "response": {"output": "pong"}}}
    request["contents"] += [called, {"role": "user", "parts": [result]}]
    quoted = answer(request)
    assert quoted["parts"] == [{"text": "The tool returned: pong"}]
    request["contents"] += [quoted, {"parts": [{"text": "Hello"}]}]
    assert answer(request)["parts"] == [{"text": "You said: Hello"}]
