import json

import pytest

from pinfold.protocols.acp.framing import MAX_VALUES
from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway.dialects import (
    ENDPOINTS,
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
