"""Reading the replies of a newer daemon, whose enums may have grown.

A reply's field of an enum or a Literal is declared `Open[...]`. That changes nothing in its schema, nor in how
the daemon reads requests and stored rows. Only `read_reply` lets an unknown value through.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError, ValidationInfo
from pydantic import ValidatorFunctionWrapHandler as Handler
from pydantic_core import core_schema

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

_TOLERANT = object()


def _unlisted(choices: Any, value: str) -> str:
    """Represent an unknown value.

    For an enum, make an instance that is no member, so that its properties still work.
    """
    if not (isinstance(choices, type) and issubclass(choices, StrEnum)):
        return value
    instance = str.__new__(choices, value)
    # An enum is copied and pickled by looking it up, which would not find this one.
    vars(instance).update(_name_=value, _value_=value, __reduce_ex__=lambda _: (_unlisted, (choices, value)))
    return instance


def _validate(choices: Any, value: Any, handler: Handler, info: ValidationInfo) -> Any:
    try:
        return handler(value)
    except ValidationError:
        if info.context is _TOLERANT and isinstance(value, str):
            return _unlisted(choices, value)
        raise


@dataclass(frozen=True)
class _Open:
    def __get_pydantic_core_schema__(
        self, choices: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        return core_schema.with_info_wrap_validator_function(partial(_validate, choices), handler(choices))


#: An enum or a Literal of strings, to which a newer daemon may have added.
Open = Annotated[T, _Open()]


def read_reply(model: type[M], content: str | bytes) -> M:
    """Parse a reply from any daemon. Unknown keys are dropped at every level, and unknown enum values are kept."""
    return model.model_validate_json(content, extra="ignore", context=_TOLERANT)
