"""The requests here are spelled as the providers' SDKs spell them."""

import json

import pytest

from pinfold.protocols.gateway.choices import Choice
from pinfold.protocols.gateway.dialects import ENDPOINTS, Terms, rewrite
from pinfold.protocols.problems import Problem

ADVISOR = {"type": "advisor_20260301", "name": "advisor", "model": "dear"}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ADVISOR}}
REMOTE = {"type": "mcp", "server_label": "a", "server_url": "https://a.example/mcp"}
OPEN = {"network_policy": {"type": "allowlist", "allowed_domains": ["a.example"]}}
PICTURE = {"type": "image", "source": {"type": "url", "url": "https://a.example/a.png"}}


def saying(*blocks, key="messages"):
    return {key: [{"role": "user", "content": list(blocks)}]}


CHOICES = {
    Choice.MODEL: [
        {"fallbacks": [{"model": "dear"}]},
        {"fallbacks": "default"},
        {"Fallbacks": [{"model": "dear"}]},
        {"moderation": {"model": "dear"}},
        {"tools": [ADVISOR]},
        saying(ADDITION),
        saying({"type": "compaction", "tool_changes": [ADDITION]}),
        {"tools": [{"type": "image_generation", "model": "dear"}]},
        {"tools": [{"type": "image_generation", "svg": {"model": "dear"}}]},
    ],
    Choice.PRICE: [
        {"speed": "fast"},
        {"speed": "standard", "SPEED": "fast"},
        {"fallbacks": [{"model": "dear", "speed": "fast"}]},
        {"inference_geo": "us"},
        *({"service_tier": tier} for tier in ("priority", "fast", "ultrafast", "scale")),
        {"reasoning": {"mode": "pro"}},
        {"modalities": ["text", "audio"]},
    ],
    Choice.SERVER: [
        {"mcp_servers": [{"type": "url", "name": "a", "url": "https://a.example/mcp"}]},
        {"tools": [{"type": "mcp_toolset", "mcp_server_name": "a"}]},
        {"tools": [REMOTE]},
        {"tools": [{"type": "mcp", "connector_id": "connector_gmail"}]},
        {"tools": [{"type": "mcp", "tunnel_id": "t"}]},
        {"tools": [{"type": "namespace", "tools": [REMOTE]}]},
        {"input": [{"type": "additional_tools", "tools": [REMOTE]}]},
        {"input": [{"type": "tool_search_output", "tools": [REMOTE]}]},
        {"input": [{"type": "configuration_update", "tools": {"add": [REMOTE]}}]},
        {"input": [{"type": "configuration_update", "tools": {"replace": [REMOTE]}}]},
        {"tools": [{"type": "code_interpreter", "container": {"type": "auto", **OPEN}}]},
        {"tools": [{"type": "shell", "environment": {"type": "container_auto", **OPEN}}]},
    ],
    Choice.TOOL: [
        saying({"type": "video_url", "video_url": {"url": "https://a.example/a.mp4"}}),
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"tools": [ADVISOR | {"model": "admitted"}]},
        {"tools": [{"type": "invented_next_year"}]},
        {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
        {"tools": [{"type": "video_read", "execution": "server"}]},
        {"web_search_options": {}},
        {"multi_agent": {"enabled": True}},
        {"prompt": {"id": "pmpt_1"}},
        saying({"type": "tool_result", "content": [PICTURE]}),
        saying({"type": "image_url", "image_url": {"url": "https://a.example/a.png"}}),
        saying({"type": "input_file", "file_url": "https://a.example/a.pdf"}, key="input"),
        saying(PICTURE) | {"type": "tool_use"},
        {"messages": [{"role": "user", "type": "tool_use", "content": [PICTURE]}]},
    ],
}


def sent(request, *terms, path="/v1/messages"):
    return json.loads(rewrite(ENDPOINTS[path], json.dumps(request).encode(), "admitted", 1000, *terms).body)


@pytest.mark.parametrize(("choice", "request_"), [(c, one) for c in CHOICES for one in CHOICES[c]])
def test_a_choice_is_refused_with_the_key_that_allows_it(choice, request_):
    for path in ENDPOINTS:
        with pytest.raises(Problem, match=f"`{choice} = true`") as refused:
            sent(request_, Terms(frozenset(Choice) - {choice}), path=path)
        assert refused.value.status == 400
    assert sent(request_, Terms(frozenset(Choice))) == request_ | {"model": "admitted"}


@pytest.mark.parametrize("request_", CHOICES[Choice.TOOL])
def test_the_providers_tools_pass_unless_the_route_forbids_them(request_):
    assert sent(request_) == request_ | {"model": "admitted"}


@pytest.mark.parametrize(
    "request_",
    [
        {"speed": "standard", "service_tier": "auto", "fallbacks": None, "mcp_servers": [], "novel": 1},
        {"service_tier": "flex", "reasoning": {"effort": "high"}, "multi_agent": {"enabled": False}},
        {"tools": [{"name": "a", "input_schema": {"properties": {"model": {}, "server_url": {}}}}]},
        {"tools": [{"type": kind} for kind in ("function", "bash_20250124", "shell", "tool_search")]},
        {"tools": [{"type": "shell", "environment": {"type": "local"}}, 7, None]},
        saying({"type": "tool_use", "input": {"model": "dear", "url": "https://a.example"}}),
        saying({"content": [{"type": "web_search_result", "url": "https://a.example"}]}),
        saying({"content": {"type": "web_fetch_result", "url": "https://a.example"}}),
        saying({"type": "fallback", "from": {"model": "admitted"}, "to": {"model": "dear"}}),
        saying({"type": "input_image", "image_url": "data:image/png;base64,AAAA"}, key="input"),
    ],
)
def test_what_chooses_nothing_passes_on_the_strictest_route(request_):
    assert sent(request_, Terms(frozenset())) == request_ | {"model": "admitted"}
