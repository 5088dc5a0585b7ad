"""What a run asks for, and the size that it gets."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from pinfold.protocols.model import Model, Number

MB = 1024 * 1024
#: TfP's longest timeout. A command that may take longer counts as long-lived.
SHORT_SECONDS = 600
#: No operator can allow a command more.
MAX_COMMAND_SECONDS = 7 * 86400
#: The kernel's smallest CPU quota is a hundredth of its period.
MIN_VCPU = 0.01
MIN_MEMORY_MB = 8
#: The most that a request may ask for, even where a shape is larger.
MAX_ASKED_VCPU, MAX_ASKED_MEMORY_MB, MAX_ASKED_DISK_MB = 4, 12_288, 20_000
#: The name of every shape that is made from a run's exact limits.
EXACT = "exact"


class Kind(StrEnum):
    COMMAND = "command"
    CHECK = "check"
    SESSION = "session"
    GATE = "gate"
    BUILD = "build"
    #: One leased stretch of a kept sandbox. Released clients know no such kind, so the API never names it.
    SANDBOX = "sandbox"

    @property
    def shown(self) -> "Kind":
        """What the API calls a run of this kind."""
        return Kind.SESSION if self is Kind.SANDBOX else self

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        found = handler(schema)
        handler.resolve_ref_schema(found)["enum"] = [kind.value for kind in cls if kind.shown is kind]
        return found


class Limits(Model):
    """The limits that a run asks for. The defaults and ceilings are TfP's."""

    vcpu: Number = Field(default=0.25, gt=0, le=MAX_ASKED_VCPU)
    memory_mb: int = Field(default=1024, gt=0, le=MAX_ASKED_MEMORY_MB)
    disk_mb: int = Field(default=2048, gt=0, le=MAX_ASKED_DISK_MB)
    timeout_seconds: Number = Field(default=120, gt=0, le=SHORT_SECONDS)


class CommandLimits(Limits):
    """The limits that a command asks for. It is a separate model, since `Limits` goes into manifests and receipts."""

    timeout_seconds: Number = Field(
        default=120,
        gt=0,
        le=MAX_COMMAND_SECONDS,
        description="The limit on wall time. By default, the operator allows up to an hour.",
    )
    exact: bool = Field(
        default=False, description="Use, and be charged for, exactly these limits instead of a shape's."
    )


def _as_given(limits: object) -> object:
    return limits.model_dump(exclude_unset=True) if isinstance(limits, Limits) else limits


#: The type of a field that holds `CommandLimits`, and takes plain `Limits` too.
AnyLimits = Annotated[
    CommandLimits, BeforeValidator(_as_given, json_schema_input_type=CommandLimits | Limits)
]


@dataclass(frozen=True, slots=True)
class Shape:
    """A named size of sandbox. A sandbox gets its shape's limits, not those that the run asked for."""

    name: str
    vcpu: float
    memory_mb: int
    disk_mb: int
    pids: int = 512
