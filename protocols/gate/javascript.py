"""JSON and strings as JavaScript treats them.

The platform's gate is a Node program, and transcripts are compared byte for byte. So whatever reaches a
transcript is parsed, converted, ordered and written by JavaScript's rules rather than by our stricter ones.
"""

import json
import math
import re
from decimal import Decimal
from typing import Any, NoReturn

from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable

#: Counted before parsing, since three bytes of `[],` become some seventy in memory.
MAX_PUNCTUATION = 1_000_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKS = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")
# JavaScript writes a number in full while its decimal point is within these places of its first digit.
_FIRST_PLAIN_PLACE, _LAST_PLAIN_PLACE = -5, 21


def _no_constant(name: str) -> NoReturn:
    raise Unreadable(f"holds {name}, which JSON does not have")


def parse(data: bytes) -> Any:
    """`JSON.parse` of a file read as UTF-8. Every number is a float, and a repeated key's last value wins."""
    if data.startswith(_MARKS):
        raise Unreadable("starts with a byte order mark, which the platform refuses; save it as plain UTF-8")
    if sum(map(data.count, b"[{,")) > MAX_PUNCTUATION:
        # Not Unreadable: the platform would read it, so a transcript must not say otherwise.
        detail = f"A report, check.json or package file has over {MAX_PUNCTUATION:,} commas and brackets."
        raise Problem(422, "too_large", f"{detail} Make it smaller.")
    try:
        return json.loads(data.decode(errors="replace"), parse_int=float, parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        raise Unreadable(f"is not valid JSON at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise Unreadable("is nested too deeply; flatten it") from None


def _number(value: float) -> str:
    if value == 0:
        return "0"
    if value < 0:
        return "-" + _number(-value)
    if math.isinf(value):
        return "Infinity"
    shortest = Decimal(repr(value)).normalize()
    if _FIRST_PLAIN_PLACE <= shortest.adjusted() + 1 <= _LAST_PLAIN_PLACE:
        return format(shortest, "f")
    return format(shortest, "e")


def string(value: Any) -> str:
    """`String(value)` for a value that `parse` returned."""
    # A stack, since a report may nest arrays as deeply as the parser allows.
    parts, pending = [], [value]
    while pending:
        match pending.pop():
            case str(text):
                parts.append(text)
            case float(number):
                parts.append(_number(number))
            case list(items):
                for item in reversed(items[1:]):
                    pending += ["" if item is None else item, ","]
                pending += [item for item in items[:1] if item is not None]
            case dict():
                parts.append("[object Object]")
            case constant:
                parts.append(json.dumps(constant))
    return "".join(parts)


def order(text: str) -> bytes:
    """The sort key of a string: its UTF-16 code units, so an emoji comes before U+FFFD."""
    return text.encode("utf-16-be", "surrogatepass")


def stringify(document: Any, *, sort_keys: bool = False) -> bytes:
    """`JSON.stringify` of a document whose keys are ASCII and whose numbers are integers."""
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    return _SURROGATE.sub(lambda half: f"\\u{ord(half[0]):04x}", text).encode()


def well_formed(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair, which UTF-8 cannot carry."""
    return _SURROGATE.sub("\ufffd", text)
