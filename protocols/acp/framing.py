"""ACP's framing: one JSON-RPC message per line. A message keeps its original text, so it is never serialised again."""

import json
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import msgspec

from pinfold.protocols.decoding import finite_number

#: Room for a prompt or a diff with a few images in it.
MAX_LINE_BYTES = 16 * 1024 * 1024
#: Parsed, a value takes some 30 times its text. Real messages have a few thousand at most.
MAX_VALUES = 250_000
MAX_DEPTH = 200

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
AUTHENTICATION_REQUIRED = -32000

Json = dict[str, Any]
RequestId = int | str


class Lines:
    """Splits a stream on `\\n` alone. Memory stays within `limit` and one read, whatever comes."""

    def __init__(self, limit: int = MAX_LINE_BYTES) -> None:
        self._limit = limit
        self._rest = bytearray()
        #: True once a line was longer than the limit. The lines before it were returned, and no later line will be.
        self.overflowed = False

    @property
    def waiting(self) -> int:
        """The number of bytes in the unfinished line."""
        return len(self._rest)

    def feed(self, data: bytes) -> list[bytes]:
        if self.overflowed:
            return []
        *lines, rest = data.split(b"\n")
        if lines and self._rest:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest = bytearray()
        self._rest += rest
        if max(map(len, lines), default=0) > self._limit or len(self._rest) > self._limit:
            self.overflowed = True
            self._rest = bytearray()
            return list(takewhile(lambda line: len(line) <= self._limit, lines))
        return lines

    def finish(self) -> list[bytes]:
        """The last line, if the stream ended without a newline."""
        rest, self._rest = self._rest, bytearray()
        return [bytes(rest)] if rest else []


@dataclass(slots=True)
class Message:
    #: Valid JSON on one line, as it was sent.
    text: str
    body: Json

    @property
    def method(self) -> str | None:
        return self.body.get("method")

    @property
    def id(self) -> RequestId | None:
        return self.body.get("id")


class Noise(ValueError):
    """A line is not a JSON-RPC message. The exception's text says why."""


_decode = json.JSONDecoder(parse_constant=finite_number, parse_float=finite_number).decode


def too_many_values(line: bytes) -> bool:
    """Whether a guest's UTF-8 JSON has too many values. Check before parsing, which holds the GIL until it ends."""
    if len(line) <= MAX_VALUES:
        return False
    bare = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > 4 * MAX_VALUES:
        return True
    between_strings = b"".join(bare.split(b'"')[::2])
    return sum(map(between_strings.count, (b",", b"[", b"{"))) > MAX_VALUES


def _too_deep(body: Any) -> bool:
    level = [body]
    for _ in range(MAX_DEPTH):
        children = (value.values() if isinstance(value, dict) else value for value in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return False
    return True


def parse(line: bytes) -> Message:
    """Parse a line, or raise Noise. Lone surrogates are allowed, since agents cut streamed text anywhere."""
    if too_many_values(line):
        raise Noise(f"holds more than {MAX_VALUES:,} values")
    try:
        text = line.decode().removeprefix("\ufeff").strip(" \t\r")
        body = _decode(text)
    except (ValueError, RecursionError):
        raise Noise("is not JSON") from None
    if not isinstance(body, dict):
        raise Noise("is not a JSON object")
    if text.count("{") + text.count("[") > MAX_DEPTH and _too_deep(body):
        raise Noise(f"is nested more than {MAX_DEPTH} levels deep")
    is_reply = "method" not in body and "id" in body and ("result" in body or "error" in body)
    if not (is_reply or isinstance(body.get("method"), str)):
        raise Noise("is not a JSON-RPC message")
    if type(body.get("id")) not in (int, str, type(None)):
        raise Noise("has an id that is neither an integer nor a string")
    # In valid JSON a bare CR is only ever white space, but it would end a line of an event stream.
    return Message(text.replace("\r", " "), body)


class _Notification(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    method: str
    jsonrpc: str = ""
    params: Any = None


_decode_notification = msgspec.json.Decoder(_Notification).decode


def plain_notifications(lines: list[bytes]) -> list[str] | None:
    """Return each `text` that `parse` would give, if all the lines are ordinary notifications. Otherwise use `parse`.

    Nearly all that an agent writes is one, and needs only to be checked. This does that several times as fast.
    """
    # Each level of nesting takes two bytes.
    long_lines = (line for line in lines if len(line) > 2 * MAX_DEPTH)
    if any(len(line) > MAX_VALUES or line.count(b"{") + line.count(b"[") > MAX_DEPTH for line in long_lines):
        return None
    try:
        texts = list(map(bytes.decode, lines))
        deque(map(_decode_notification, texts), 0)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    return [text.strip().replace("\r", " ") for text in texts]


#: Writes ASCII, so that half of a surrogate pair can be passed on.
dump = json.JSONEncoder(separators=(",", ":")).encode


def request(request_id: RequestId, method: str, params: Any) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def notification(method: str, params: Any) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def result(request_id: RequestId | None, value: Any) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "result": value}


def error(request_id: RequestId | None, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def member(value: Any, *keys: str) -> Any:
    """`value[key][key]…`, or None wherever the other side sent another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
