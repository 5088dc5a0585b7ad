"""The config file: TOML, in which every key is optional and an unknown one stops the start."""

import tomllib
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from pinfold.daemon.config.agents import Budgets, ModelRoute, ToolServer
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.config.e2b import E2bSettings
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.config.fleet import FleetSettings, find_server
from pinfold.daemon.config.gates import GateSettings
from pinfold.daemon.config.host import (
    PoolSettings,
    QuotaSettings,
    RetentionSettings,
    SandboxSettings,
    SchedulerSettings,
    ServerSettings,
    ShapeSettings,
)
from pinfold.daemon.config.images import ImagesConfig
from pinfold.daemon.config.network import NetworkSettings
from pinfold.daemon.config.sessions import SessionSettings
from pinfold.daemon.config.webhooks import WebhookSettings
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.model import Model, Name
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.text import Unreadable, decode_text, validate
from pinfold.scheduler.policy import Policy, Pool
from pinfold.scheduler.shapes import DEFAULT_SHAPES


class BadConfig(Exception):
    """The config cannot be used. The message names the file, the key or line, and the fix."""


class Config(Model):
    server: ServerSettings = ServerSettings()
    sandbox: SandboxSettings = SandboxSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    shapes: Annotated[dict[Name, ShapeSettings], Field(min_length=1)] | None = None
    pools: dict[Name, PoolSettings] = {}
    quotas: QuotaSettings = QuotaSettings()
    retention: RetentionSettings = RetentionSettings()
    images: ImagesConfig = ImagesConfig()
    sessions: SessionSettings = SessionSettings()
    models: dict[Name, ModelRoute] = {}
    tools: dict[Name, ToolServer] = {}
    budgets: Budgets = Budgets()
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    egress: EgressSettings = EgressSettings()
    builds: BuildSettings = BuildSettings()
    gate: GateSettings = GateSettings()
    webhooks: WebhookSettings = WebhookSettings()
    e2b: E2bSettings = E2bSettings()
    fleet: FleetSettings = FleetSettings()

    @cached_property
    def shape_table(self) -> tuple[Shape, ...]:
        if self.shapes is None:
            return DEFAULT_SHAPES
        return tuple(Shape(name, **dict(size)) for name, size in self.shapes.items())

    def policy(self, vcpu: float, memory_mb: int) -> Policy:
        """What the scheduler may hand out on a host of that size."""
        named = dict(self.pools)
        named.setdefault("default", PoolSettings(kinds=[kind for kind in Kind if kind is not Kind.BUILD]))
        pools = tuple(
            Pool(name, frozenset(p.kinds), None if p.tenants is None else frozenset(p.tenants), p.max_leases)
            for name, p in named.items()
        )
        return Policy(
            vcpu=vcpu * self.scheduler.cpu_overcommit,
            memory_mb=memory_mb,
            max_leases=self.scheduler.max_leases,
            max_leases_per_runner=self.scheduler.max_leases_per_runner,
            pools=pools,
            lease_seconds=self.scheduler.lease_seconds,
            max_interactive_leases=self.scheduler.max_interactive_leases,
            host_counts_interactive="max_leases" in self.scheduler.model_fields_set,
            runner_counts_interactive="max_leases_per_runner" in self.scheduler.model_fields_set,
        )


def _check_integers(value: object, key: str = "") -> None:
    """Refuse integers over 64 bits, which `tomllib` accepts but TOML, the database and the worker do not."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise invalid(key, "the number has too many digits")
    for name, item in (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    ):
        _check_integers(item, f"{key}.{name}" if key else str(name))


def load(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        text = decode_text(path.read_bytes())
        _check_integers(document := tomllib.loads(text))
        return validate(TypeAdapter(Config), document)
    except OSError as error:
        raise BadConfig(f"The config file {path} cannot be read: {error.strerror}.") from None
    except Unreadable as error:
        raise BadConfig(f"{path} {error}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cause = str(error).replace("(at end of document)", f"(at line {len(text.splitlines())}, the last)")
        raise BadConfig(f"{path} is not valid TOML: {cause}.") from None
    except Problem as problem:
        raise BadConfig(f"{path}: {problem.detail}") from None
    except ValueError:  # Python reads no integer of more than 4,300 digits.
        raise BadConfig(f"{path} has a number with too many digits.") from None


def load_to_serve(path: Path | None) -> Config:
    """Load the config, and also read its certificates and find nats-server, so that a fault shows at once."""
    config = load(path)
    try:
        config.network.guest_bundle  # noqa: B018
    except ValueError as error:
        raise BadConfig(f"{path}: network.ca_file: {error}.") from None
    if config.fleet.listen:
        try:
            find_server()
        except ValueError as error:
            raise BadConfig(f"{path}: fleet.listen: {error}.") from None
    return config
