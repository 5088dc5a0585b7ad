import json

import pytest

from pinfold.protocols.acp.framing import MAX_VALUES
from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway.dialects import (
    ENDPOINTS,
    Terms,
    admit_path,
    error_document,
    provider_headers,
    rewrite,
)
from pinfold.protocols.problems import Problem

CHAT = ENDPOINTS["/v1/chat/completions"]


def rewritten(request, endpoint=CHAT):
    return rewrite(endpoint, json.dumps(request).encode(), "admitted", 1000)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/v1/files", 404),
        ("GET", "/v1/models", 404),
        ("POST", "/v1/responses/../files", 404),
        ("POST", "/v1/responses/resp_1/cancel", 404),
        ("POST", "/v1/responses/", 404),
        ("POST", "/v1/chat/completions", 403),
        ("POST", "/v1/messages/count_tokens", 403),
        ("GET", "/v1/responses", 405),
    ],
)
def test_only_a_post_to_a_declared_dialects_exact_path_passes(method, path, status):
    declared = [Dialect.OPENAI_RESPONSES]
    assert admit_path("POST", "/v1/responses/compact", declared).billed
    with pytest.raises(Problem) as refused:
        admit_path(method, path, declared)
    assert refused.value.status == status


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_body_that_would_take_many_times_its_size_in_memory_is_refused(encoding):
    body = '{"\u2200":[' + "{}," * MAX_VALUES + "0]}"
    with pytest.raises(Problem, match=r"JSON values|in UTF-8"):
        rewrite(CHAT, body.encode(encoding), "admitted", 1000)


def test_no_spelling_of_the_model_survives():
    body = (
        b'{"model":"a","input":"\\ud83d \xc3\xa9","model":"b","Model":"c","models":["d"],"x":{"model":"e"}}'
    )
    call = rewrite(ENDPOINTS["/v1/responses"], body, "admitted", 1000)
    assert json.loads(call.body) == {"input": "\ud83d é", "x": {"model": "e"}, "model": "admitted"}


@pytest.mark.parametrize("options", [None, "nonsense", {"include_usage": False}])
def test_a_chat_stream_always_reports_usage(options):
    sent = json.loads(rewritten({"stream": True, "stream_options": options}).body)
    assert sent["stream_options"] == {"include_usage": True}
    assert "stream_options" not in json.loads(rewritten({}).body)


@pytest.mark.parametrize(
    ("request_", "ceiling"),
    [
        ({}, 1000),
        ({"max_tokens": -1}, 1000),
        ({"max_output_tokens": 1}, 1000),
        ({"max_tokens": "7"}, 1000),
        ({"max_tokens": 7, "max_completion_tokens": 50}, 50),
        ({"max_tokens": 7, "n": 3}, 21),
    ],
)
def test_a_call_reserves_the_most_that_it_may_write(request_, ceiling):
    assert rewritten(request_).output_ceiling == ceiling


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b'{"a":NaN}', b'{"a":1e999}', b"[" * 100_000, b'{"background":true}']
)
def test_a_body_that_cannot_be_governed_is_refused(body):
    with pytest.raises(Problem) as refused:
        rewrite(CHAT, body, "admitted", 1000)
    assert refused.value.status == 400


def test_only_listed_headers_go_to_the_provider():
    got = {"authorization": "Bearer own", "openai-project": "p", "anthropic-beta": "b", "accept": "\xe9"}
    sent = provider_headers(Dialect.ANTHROPIC_MESSAGES, got, "key")
    assert sent.keys() == {"anthropic-beta", "content-type", "accept-encoding", "x-api-key"}
    assert provider_headers(Dialect.OPENAI_CHAT, got, "key")["authorization"] == "Bearer key"
    assert "authorization" not in provider_headers(Dialect.OPENAI_CHAT, got, None)


def test_a_refusal_takes_the_form_of_the_dialect_that_was_asked_for():
    problem = Problem(402, "budget_exhausted", "Spent.")
    assert error_document("/v1/responses", problem) == {
        "error": {
            "message": "Spent.",
            "type": "insufficient_quota",
            "param": None,
            "code": "budget_exhausted",
        }
    }
    assert error_document("/v1/messages", problem) == {
        "type": "error",
        "error": {"type": "billing_error", "message": "Spent.", "code": "budget_exhausted"},
    }


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        lambda data: {"type": "input_audio", "input_audio": {"format": "wav", "data": data}},
        lambda data: {"type": "input_file", "file_data": data},
    ],
)
def test_an_attachment_is_not_estimated_as_text(part):
    content = [part("A" * 8_000_000), {"type": "text", "text": "word" * 10}]
    assert rewritten({"messages": [{"role": "user", "content": content}]}).input_estimate == 1610


@pytest.mark.parametrize(
    "part",
    [
        lambda text: {"type": "text", "text": f"data:{text}"},
        lambda text: {"type": "document", "source": {"type": "text", "data": text}},
        lambda text: {"type": "tool_use", "input": {"file_data": text}},
        lambda text: {"type": "tool_use", "input": {text: 1}},
    ],
)
def test_text_is_estimated_in_full_wherever_it_stands(part):
    assert rewritten({"messages": [{"content": [part("A" * 40_000)]}]}).input_estimate >= 10_000


@pytest.mark.parametrize(
    ("path", "asked", "sent"),
    [
        ("/v1/chat/completions", {"max_completion_tokens": 64_000}, {"max_completion_tokens": 8000}),
        ("/v1/responses", {"max_output_tokens": 64_000}, {"max_output_tokens": 8000}),
        ("/v1/messages", {"max_tokens": 100}, {"max_tokens": 100}),
        (
            "/v1/messages",
            {"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": 31_999}},
            {"max_tokens": 8000, "thinking": {"type": "enabled", "budget_tokens": 4000}},
        ),
    ],
)
def test_a_route_lowers_an_output_limit_to_its_cap(path, asked, sent):
    call = rewrite(ENDPOINTS[path], json.dumps(asked).encode(), "admitted", 1000, Terms(output_cap=8000))
    assert json.loads(call.body) == sent | {"model": "admitted"}
    assert call.output_ceiling <= 8000


def test_a_limit_that_is_written_as_text_is_capped_too():
    call = rewrite(
        ENDPOINTS["/v1/messages"], b'{"max_tokens": "99999"}', "admitted", 1000, Terms(output_cap=8000)
    )
    assert json.loads(call.body)["max_tokens"] == 8000
