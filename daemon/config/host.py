"""`[scheduler]`, `[shapes.*]`, `[pools.*]`, `[server]`, `[sandbox]`, `[quotas]` and `[retention]`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pinfold.protocols.api.tenants import Quota, Rate
from pinfold.protocols.limits import MAX_COMMAND_SECONDS, MIN_MEMORY_MB, MIN_VCPU, SHORT_SECONDS, Kind
from pinfold.protocols.model import Model, Name, Number

#: Unless `sandbox.headroom_mb` is set, the headroom is this many times the floor, up to this much.
HEADROOM_FACTOR, MAX_DEFAULT_HEADROOM_MB = 2, 2048

Count = Annotated[int, Field(ge=1, le=10**9)]
Seconds = Annotated[Number, Field(gt=0)]


def check_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if address.startswith("unix:") and address != "unix:":
        return address
    if not (host and port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError(f"{address!r} is neither HOST:PORT nor unix:PATH")
    return address


class SchedulerSettings(Model):
    #: If they are left unset, these two defaults apply to each worker, and do not count sessions and sandboxes.
    max_leases: Count = 16
    max_leases_per_runner: Count = 8
    max_leases_per_worker: Count | None = None
    #: Whether the daemon's own host runs guests.
    local_worker: bool = True
    #: The limit on sessions and sandboxes together.
    max_interactive_leases: Count | None = None
    max_queued_per_tenant: Count = 100_000
    cpu_overcommit: Number = Field(default=1.0, gt=0, le=1000)
    spare_sandboxes: int = Field(default=2, ge=0)
    #: A lease that is not renewed for this long is void. The daemon renews ten times as often.
    lease_seconds: Number = Field(default=60, ge=1, le=86400)
    #: The time limit of each step around the program itself: preparing, filling and collecting a sandbox.
    step_seconds: Seconds = 600
    #: How long a lost session or sandbox waits for its remote worker to come back with its files.
    files_wait_seconds: Number = Field(default=1800, ge=0, le=7 * 86400)
    #: Whether a run may have exactly the size that it asks for, in place of a shape.
    exact_limits: bool = True
    max_command_seconds: Number = Field(default=3600, ge=SHORT_SECONDS, le=MAX_COMMAND_SECONDS)


class ShapeSettings(Model):
    vcpu: Number = Field(ge=MIN_VCPU)
    memory_mb: int = Field(ge=MIN_MEMORY_MB)
    disk_mb: Count
    #: The upper bound is the kernel's own.
    pids: int = Field(default=512, ge=1, le=2**22)


class PoolSettings(Model):
    kinds: list[Kind]
    tenants: list[Name] | None = None
    max_leases: Count | None = None
    #: Whether the daemon's own host serves the pool. By default it does, unless the pool has workers of its own.
    local: bool | None = None


class ServerSettings(Model):
    #: By default, a Unix socket in the state directory and 127.0.0.1:7420.
    listen: list[Annotated[str, AfterValidator(check_address)]] | None = Field(default=None, min_length=1)
    #: With these, every listener that is not on loopback speaks TLS.
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    drain_seconds: Number = Field(default=20, ge=0)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("set both tls_certificate and tls_key, or neither")
        return self


class SandboxSettings(Model):
    runtime: str = "crun"
    #: Pinfold makes a folder of its own inside it.
    scratch_dir: Path | None = None
    min_free_mb: int = Field(default=512, ge=0)
    #: Free space above the floor that is kept for small work, and for work that is already accepted.
    headroom_mb: int | None = Field(default=None, ge=0)

    @property
    def headroom(self) -> int:
        usual = min(HEADROOM_FACTOR * self.min_free_mb, MAX_DEFAULT_HEADROOM_MB)
        return usual if self.headroom_mb is None else self.headroom_mb


class QuotaSettings(Model):
    """The default quotas, for each tenant that has none of its own."""

    max_stored_mb: Quota = 102_400
    requests_per_second: Rate = 2000
    max_blob_mb: Quota = 10_240
    #: Event streams, downloads and large replies that are open at once.
    max_streams: Quota = 512


class RetentionSettings(Model):
    days: Number = Field(default=30, gt=0, le=36500)
    sweep_seconds: Seconds = 600
