"""What an agent may be bound to. It is checked when the agent is made, and again for each session."""

from collections.abc import Callable, Mapping

from pinfold.daemon.areas.harnesses import launch
from pinfold.daemon.config.agents import ModelRoute
from pinfold.daemon.services.gateway.gateway import Gateway
from pinfold.protocols.acp.pins import Pins
from pinfold.protocols.api.agents import Agent
from pinfold.protocols.api.harnesses import Profile, Release
from pinfold.protocols.gateway import mcp
from pinfold.protocols.problems import Problem
from pinfold.store import harnesses
from pinfold.store.db import Db
from pinfold.store.store import Store

_SETTINGS = {
    "shape",
    "token_budget",
    "grants",
    "permissions",
    "idle_seconds",
    "turn_seconds",
    "total_seconds",
    "env",
    "secrets",
}


async def resolve_grants(gateway: Gateway, tenant: str, asked: list[str]) -> list[str]:
    servers = await gateway.tool_servers(tenant) if asked else []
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


async def pins_for_session(
    store: Store, models: Callable[[], Mapping[str, ModelRoute]], tenant: str, name: str
) -> Pins:
    def read(db: Db) -> tuple[Agent, Profile, Release]:
        agent = harnesses.agent(db, tenant, name)
        return agent, *launch.harness(db, tenant, agent.harness)

    agent, profile, release = await store.read(read)
    if not agent.published:
        detail = f"Agent {agent.name!r} is not published. Run `pinfold agent publish {agent.name}`."
        raise Problem(409, "not_published", detail)
    check_runnable(agent, profile, release)
    launch.check_route(models(), tenant, agent.model, release)
    return Pins(
        **agent.model_dump(include=_SETTINGS),
        **launch.pins(release),
        agent=agent.name,
        profile=profile.name,
        profile_version=profile.version,
        release=release.id,
        runtime_digest=release.runtime_digest,
        configuration=profile.configuration,
        route=agent.model,
    )
