"""Writes an image into one stage of a contract, and leaves every other byte of the file as it was."""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, decode_text, parse_json

_PUNCTUATION = re.compile(r"[\s,:]*")
_ENCODINGS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_MARK = codecs.BOM_UTF8.decode()


@dataclass(frozen=True, slots=True)
class _Span:
    value: Any
    start: int
    end: int


def _refusal(detail: str) -> Problem:
    return Problem(422, "invalid_contract", detail)


def _children(text: str, start: int) -> list[_Span]:
    """The items of the valid array at `start`, or the keys and values of the object, in turn."""
    spans: list[_Span] = []
    position = start + 1
    while True:
        gap = _PUNCTUATION.match(text, position)
        position = gap.end() if gap else position
        if text[position] in "]}":
            return spans
        value, end = json.JSONDecoder().raw_decode(text, position)
        spans.append(_Span(value, position, end))
        position = end


def _member(text: str, start: int, key: str) -> _Span | None:
    spans = _children(text, start)
    return next(
        (value for name, value in zip(spans[::2], spans[1::2], strict=True) if name.value == key), None
    )


def _set(text: str, start: int, key: str, value: Any) -> str:
    """Set `key` in the object at `start`. A new member is spaced as the last one is."""
    written = json.dumps(value)
    if old := _member(text, start, key):
        return text[: old.start] + written + text[old.end :]
    if not (spans := _children(text, start)):
        return f'{text[: start + 1]}"{key}": {written}{text[start + 1 :]}'
    name, last = spans[-2:]
    indent = text[len(text[: name.start].rstrip()) : name.start] or " " * (len(spans) == 2)
    return f'{text[: last.end]},{indent}"{key}"{text[name.end : last.start]}{written}{text[last.end :]}'


def _read(data: bytes) -> tuple[str, Any]:
    try:
        text = decode_text(data)
        return text, parse_json(text)
    except Unreadable as error:
        raise _refusal(f"The contract {error}.") from None


def choose_stage(data: bytes, key: str | None) -> tuple[int, str]:
    """The index and key of the stage to pin: the one named, or else the only sandbox stage."""
    _, document = _read(data)
    stages = document.get("stages") if isinstance(document, dict) else None
    if not isinstance(stages, list):
        raise _refusal("The contract has no list of stages to pin the image into.")
    sandboxed = [
        (index, str(stage.get("key")))
        for index, stage in enumerate(stages)
        if isinstance(stage, dict) and stage.get("kind", "sandbox") == "sandbox"
    ]
    matching = [stage for stage in sandboxed if key in (None, stage[1])]
    if len(matching) == 1:
        return matching[0]
    if not sandboxed:
        raise _refusal("The contract has no sandbox stage to pin the image into. Add one.")
    keys = ", ".join(repr(name) for _, name in sandboxed)
    fault = "has several sandbox stages" if matching else f"has no sandbox stage {key!r}"
    raise _refusal(f"The contract {fault}. Choose one of {keys} with --stage.")


def pin(data: bytes, key: str | None, image: str, limits: Mapping[str, float]) -> bytes:
    index, _ = choose_stage(data, key)
    original, _ = _read(data)
    stages = _member(original, original.index("{"), "stages")
    assert stages is not None
    start = _children(original, stages.start)[index].start
    text = _set(original, start, "implementation", image)
    old = _member(text, start, "limits")
    if old and isinstance(old.value, dict):
        for name, value in limits.items():
            text = _set(text, old.start, name, value)
    elif limits:
        text = _set(text, start, "limits", dict(limits))
    forms = ((mark, encoding) for mark in ("", _MARK) for encoding in _ENCODINGS)
    mark, encoding = next(form for form in forms if (form[0] + original).encode(form[1]) == data)
    return (mark + text).encode(encoding)
