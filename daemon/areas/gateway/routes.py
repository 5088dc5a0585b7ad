"""Routes for the gateway's catalog and its record of calls."""

from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services.gateway.gateway import Gateway
from pinfold.daemon.services.gateway.upstreams import open_to
from pinfold.protocols.acp.pins import first, later
from pinfold.protocols.api.agents import (
    CallQuery,
    Catalog,
    ModelCall,
    RouteSummary,
    TenantUsage,
    ToolCall,
)
from pinfold.protocols.api.pages import Page
from pinfold.store import gateway as calls


def routes(gateway: Gateway) -> Routes:
    api = Routes("Gateway")

    @api.get("/v1/catalog")
    async def get_catalog(call: Call) -> Catalog:
        """List the model routes and tools that this tenant may give to an agent."""
        models = open_to(gateway.usage.routes(), call.tenant)
        return Catalog(
            models=[
                RouteSummary(
                    name=name, model=r.model, dialects=first(r.dialects), later_dialects=later(r.dialects)
                )
                for name, r in models.items()
            ],
            tool_servers=await gateway.tool_servers(call.tenant),
        )

    @api.get("/v1/model-usage")
    async def get_model_usage(call: Call) -> TenantUsage:
        """Get the tokens that this tenant has spent in the current budget period."""
        since = gateway.usage.period_start()
        usage = await call.read(lambda db: calls.usage_since(db, call.tenant, since))
        return TenantUsage(
            **dict(usage), since=since, token_budget=gateway.usage.limits().of_tenant(call.tenant)
        )

    @api.get("/v1/model-calls")
    async def list_model_calls(call: Call, query: CallQuery) -> Page[ModelCall]:
        """List model calls, newest first."""
        return await call.read(lambda db: calls.model_calls(db, call.tenant, query))

    @api.get("/v1/tool-calls")
    async def list_tool_calls(call: Call, query: CallQuery) -> Page[ToolCall]:
        """List the tool calls that the daemon served or denied, newest first."""
        return await call.read(lambda db: calls.tool_calls(db, call.tenant, query))

    return api
