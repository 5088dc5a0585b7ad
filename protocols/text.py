"""Text and JSON as people save them: with a BOM, in UTF-16, or broken in a way worth naming."""

import json
import re
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from pinfold.protocols.decoding import STRICT_JSON
from pinfold.protocols.decoding import Unreadable as Unreadable
from pinfold.protocols.decoding import decode_text as decode_text
from pinfold.protocols.model import NAME_RULES
from pinfold.protocols.problems import FieldError, Problem

T = TypeVar("T")

MAX_JSON_DEPTH = 100
MAX_FOUND_ERRORS = 1000
MAX_LISTED_ERRORS = 20

_SURROGATE = re.compile("[\ud800-\udfff]")


def _too_deep(max_depth: int) -> Unreadable:
    return Unreadable(f"is nested more than {max_depth} levels deep; flatten it")


def _check_values(document: Any, max_depth: int) -> None:
    level = [document]
    for _ in range(max_depth + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += value
                below += value.values()
            elif isinstance(value, list):
                below += value
            elif isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                raise Unreadable("holds half of a surrogate pair, which is no character; use base64")
        if not (level := below):
            return
    raise _too_deep(max_depth)


def parse_json(data: bytes | str, max_depth: int = MAX_JSON_DEPTH) -> Any:
    """Parse JSON that every reader would take the same way, and that can be stored again."""
    text = data if isinstance(data, str) else decode_text(data)
    try:
        document = json.loads(text, **STRICT_JSON)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Unreadable(f"is not valid JSON at {place}: {error.msg.removesuffix(' at')}") from None
    except RecursionError:
        raise _too_deep(max_depth) from None
    except Unreadable:
        raise
    except ValueError:
        raise Unreadable("holds an integer with too many digits") from None
    _check_values(document, max_depth)
    return document


def _place(steps: tuple[int | str, ...], document: Any) -> str:
    place, tagged = "", False
    for step in steps:
        # pydantic names the member of a tagged union as if it were a key.
        if not tagged and isinstance(document, dict) and document.get("kind") == step:
            tagged = True
            continue
        place += f"[{step}]" if isinstance(step, int) else f".{step}"
        try:
            document, tagged = document[step], False
        except (LookupError, TypeError):
            document = None
    return place


def field_errors(error: ValidationError, document: Any = None) -> list[FieldError]:
    """Every finding of a validation, each with its place, such as `artifacts[0].role`."""
    found = []
    for item in error.errors(include_url=False, include_input=False)[:MAX_FOUND_ERRORS]:
        place = _place(item["loc"], document)
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            message = "is not a known key; check its spelling or remove it"
        elif item["type"] == "missing":
            message = "is required"
        elif item["type"] == "string_pattern_mismatch" and (rule := NAME_RULES.get(item["ctx"]["pattern"])):
            message = f"must be {rule}"
        elif item["type"] == "union_tag_not_found":
            place, message = f"{place}.kind", "is required"
        elif item["type"] == "union_tag_invalid":
            place, message = f"{place}.kind", f"must be one of {item['ctx']['expected_tags']}"
        found.append(FieldError(field=place.lstrip("."), message=message))
    return found


def refusal(errors: list[FieldError]) -> Problem:
    errors = errors[:MAX_LISTED_ERRORS]
    detail = "; ".join(f"{e.field}: {e.message}" if e.field else e.message for e in errors)
    return Problem(422, "invalid_request", detail, errors=errors)


def validate(adapter: TypeAdapter[T], document: Any) -> T:
    """Check a parsed document without coercion: `"5"` and `true` are not numbers."""
    try:
        # Strict mode takes arrays for tuples and strings for enums only from JSON text.
        return adapter.validate_json(json.dumps(document, default=str), strict=True)
    except ValidationError as error:
        raise refusal(field_errors(error, document)) from None
