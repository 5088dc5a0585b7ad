"""The daemon itself: health, capacity, leases and its signing key."""

from typing import Any, Literal

from pydantic import Field

from pinfold.protocols.api.runs import Failure
from pinfold.protocols.api.workers import Worker
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import Number, Reply, Time
from pinfold.protocols.placement import LOCAL
from pinfold.protocols.tolerance import Open


class Health(Reply):
    status: Open[Literal["ok"]] = "ok"


class SigningKey(Reply):
    algorithm: Open[Literal["ed25519"]] = "ed25519"
    public_key: str


class Signed(Reply):
    type: str
    payload: dict[str, Any]
    public_key: str
    signature: str


class HeldLease(Reply):
    run: str
    attempt: str
    tenant: str
    kind: Open[Kind]
    sandbox: str | None = Field(
        default=None,
        description="The id of the kept sandbox that holds this lease, if any. `kind` is then `session`.",
    )
    pool: str
    worker: str = LOCAL
    runner: str
    shape: str
    vcpu: Number
    memory_mb: int
    leased_at: Time
    expires_at: Time


class QueuedRun(Reply):
    run: str
    tenant: str
    kind: Open[Kind]
    shape: str
    created_at: Time
    waiting_for: Failure


class Room(Reply):
    leases: int
    vcpu: Number
    memory_mb: int


class PoolStatus(Reply):
    name: str
    kinds: list[Open[Kind]]
    sandboxes: bool = Field(
        default=False, description="Whether the pool takes kept sandboxes. `kinds` does not list them."
    )
    max_leases: int | None
    leases: int


class ShapeSize(Reply):
    name: str
    vcpu: Number
    memory_mb: int
    disk_mb: int


class Status(Reply):
    """The daemon's capacity, and how much of it is in use.

    `used`, `queued` and each pool's `leases` count the caller's tenant, or for an operator everyone. Sessions and
    sandboxes use no `vcpu`. Their leases are added to `capacity` too, unless the host's cap counts them.
    """

    version: str
    started_at: Time
    #: The daemon's clock. A client can compare the daemon's other times with it to find their age.
    time: Time
    rootless: bool
    cgroup_version: int
    capacity: Room
    used: Room
    queued: dict[str, int]
    pools: list[PoolStatus]
    shapes: list[ShapeSize]
    workers: list[Worker] = Field(
        default=[], description="The workers on other hosts. Only an operator sees them."
    )


class Restarting(Reply):
    #: When the daemon that is being replaced started.
    started_at: Time
