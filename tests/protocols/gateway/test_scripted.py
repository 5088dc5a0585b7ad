import json

import pytest

from pinfold.protocols.gateway.dialects import ENDPOINTS, rewrite
from pinfold.protocols.gateway.replies import scripted_reply
from pinfold.protocols.gateway.scripted import ToolUse, decide, order
from pinfold.protocols.gateway.usage import Meter

ORDER = order("probe", {"word": "a}b"})
ASKED = {"role": "user", "content": [{"type": "text", "text": ORDER}]}
#: The conversation's key, the tools offered, and a call with its result.
SHAPES = {
    "/v1/chat/completions": (
        "messages",
        [{"type": "function", "function": {"name": "control_probe"}}],
        [{"role": "assistant", "tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "done"}],
    ),
    "/v1/responses": (
        "input",
        [{"type": "function", "name": "control_probe"}],
        [{"type": "function_call"}, {"type": "function_call_output", "output": "done"}],
    ),
    "/v1/messages": (
        "messages",
        [{"name": "control_probe"}],
        [
            {"role": "assistant", "content": [{"type": "tool_use"}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [{"text": "done"}]}]},
        ],
    ),
}


@pytest.mark.parametrize("path", SHAPES)
def test_an_order_is_obeyed_once_and_its_result_is_quoted(path):
    key, tools, called = SHAPES[path]
    answered = [{"role": "assistant", "content": "ok"}, {"role": "user", "content": "Hello"}]
    assert decide({key: [ASKED], "tools": tools}) == ToolUse("control_probe", {"word": "a}b"})
    assert decide({key: [ASKED]}) == "I was offered no tool named probe."
    assert decide({key: [ASKED, *called], "tools": tools}) == "The tool returned: done"
    assert decide({key: [ASKED, *called, *answered], "tools": tools}) == "You said: Hello"


def test_a_tool_in_a_namespace_is_called_by_both_names():
    tools = [{"type": "namespace", "name": "mcp__control", "tools": [{"name": "probe"}]}]
    assert decide({"input": ORDER, "tools": tools}).namespace == "mcp__control"


@pytest.mark.parametrize("path", SHAPES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("conversation", [[ASKED], "Hello", [7, {"content": 7}], None])
def test_every_reply_reports_its_usage(path, stream, conversation):
    key, tools, _ = SHAPES[path]
    body = json.dumps({key: conversation, "tools": tools, "stream": stream}).encode()
    call = rewrite(ENDPOINTS[path], body, "scripted", 100)
    content_type, chunks = scripted_reply(call.endpoint, call.body, "1")
    assert content_type == ("text/event-stream" if stream else "application/json")
    meter = Meter(call)
    if stream:
        meter.expect_events()
    meter.feed(b"".join(chunks))
    assert not meter.tokens().estimated


QUERY = {"properties": {"query": {"type": "string"}, "max_results": {"default": 5}}}
#: A search as real agents offer it, and its call with the result.
SEARCHES = {
    "/v1/chat/completions": (
        {"type": "function", "function": {"name": "search_tools", "parameters": QUERY}},
        [
            {"role": "assistant", "tool_calls": [{"function": {"name": "search_tools"}}]},
            {"role": "tool", "content": "Loaded."},
        ],
    ),
    "/v1/responses": (
        {"type": "tool_search", "execution": "client"},
        [{"type": "tool_search_call"}, {"type": "tool_search_output", "tools": []}],
    ),
    "/v1/messages": (
        {"name": "ToolSearch", "input_schema": QUERY},
        [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "ToolSearch"}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "tool_reference"}]}]},
        ],
    ),
}


@pytest.mark.parametrize("path", SHAPES)
def test_a_deferred_tool_is_searched_for_once_and_then_called(path):
    (key, tools, called), (search, searched) = SHAPES[path], SEARCHES[path]
    assert decide({key: [ASKED], "tools": [search]}).arguments["query"] == "probe"
    assert decide({key: [ASKED, *searched], "tools": [search]}) == "I was offered no tool named probe."
    assert decide({key: [ASKED, *searched], "tools": [search, *tools]}).name == "control_probe"
    assert decide({key: [ASKED, *searched, *called], "tools": [search, *tools]}) == "The tool returned: done"


def first_output(request):
    body = json.dumps(request | {"model": "scripted"}).encode()
    return json.loads(scripted_reply(ENDPOINTS["/v1/responses"], body, "1")[1][0])["output"][0]


def test_the_responses_api_has_its_own_kind_of_search_whose_result_holds_the_tool():
    search = SEARCHES["/v1/responses"][0]
    call = first_output({"input": [ASKED], "tools": [search]})
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "probe"})
    found = {"type": "tool_search_output", "tools": [{"type": "function", "name": "probe"}]}
    assert first_output({"input": [ASKED, call, found], "tools": [search]})["name"] == "probe"


def test_a_tool_that_only_a_script_can_reach_is_called_from_one():
    runner = {"type": "custom", "name": "exec", "description": "To find one, filter `ALL_TOOLS`."}
    offered = [{"type": "additional_tools", "tools": [runner]}, ASKED]
    call = first_output({"input": offered})
    assert (call["type"], call["name"]) == ("custom_tool_call", "exec")
    assert 'endsWith("probe")).name]({"word": "a}b"})' in call["input"]
    result = {"type": "custom_tool_call_output", "output": [{"text": "done"}]}
    assert decide({"input": [*offered, call, result]}) == "The tool returned: done"
