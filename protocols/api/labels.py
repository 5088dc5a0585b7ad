"""Labels: a tenant's own keys and values, by which it finds its work again."""

from typing import Annotated

from pydantic import AfterValidator, Field

from pinfold.protocols.model import name_field

MAX_LABELS = 16
MAX_KEY_CHARACTERS = 63
MAX_VALUE_CHARACTERS = 255


def _check_value(value: str) -> str:
    if any(character < " " or character == "\x7f" for character in value):
        raise ValueError("must not hold control characters")
    return value


Key = Annotated[str, name_field("._/-", MAX_KEY_CHARACTERS)]
Value = Annotated[str, Field(max_length=MAX_VALUE_CHARACTERS), AfterValidator(_check_value)]
Labels = Annotated[
    dict[Key, Value], Field(max_length=MAX_LABELS, json_schema_extra={"additionalProperties": False})
]


def split(selector: str) -> tuple[str, str]:
    """Split `KEY=VALUE` at its first `=`. Raise ValueError if it has no key or no `=`."""
    key, equals, value = selector.partition("=")
    if not (key and equals):
        raise ValueError("must be KEY=VALUE")
    return key, value


def _check_selector(selector: str) -> str:
    split(selector)
    return selector


#: In a query, each is `label=KEY=VALUE`.
Selectors = Annotated[list[Annotated[str, AfterValidator(_check_selector)]], Field(max_length=MAX_LABELS)]
