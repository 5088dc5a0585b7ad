"""Routes for agents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pinfold.daemon.areas.agents import bindings
from pinfold.daemon.areas.harnesses import launch
from pinfold.daemon.config.agents import ModelRoute
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services.gateway.gateway import Gateway
from pinfold.daemon.services.secrets import Secrets
from pinfold.protocols.api.agents import Agent, AgentPatch, NewAgent
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.api.variables import laid_over
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import Shape
from pinfold.protocols.problems import invalid
from pinfold.scheduler.machine import Scheduler
from pinfold.store import harnesses
from pinfold.store.db import Db


def routes(
    gateway: Gateway,
    secrets: Secrets,
    scheduler: Scheduler,
    models: Callable[[], Mapping[str, ModelRoute]],
    shape_table: Callable[[], Sequence[Shape]],
) -> Routes:
    api = Routes("Agents")

    @api.post("/v1/agents")
    async def create_agent(call: Call, body: NewAgent) -> Agent:
        """Create an agent. It takes no session until it is published."""
        tenant = call.tenant
        profile, release = await call.read(lambda db: launch.harness(db, tenant, body.harness))
        launch.check_route(models(), tenant, body.model, release)
        await secrets.variables(tenant, body.secrets)
        fields: dict[str, Any] = dict(body) | {
            **laid_over(body),
            "harness": profile.name,
            "shape": launch.shape_name(shape_table(), scheduler, body.shape),
            "grants": await bindings.resolve_grants(gateway, tenant, body.grants),
        }
        return await call.commit(
            lambda db: harnesses.put_agent(db, tenant, Agent(**fields, id=new_id("agt"), created_at=db.now))
        )

    @api.get("/v1/agents")
    async def list_agents(call: Call, query: PageQuery) -> Page[Agent]:
        """List agents, newest first."""
        return await call.read(lambda db: harnesses.agents(db, call.tenant, query))

    @api.get("/v1/agents/<name>")
    async def get_agent(call: Call, name: str) -> Agent:
        """Get an agent by name or id."""
        return await call.read(lambda db: harnesses.agent(db, call.tenant, name))

    @api.patch("/v1/agents/<name>")
    async def update_agent(call: Call, name: str, body: AgentPatch) -> Agent:
        """Change an agent, for sessions opened from now on. Moving it to another profile unpublishes it."""
        tenant = call.tenant
        before = await call.read(lambda db: harnesses.agent(db, tenant, name))
        profile, release = await call.read(
            lambda db: launch.harness(db, tenant, body.harness or before.harness)
        )
        changes = body.model_dump(exclude_none=True, exclude={"clear", "harness", "env", "secrets", "unset"})
        changes |= dict.fromkeys(body.clear)
        if profile.name != before.harness:
            changes |= {"harness": profile.name, "published": False}
        if changes.keys() & {"harness", "model"}:
            launch.check_route(models(), tenant, changes.get("model", before.model), release)
        if body.shape is not None:
            changes["shape"] = launch.shape_name(shape_table(), scheduler, body.shape)
        if body.grants is not None:
            changes["grants"] = await bindings.resolve_grants(gateway, tenant, body.grants)
        await secrets.variables(tenant, body.secrets)

        def write(db: Db) -> Agent:
            agent = harnesses.agent(db, tenant, before.id).model_copy(update=changes, deep=True)
            for variable in body.unset:
                if (agent.env.pop(variable, None), agent.secrets.pop(variable, None)) == (None, None):
                    raise invalid("unset", f"names {variable}, which the agent does not set")
            return harnesses.put_agent(db, tenant, agent.model_copy(update=laid_over(agent, body)))

        return await call.commit(write)

    @api.post("/v1/agents/<name>/publish", status=200)
    async def publish_agent(call: Call, name: str) -> Agent:
        """Let sessions be opened with an agent. Its profile's newest version must have passed conformance."""

        def write(db: Db) -> Agent:
            agent = harnesses.agent(db, call.tenant, name)
            bindings.check_runnable(agent, *launch.harness(db, call.tenant, agent.harness))
            return harnesses.put_agent(db, call.tenant, agent.model_copy(update={"published": True}))

        return await call.commit(write)

    @api.delete("/v1/agents/<name>")
    async def delete_agent(call: Call, name: str) -> Agent:
        """Delete an agent. Its running sessions go on."""
        return await call.commit(lambda db: harnesses.remove_agent(db, call.tenant, name))

    return api
