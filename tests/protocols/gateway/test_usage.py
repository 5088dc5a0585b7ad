import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.gateway.dialects import ENDPOINTS, Call
from pinfold.protocols.gateway.usage import Meter, Tokens

BILLED = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]


def forms(path, read, written, text):
    """A reply as a document and as events, written from the providers' references."""
    if path == "/v1/chat/completions":
        usage = {"prompt_tokens": read, "completion_tokens": written, "prompt_tokens_details": {}}
        delta = {"choices": [{"delta": {"content": text}}], "usage": None}
        return {"usage": usage}, [delta, {"choices": [], "usage": usage}]
    if path == "/v1/responses":
        whole = {"usage": {"input_tokens": read, "output_tokens": written}}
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


texts = st.text() | st.just('\u2028\n\ndata: {"usage":{"prompt_tokens":1,"input_tokens":1}}\n\n')
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["usage", "response", "message", "type", "input_tokens", "output_tokens"]), inner
        )
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(BILLED), st.integers(2, 10**7), st.integers(1, 10**6), texts, st.integers(1, 99))
def test_usage_is_exact_in_every_dialect_however_the_bytes_are_cut(path, read, written, text, size):
    document, events = forms(path, read, written, text)
    assert metered(path, document=document, size=size) == Tokens(read, written)
    assert metered(path, events=events, size=size) == Tokens(read, written)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(BILLED), st.lists(values, max_size=3))
def test_no_reply_is_free_or_breaks_the_meter(path, events):
    for tokens in (metered(path, events=events), metered(path, document=events and events[0])):
        assert tokens.total > 0
        assert min(tokens.input, tokens.output) >= 0


@pytest.mark.parametrize(("path", "read"), list(zip(BILLED, [77, 77, 9], strict=True)))
def test_a_stream_that_stops_before_its_usage_is_estimated_up_to_its_ceiling(path, read):
    events = forms(path, 9, 9, "word " * 1000)[1]
    assert metered(path, events=events[: 1 if "chat" in path else 2]) == Tokens(read, 500, estimated=True)


def test_counting_tokens_costs_nothing():
    assert metered("/v1/messages/count_tokens", document={"input_tokens": 5}) == Tokens()
