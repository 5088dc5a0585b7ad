"""What a run asks for, and the size that it gets."""

from dataclasses import dataclass
from enum import StrEnum

from pydantic import Field

from pinfold.protocols.model import Model, Number

MB = 1024 * 1024


class Kind(StrEnum):
    COMMAND = "command"
    CHECK = "check"
    SESSION = "session"
    GATE = "gate"
    BUILD = "build"


class Limits(Model):
    """The ask. Defaults and ceilings are TfP's."""

    vcpu: Number = Field(default=0.25, gt=0, le=4)
    memory_mb: int = Field(default=1024, gt=0, le=12288)
    disk_mb: int = Field(default=2048, gt=0, le=20000)
    timeout_seconds: Number = Field(default=120, gt=0, le=600)


@dataclass(frozen=True, slots=True)
class Shape:
    """A named size. It, not the ask, sets a sandbox's limits."""

    name: str
    vcpu: float
    memory_mb: int
    disk_mb: int
    pids: int = 512
