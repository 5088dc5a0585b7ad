"""Workers on other hosts, and the NATS servers through which they join."""

from enum import StrEnum

from pydantic import Field

from pinfold.protocols.model import Model, Name, Number, Reply, Time
from pinfold.protocols.tolerance import Open

MAX_WORKERS = 1000
MAX_POOLS = 64


class WorkerRequest(Model):
    name: Name
    pools: list[Name] = Field(default=["default"], min_length=1, max_length=MAX_POOLS)
    trusted: bool = Field(
        default=False,
        description="Whether the worker may be given sealed inputs, secrets and git credentials.",
    )


class WorkerState(StrEnum):
    READY = "ready"
    DRAINING = "draining"
    AWAY = "away"


class Contact(Reply):
    """What a worker last reported about itself. `at` is by the daemon's clock."""

    at: Time
    version: str
    architecture: str
    vcpu: Number
    memory_mb: int


class Use(Reply):
    leases: int = 0
    vcpu: Number = 0
    memory_mb: int = 0


class Worker(Reply):
    name: str
    state: Open[WorkerState] = Field(description="Only a `ready` worker gets new work.")
    trouble: str | None = Field(
        default=None, description="Why it was refused, dropped or set aside, or gets no work."
    )
    pools: list[str]
    trusted: bool
    created_at: Time
    contact: Contact | None = Field(default=None, description="Null until it has joined.")
    used: Use


class NewWorker(Worker):
    join: str | None = Field(description="The join token. It is shown once, and stored nowhere.")


class Fleet(Reply):
    servers: list[str] = Field(
        description="The addresses that workers connect to. Empty unless the config has `[fleet]`."
    )
    trouble: str | None = Field(default=None, description="Why no server answers the daemon.")


class ServerFiles(Reply):
    servers: dict[str, dict[str, str]] | None = Field(
        description="For each of `fleet.servers`, the text of each of its files. They hold its private key."
    )
