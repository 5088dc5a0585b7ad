"""A model that needs no provider, for conformance and for trying a harness out.

Told `Call the tool NAME with {json}`, it calls the offered tool whose name ends with NAME and then quotes
the result. It answers anything else by quoting it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MAX_QUOTED_CHARACTERS = 2000

_ORDER = re.compile(r"Call the tool ([\w.-]{1,128}) with (?=\{)")
_CALLS = ("function_call", "custom_tool_call", "tool_use")


@dataclass(frozen=True, slots=True)
class ToolUse:
    name: str
    arguments: dict[str, Any]
    #: The Responses API groups tools, and a call must name the group.
    namespace: str | None = None


def order(tool: str, arguments: dict[str, Any]) -> str:
    """A prompt that this model obeys, and that a real one understands."""
    return f"Call the tool {tool} with {json.dumps(arguments)} and then repeat what it returned."


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in _objects(content) if isinstance(part.get("text"), str))


def _lines(request: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The conversation in any dialect, as (role, text). A call for a tool is left out."""
    items = request.get("messages", request.get("input"))
    if isinstance(items, str):
        yield "user", items
    for item in _objects(items):
        parts = _objects(item.get("content"))
        for part in parts:
            if part.get("type") == "tool_result":
                yield "tool", _text(part.get("content"))
        if item.get("type") == "function_call_output":
            yield "tool", _text(item.get("output"))
        elif not (item.get("tool_calls") or any(one.get("type") in _CALLS for one in (item, *parts))):
            yield str(item.get("role")), _text(item.get("content"))


def _tools(request: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    for tool in _objects(request.get("tools")):
        if tool.get("type") == "namespace":
            yield from ((str(one.get("name")), str(tool.get("name"))) for one in _objects(tool.get("tools")))
        else:
            described = tool["function"] if isinstance(tool.get("function"), dict) else tool
            yield str(described.get("name")), None


def decide(request: dict[str, Any]) -> str | ToolUse:
    said, result = "", None
    for role, text in _lines(request):
        if role == "assistant":
            said, result = "", None
        elif role == "tool":
            result = text
        elif role == "user" and _ORDER.search(text):
            said, result = text, None
        elif role == "user" and text and not _ORDER.search(said):
            said = text
    if result is not None:
        return f"The tool returned: {result[:MAX_QUOTED_CHARACTERS]}"
    if not (wanted := _ORDER.search(said)):
        return f"You said: {said[:MAX_QUOTED_CHARACTERS]}"
    try:
        arguments, _ = json.JSONDecoder().raw_decode(said, wanted.end())
    except (ValueError, RecursionError):
        return "Those arguments are not a JSON object."
    # The shortest match is the exact one, if there is one.
    for name, namespace in sorted(_tools(request), key=lambda tool: len(tool[0])):
        if name.endswith(wanted[1]):
            return ToolUse(name, arguments, namespace)
    return f"I was offered no tool named {wanted[1]}."
