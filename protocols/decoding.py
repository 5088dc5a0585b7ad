"""From a user's bytes to text and JSON. Guests use it too, so it needs only the standard library."""

import json
import math
from typing import Any


class Unreadable(ValueError):
    """The input is not text, or not JSON. The message is worded to follow the input's name."""


def decode_text(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise Unreadable(f"is not valid {name} on line {line}; save it as UTF-8") from None


def decode_names(data: bytes) -> str:
    """Decode a list of file names. Bytes that are not text become surrogate escapes, as in names from `os`."""
    try:
        return decode_text(data)
    except Unreadable:
        return data.decode("utf-8-sig", "surrogateescape")


def _unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A hook for `json` that refuses a repeated key, since readers disagree on which value counts."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise Unreadable(f"has the key {key[:80]!r} twice in one object; keep one")
        members[key] = value
    return members


def finite_number(literal: str) -> float:
    """A hook for `json` that refuses NaN and infinities, which JSON cannot hold."""
    if not math.isfinite(number := float(literal)):
        raise Unreadable(f"holds {literal[:20]}, which is not a finite number")
    return number


#: Keyword arguments for `json.load` and `json.loads`.
STRICT_JSON: dict[str, Any] = {
    "object_pairs_hook": _unique_members,
    "parse_constant": finite_number,
    "parse_float": finite_number,
}
