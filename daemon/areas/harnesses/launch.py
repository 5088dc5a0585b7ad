"""What a harness is started with, by an agent and by conformance alike: its release, shape and model route."""

from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.daemon.config.agents import ModelRoute
from pinfold.daemon.services.gateway.upstreams import permitted
from pinfold.protocols.acp.pins import SCRIPTED_ROUTE
from pinfold.protocols.api.harnesses import Contract, Profile, Release
from pinfold.protocols.limits import Limits, Shape
from pinfold.protocols.problems import Problem, invalid
from pinfold.scheduler import shapes
from pinfold.scheduler.machine import Scheduler
from pinfold.store import harnesses
from pinfold.store.db import Db


def harness(db: Db, tenant: str, name: str, version: int | None = None) -> tuple[Profile, Release]:
    profile = harnesses.profile(db, tenant, name, version)
    return profile, harnesses.release(db, tenant, profile.release)


def shape_name(table: Sequence[Shape], scheduler: Scheduler, name: str | None) -> str:
    """Choose a session's shape. By default it is the one that covers the default limits, or else the largest."""
    if name is not None:
        shape = shapes.named(table, name)
    else:
        try:
            shape = shapes.smallest_covering(table, Limits())
        except Problem:
            shape = max(table, key=lambda shape: shape.memory_mb)
    scheduler.check_fits(shape)
    return shape.name


def check_route(models: Mapping[str, ModelRoute], tenant: str, name: str | None, contract: Contract) -> None:
    if name is None or name == SCRIPTED_ROUTE:
        return
    route = permitted(models, "model route", name, tenant, 422)
    if set(route.dialects).isdisjoint(contract.dialects):
        ours, theirs = " and ".join(route.dialects), " and ".join(contract.dialects) or "none"
        message = f"route {name!r} speaks {ours}, but the release declares {theirs}; choose another route"
        raise invalid("model", message, "dialect_not_routed")


def pins(contract: Contract) -> dict[str, Any]:
    """The pins that a release decides."""
    return {
        "image": contract.image,
        "command": (contract.entrypoint, *contract.args),
        "working_directory": contract.working_directory,
        "model_wires": contract.dialects,
    }
