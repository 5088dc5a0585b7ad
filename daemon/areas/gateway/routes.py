"""The gateway as the daemon's other areas see it, and the routes for its ledger."""

from datetime import UTC, datetime, timedelta

import trio

from pinfold.daemon.core import Core
from pinfold.daemon.features import Feature
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services.gateway.tool_servers import RemoteTools
from pinfold.daemon.services.gateway.upstreams import open_to
from pinfold.daemon.services.gateway.usage import UsageRecorder
from pinfold.protocols.api.agents import (
    CallQuery,
    Catalog,
    ModelCall,
    RouteSummary,
    TenantUsage,
    ToolCall,
    ToolServerSummary,
)
from pinfold.protocols.api.pages import Page
from pinfold.protocols.gateway.mcp import RpcError
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store import gateway as calls

routes = Routes("Gateway")


@routes.get("/v1/catalog")
async def get_catalog(call: Call) -> Catalog:
    """List the model routes and tools that this tenant may give to an agent."""
    models = open_to(call.core.config.models, call.tenant)
    return Catalog(
        models=[
            RouteSummary(name=name, model=r.model, dialects=list(r.dialects)) for name, r in models.items()
        ],
        tool_servers=await call.core.feature(Gateway).tool_servers(call.tenant),
    )


@routes.get("/v1/model-usage")
async def get_model_usage(call: Call) -> TenantUsage:
    """Get the tokens that this tenant has spent in the current budget period."""
    ledger = call.core.feature(Gateway).ledger
    since = ledger.period_start()
    usage = await call.read(lambda db: calls.usage_since(db, call.tenant, since))
    return TenantUsage(**dict(usage), since=since, token_budget=ledger.limits.of_tenant(call.tenant))


@routes.get("/v1/model-calls")
async def list_model_calls(call: Call, query: CallQuery) -> Page[ModelCall]:
    """List model calls, newest first."""
    return await call.read(lambda db: calls.model_calls(db, call.tenant, query))


@routes.get("/v1/tool-calls")
async def list_tool_calls(call: Call, query: CallQuery) -> Page[ToolCall]:
    """List the tool calls that the daemon served or denied, newest first."""
    return await call.read(lambda db: calls.tool_calls(db, call.tenant, query))


class Gateway(Feature):
    routes = (routes,)

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.ledger = UsageRecorder(core.store, core.config.models, core.config.tools, core.config.budgets)

    def reconfigure(self) -> None:
        ledger, config = self.ledger, self.core.config
        ledger.routes, ledger.servers, ledger.limits = config.models, config.tools, config.budgets

    async def serve(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await self.ledger.aclose()

    async def sweep(self) -> None:
        expired = timestamp(datetime.now(UTC) - timedelta(days=self.core.config.retention.days))
        # The current period's calls are what its budget is counted from.
        before = min(expired, self.ledger.period_start())
        while await self.core.store.write(lambda db: calls.forget_before(db, before)):
            pass

    async def tool_servers(self, tenant: str) -> list[ToolServerSummary]:
        """Each server that is open to the tenant, with the tools that it has now."""
        servers, found = open_to(self.ledger.servers, tenant), {}

        async def ask(name: str) -> None:
            remote = RemoteTools(self.ledger.http, name, servers[name])
            try:
                found[name] = ToolServerSummary(name=name, tools=[t["name"] for t in await remote.tools()])
            except (Problem, RpcError) as error:
                found[name] = ToolServerSummary(name=name, tools=[], unavailable=str(error))
            finally:
                await remote.aclose()

        async with trio.open_nursery() as nursery:
            for name in servers:
                nursery.start_soon(ask, name)
        return [found[name] for name in servers]
