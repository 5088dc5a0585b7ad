"""A model that needs no provider, for conformance and for trying a harness out.

Told `Call the tool NAME with {json}`, it calls the offered tool whose name ends with NAME and then quotes
the result. If there is none, it first tries the agent's search for tools. It answers
anything else by quoting it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.acp.framing import member

MODEL = "scripted"
MAX_QUOTED_CHARACTERS = 2000

_ORDER = re.compile(r"Call the tool ([\w.-]{1,128}) with (?=\{)")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call", "tool_use")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_SEARCH = re.compile(r"tool_?search|search_?tools?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ToolUse:
    name: str
    arguments: dict[str, Any]
    #: The Responses API groups tools, and a call must name the group.
    namespace: str | None = None
    #: That API spells two kinds of call differently: its own search for tools, and one that takes a program.
    is_search: bool = False
    script: str | None = None


def order(tool: str, arguments: dict[str, Any]) -> str:
    """A prompt that this model obeys, and that a real one understands."""
    return f"Call the tool {tool} with {json.dumps(arguments)} and then repeat what it returned."


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in _objects(content) if isinstance(part.get("text"), str))


def _is_search(name: object) -> bool:
    return bool(_SEARCH.search(str(name)))


def _gemini_lines(content: dict[str, Any]) -> Iterator[tuple[str, str]]:
    parts = _objects(content.get("parts"))
    results = [member(part, "functionResponse", "response") for part in parts if "functionResponse" in part]
    calls = [member(part, "functionCall", "name") for part in parts if "functionCall" in part]
    for result in results:
        output = member(result, "output")
        yield "tool", output if isinstance(output, str) else json.dumps(result, ensure_ascii=False)
    if calls:
        yield "call", str(calls[-1])
    else:
        yield "assistant" if content.get("role") == "model" else "user", _text(parts)


def _lines(request: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The conversation in any dialect, as (role, text). A call for a tool is ("call", its name)."""
    for content in _objects(request.get("contents")):
        yield from _gemini_lines(content)
    items = request.get("messages", request.get("input"))
    if isinstance(items, str):
        yield "user", items
    for item in _objects(items):
        parts = _objects(item.get("content"))
        for part in parts:
            if part.get("type") == "tool_result":
                yield "tool", _text(part.get("content"))
        calls = [one.get("name", one["type"]) for one in (item, *parts) if one.get("type") in _CALLS]
        calls += [member(call, "function", "name") for call in _objects(item.get("tool_calls"))]
        if item.get("type") in _RESULTS:
            yield "tool", _text(item.get("output"))
        elif calls:
            yield "call", str(calls[-1])
        else:
            yield str(item.get("role")), _text(item.get("content"))


def _tools(request: dict[str, Any]) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Yield each tool with its name and namespace. The Responses API also lists tools in the input, after a search."""
    for holder in (request, *_objects(request.get("input"))):
        for tool in _objects(holder.get("tools")):
            if tool.get("type") == "namespace":
                for one in _objects(tool.get("tools")):
                    yield str(one.get("name")), str(tool.get("name")), one
            elif "functionDeclarations" in tool:
                for one in _objects(tool["functionDeclarations"]):
                    yield str(one.get("name")), None, one
            else:
                described = tool["function"] if isinstance(tool.get("function"), dict) else tool
                yield str(described.get("name", tool.get("type"))), None, described


def _search(request: dict[str, Any], wanted: str, arguments: dict[str, Any]) -> ToolUse | None:
    """Return a call that reaches a tool which the agent has deferred, if the agent offers such a call."""
    for name, namespace, tool in _tools(request):
        if tool.get("type") == "custom" and "ALL_TOOLS" in str(tool.get("description")):
            # Codex has its tools found and called from JavaScript.
            found = f"ALL_TOOLS.find((tool) => tool.name.endsWith({json.dumps(re.sub('[.-]', '_', wanted))}))"
            script = f"text(await tools[{found}.name]({json.dumps(arguments)}));"
            return ToolUse(name, arguments, namespace, script=script)
        if tool.get("type") == "tool_search" and tool.get("execution") == "client":
            return ToolUse(name, {"query": wanted}, is_search=True)
        schema = tool.get("input_schema", tool.get("parameters", tool.get("parametersJsonSchema")))
        if _is_search(name) and isinstance(fields := member(schema, "properties"), dict):
            usual = {key: field["default"] for key, field in fields.items() if member(field, "default")}
            return ToolUse(name, usual | {"query": wanted}, namespace)
    return None


def decide(request: dict[str, Any]) -> str | ToolUse:
    said, called, result = "", "", None
    for role, text in _lines(request):
        if role == "assistant":
            said, result = "", None
        elif role == "call":
            called = text
        elif role == "tool":
            result = text
        elif role == "user" and _ORDER.search(text):
            said, result = text, None
        elif role == "user" and text and not _ORDER.search(said):
            said = text
    wanted = _ORDER.search(said)
    searched = result is not None and _is_search(called) and wanted and not called.endswith(wanted[1])
    if result is not None and not searched:
        return f"The tool returned: {result[:MAX_QUOTED_CHARACTERS]}"
    if not wanted:
        return f"You said: {said[:MAX_QUOTED_CHARACTERS]}"
    try:
        arguments, _ = json.JSONDecoder().raw_decode(said, wanted.end())
    except (ValueError, RecursionError):
        return "Those arguments are not a JSON object."
    # The shortest match is the exact one, if there is one.
    for name, namespace, _ in sorted(_tools(request), key=lambda tool: len(tool[0])):
        if name.endswith(wanted[1]):
            return ToolUse(name, arguments, namespace)
    search = None if searched else _search(request, wanted[1], arguments)
    return search or f"I was offered no tool named {wanted[1]}."
