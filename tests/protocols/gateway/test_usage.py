import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.gateway.dialects import ENDPOINTS, Call
from pinfold.protocols.gateway.usage import Meter, Tokens, Weights

BILLED = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]


def forms(path, read, written, text):
    """A reply as a document and as events, written from the providers' references."""
    details = {"cached_tokens": 1, "cache_write_tokens": 1}
    if path == "/v1/chat/completions":
        usage = {"prompt_tokens": read, "completion_tokens": written, "prompt_tokens_details": details}
        delta = {"choices": [{"delta": {"content": text}}], "usage": None}
        return {"usage": usage}, [delta, {"choices": [], "usage": usage}]
    if path == "/v1/responses":
        whole = {"usage": {"input_tokens": read, "output_tokens": written, "input_tokens_details": details}}
        return whole, [
            {"type": "response.created", "response": {"usage": None}},
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.incomplete", "response": whole},
        ]
    usage = {"input_tokens": read - 2, "cache_read_input_tokens": 1, "cache_creation_input_tokens": 1}
    return {"type": "message", "usage": usage | {"output_tokens": written}}, [
        {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_delta", "delta": {"text": text}},
        {"type": "message_delta", "usage": {"output_tokens": written // 2}},
        {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": written}},
    ]


def metered(path, *, document=None, events=None, size=10**6):
    meter = Meter(Call(ENDPOINTS[path], b"", input_estimate=77, output_ceiling=500))
    wire = json.dumps(document).encode()
    if events is not None:
        meter.expect_events()
        wire = "".join(f"data: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events).encode()
    for at in range(0, len(wire), size):
        meter.feed(wire[at : at + size])
    return meter.tokens()


KEYS = [
    *("usage", "response", "message", "type", "input_tokens", "output_tokens"),
    *("iterations", "choices", "delta", "output"),
]
texts = st.text() | st.just('\u2028\n\ndata: {"usage":{"prompt_tokens":1,"input_tokens":1}}\n\n')
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(BILLED), st.integers(2, 10**7), st.integers(1, 10**6), texts, st.integers(1, 99))
def test_usage_is_exact_in_every_dialect_however_the_bytes_are_cut(path, read, written, text, size):
    document, events = forms(path, read, written, text)
    exact = Tokens(read, written, cached=1, cache_writes=1)
    assert metered(path, document=document, size=size) == exact
    assert metered(path, events=events, size=size) == exact


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(BILLED), st.lists(values, max_size=3))
def test_no_reply_is_free_or_breaks_the_meter(path, events):
    for tokens in (metered(path, events=events), metered(path, document=events and events[0])):
        assert tokens.total > 0
        assert min(tokens.input, tokens.output) >= 0


@pytest.mark.parametrize(("path", "read"), list(zip(BILLED, [77, 77, 9], strict=True)))
def test_a_stream_that_stops_before_its_usage_is_estimated_up_to_its_ceiling(path, read):
    events = forms(path, 9, 9, "word " * 1000)[1]
    tokens = metered(path, events=events[: 1 if "chat" in path else 2])
    assert (tokens.input, tokens.output, tokens.estimated) == (read, 500, True)


def test_counting_tokens_costs_nothing():
    assert metered("/v1/messages/count_tokens", document={"input_tokens": 5}) == Tokens()


def spent(kind, read, written, **more):
    return {"type": kind, "input_tokens": read, "output_tokens": written, **more}


@pytest.mark.parametrize(
    ("top", "iterations", "total"),
    [
        ((23_000, 1000), [spent("compaction", 180_000, 3500), spent("message", 23_000, 1000)], 207_500),
        ((0, 0), [spent("compaction", 180_000, 3500)], 183_500),
        ((10, 1), [spent("advisor_message", 500, 50, cache_read_input_tokens=7)], 568),
        ((10, 1), [spent("message", 10, 5), spent("fallback_message", 10, 1)], 26),
        ((30, 3), [spent("message", 10, 1), spent("message", 20, 2)], 33),
    ],
)
def test_every_iteration_is_charged_once(top, iterations, total):
    usage = {"input_tokens": top[0], "output_tokens": top[1], "iterations": iterations}
    deltas = [{"type": "message_delta", "usage": usage}] * 2
    for reply in ({"document": {"usage": usage}}, {"events": deltas}):
        tokens = metered("/v1/messages", **reply)
        assert (tokens.total, tokens.estimated) == (total, False)


def test_what_the_providers_tools_used_is_charged():
    reply = {
        "usage": {"input_tokens": 10, "output_tokens": 1},
        "tool_usage": {"image_gen": spent("", 200, 4000), "web_search": {"num_requests": 2}},
        "output": [{"type": "image_generation_call", "svg_usage": spent("", 30, 50)}],
    }
    assert metered("/v1/responses", document=reply) == Tokens(240, 4051, searches=2)
    usage = spent("", 10, 1, server_tool_use={"web_search_requests": 3})
    assert metered("/v1/messages", document={"usage": usage}).charge(Weights(search=100)) == 311


def test_reasoning_that_only_the_total_shows_is_charged():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 915}
    assert metered("/v1/chat/completions", document={"usage": usage}) == Tokens(10, 905)


@pytest.mark.parametrize("path", BILLED)
def test_cached_input_is_a_part_of_the_input_with_a_weight_of_its_own(path):
    tokens = metered(path, document=forms(path, 100, 10, "")[0])
    assert (tokens.charge(Weights()), tokens.charge(Weights(cached=0, cache_write=3))) == (110, 111)


@pytest.mark.parametrize("path", BILLED)
@pytest.mark.parametrize("word", ["a", "word"])
def test_a_stream_is_estimated_from_its_content_alone(path, word):
    delta = forms(path, 9, 9, word)[1][0 if "chat" in path else 1]
    assert metered(path, events=[delta | {"id": "x" * 200, "obfuscation": "y" * 20}] * 400).output == 400


def test_a_document_with_no_usage_is_estimated_from_its_content_alone():
    choice = {"message": {"role": "assistant", "content": "word" * 50}, "finish_reason": "stop"}
    assert metered("/v1/chat/completions", document={"id": "x" * 900, "choices": [choice]}).output == 50


@pytest.mark.parametrize(
    ("streamed", "seconds", "written"), [(False, 2, 100), (False, 60, 500), (True, 2, 0)]
)
def test_a_reply_that_was_to_come_whole_is_estimated_from_the_wait(streamed, seconds, written):
    meter = Meter(Call(ENDPOINTS["/v1/messages"], b"", 77, 500, streamed))
    assert meter.tokens(seconds) == Tokens(77, written, estimated=True)


def test_a_stream_that_is_cancelled_while_the_model_reasons_is_charged_for_its_time():
    meter = Meter(Call(ENDPOINTS["/v1/responses"], b"", 77, output_ceiling=5000, streamed=True))
    meter.expect_events()
    meter.feed(b'data: {"type": "response.created"}\n\n')
    assert [meter.tokens(seconds).output for seconds in (2, 20, 300)] == [0, 1000, 5000]
