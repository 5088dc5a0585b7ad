"""What an agent may be bound to. It is checked when the agent is made, and again for each session."""

from typing import Any

from pinfold.daemon.areas.gateway.routes import Gateway
from pinfold.daemon.areas.harnesses import releases
from pinfold.daemon.core import Core
from pinfold.daemon.services.gateway.upstreams import permitted
from pinfold.protocols.acp.pins import SCRIPTED_ROUTE, Pins
from pinfold.protocols.api.agents import Agent
from pinfold.protocols.api.harnesses import Contract, Profile, Release
from pinfold.protocols.gateway import mcp
from pinfold.protocols.limits import Limits
from pinfold.protocols.problems import Problem, invalid
from pinfold.scheduler import shapes
from pinfold.store import harnesses
from pinfold.store.db import Db

_SETTINGS = {
    "shape",
    "token_budget",
    "grants",
    "permissions",
    "idle_seconds",
    "turn_seconds",
    "total_seconds",
}


def harness(db: Db, tenant: str, name: str, version: int | None = None) -> tuple[Profile, Release]:
    profile = harnesses.profile(db, tenant, name, version)
    return profile, harnesses.release(db, tenant, profile.release)


def shape_name(core: Core, name: str | None) -> str:
    """By default, the shape that a run gets if it asks for nothing, or else the largest."""
    table = core.config.shape_table
    if name is not None:
        shape = shapes.named(table, name)
    else:
        try:
            shape = shapes.smallest_covering(table, Limits())
        except Problem:
            shape = max(table, key=lambda shape: shape.memory_mb)
    core.engine.scheduler.check_fits(shape)
    return shape.name


def check_route(core: Core, tenant: str, name: str | None, contract: Contract) -> None:
    if name is None or name == SCRIPTED_ROUTE:
        return
    route = permitted(core.config.models, "model route", name, tenant, 422)
    if set(route.dialects).isdisjoint(contract.model_wires):
        ours, theirs = " and ".join(route.dialects), " and ".join(contract.model_wires) or "none"
        message = f"route {name!r} speaks {ours}, but the release declares {theirs}; choose another route"
        raise invalid("model", message, "dialect_not_routed")


async def resolve_grants(core: Core, tenant: str, asked: list[str]) -> list[str]:
    servers = await core.feature(Gateway).tool_servers(tenant) if asked else []
    try:
        return list(mcp.resolve_grants(asked, {server.name: server.tools for server in servers}))
    except Problem as problem:
        problem.detail = ". ".join([problem.detail, *(s.unavailable for s in servers if s.unavailable)])
        raise


def check_runnable(agent: Agent, profile: Profile, release: Release) -> None:
    if not profile.verified:
        detail = (
            f"Version {profile.version} of profile {profile.name!r} has not passed conformance. "
            f"Run `pinfold harness verify {profile.name} --wait`."
        )
        raise Problem(409, "not_verified", detail)
    if agent.grants and not (release.mcp and "mcp_http" in profile.declared):
        why = "does not declare mcpCapabilities.http" if release.mcp else "was registered with --no-mcp"
        detail = f"Profile {profile.name!r} {why}, so it cannot be handed tools. Remove the agent's grants."
        raise Problem(409, "tools_not_supported", detail)


def launch(contract: Contract) -> dict[str, Any]:
    """The pins that a release decides."""
    return {
        "image": contract.image,
        "command": (contract.entrypoint, *contract.args),
        "working_directory": contract.working_directory,
        "model_wires": contract.model_wires,
    }


async def pins_for_session(core: Core, tenant: str, name: str) -> Pins:
    def read(db: Db) -> tuple[Agent, Profile, Release]:
        agent = harnesses.agent(db, tenant, name)
        return agent, *harness(db, tenant, agent.harness)

    agent, profile, release = await core.store.read(read)
    if not agent.published:
        detail = f"Agent {agent.name!r} is not published. Run `pinfold agent publish {agent.name}`."
        raise Problem(409, "not_published", detail)
    check_runnable(agent, profile, release)
    check_route(core, tenant, agent.model, release)
    await releases.check_image(core, tenant, release)
    return Pins(
        **agent.model_dump(include=_SETTINGS),
        **launch(release),
        agent=agent.name,
        profile=profile.name,
        profile_version=profile.version,
        release=release.id,
        configuration=profile.configuration,
        route=agent.model,
    )
