"""The part of MCP that `checkfu-control` speaks, and what a grant means."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pydantic_core

from pinfold.protocols.acp.framing import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    MAX_VALUES,
    PARSE_ERROR,
    Json,
    member,
    too_many_values,
)
from pinfold.protocols.problems import invalid

SERVER_NAME = "checkfu-control"
PATH = "/mcp"
#: The supported versions, newest first. The parts that are used here are the same in all of them.
VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")

#: The error code for a request that its sender cancelled.
CANCELLED = -32800

#: The one tool of conformance. It is served by the daemon itself, and no agent can be granted it.
PROBE_SERVER = "builtin:conformance"
PROBE_TOOL = "conformance_probe"
PROBE_DESCRIPTION = "Returns the word, reversed."

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


class RpcError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


@dataclass(frozen=True, slots=True)
class Request:
    id: int | str
    method: str
    params: Json


def read_request(body: bytes) -> Request | None:
    """Parse a JSON-RPC request. Return None for a notification or a reply, which get no answer."""
    if too_many_values(body):
        raise RpcError(INVALID_REQUEST, f"A request may hold {MAX_VALUES:,} JSON values. Send less.")
    try:
        message = json.loads(body.decode("utf-8-sig"))
        json.dumps(message, allow_nan=False)
    except (ValueError, RecursionError):
        raise RpcError(PARSE_ERROR, "The body is not JSON.") from None
    if not isinstance(message, dict) or message.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, "Send one JSON-RPC 2.0 message, not a batch.")
    if "id" not in message or "method" not in message:
        return None
    params = message.get("params") or {}
    if type(message["id"]) not in (int, str) or not isinstance(message["method"], str):
        raise RpcError(INVALID_REQUEST, "A request needs a string or integer id and a string method.")
    if not isinstance(params, dict):
        raise RpcError(INVALID_REQUEST, "params must be an object.")
    return Request(message["id"], message["method"], params)


def read_result(data: bytes, request_id: int) -> Json | None:
    """A server's answer to that request, or None if this is some other message. Only for users' programs."""
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(message, dict) or message.get("id") != request_id:
        return None
    if isinstance(error := message.get("error"), dict):
        code = error["code"] if type(error.get("code")) is int else INTERNAL_ERROR
        raise RpcError(code, str(error.get("message")))
    return result if isinstance(result := message.get("result"), dict) else None


def read_cancel(body: bytes) -> int | str | None:
    """The id of the request that this message cancels, if it does."""
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        return None
    named = member(message, "params", "requestId")
    return (
        named
        if member(message, "method") == "notifications/cancelled" and type(named) in (int, str)
        else None
    )


def older_tool(tool: Json) -> Json:
    """Convert a tool to the form of `VERSIONS`. Later versions also allow output that is not an object."""
    fits = member(tool, "outputSchema", "type") == "object"
    return {key: value for key, value in tool.items() if key != "outputSchema" or fits}


def older_result(result: Json) -> Json:
    """Convert a call's result to the form of `VERSIONS`."""
    fits = isinstance(result.get("structuredContent"), dict)
    return {k: v for k, v in result.items() if k != "resultType" and (k != "structuredContent" or fits)}


def greeting(params: Json) -> Json:
    asked = params.get("protocolVersion")
    return {
        "protocolVersion": asked if asked in VERSIONS else VERSIONS[0],
        "capabilities": {"tools": {}},
        "serverInfo": {"name": SERVER_NAME, "version": "1"},
    }


def read_call(params: Json) -> tuple[str, Json]:
    name, arguments = params.get("name"), params.get("arguments") or {}
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name) or not isinstance(arguments, dict):
        raise RpcError(INVALID_PARAMS, "A call needs a tool's name, and its arguments as an object.")
    try:
        # A lone surrogate, or hundreds of levels, cannot be written out for the server.
        pydantic_core.to_json(arguments)
    except ValueError:
        raise RpcError(
            INVALID_PARAMS, "The arguments are not valid Unicode, or are nested too deeply."
        ) from None
    return name, arguments


def text_result(text: str, *, is_error: bool = False) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def servers_by_tool(grants: Iterable[str]) -> dict[str, str]:
    return {tool: server for server, _, tool in (grant.partition("/") for grant in grants)}


def resolve_grants(asked: Iterable[str], offered: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Turn `TOOL`, `SERVER/TOOL` and `SERVER/*` into exact grants, given each server's tools.

    A star is expanded now, so a tool that the server gains later is not granted.
    """
    known = [(server, tool) for server in offered for tool in offered[server] if _TOOL_NAME.fullmatch(tool)]
    granted: dict[str, str] = {}
    for grant in asked:
        wanted_server, _, wanted = grant.rpartition("/")
        found = [
            (server, tool)
            for server, tool in known
            if wanted_server in ("", server) and (wanted == tool or (wanted == "*" and wanted_server))
        ]
        if not found:
            choices = ", ".join(f"{server}/{tool}" for server, tool in known[:20]) or "none"
            message = f"this tenant has no tool {grant!r}. It has: {choices}"
            raise invalid("grants", message, "unknown_tool")
        for server, tool in found:
            if granted.setdefault(tool, server) != server:
                message = f"both {granted[tool]} and {server} have a tool {tool!r}; grant one, as SERVER/TOOL"
                raise invalid("grants", message, "ambiguous_tool")
    return tuple(sorted(f"{server}/{tool}" for tool, server in granted.items()))
