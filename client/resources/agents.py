"""Routes for agents, and for the record of what they spent and called."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.agents import Agent, Catalog, ModelCall, TenantUsage, ToolCall
from pinfold.protocols.api.pages import Page
from pinfold.resource import Resource, W, endpoint


class Agents(Resource[W]):
    @endpoint
    def create(self, agent: Body) -> Ask[Agent]:
        """Create an agent from a `NewAgent`."""
        return Ask("POST", path("agents"), Agent, agent)

    @endpoint
    def get(self, name: str) -> Ask[Agent]:
        return Ask("GET", path("agents", name), Agent)

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Agent]]:
        return Ask("GET", path("agents"), Page[Agent], query={"cursor": cursor, "limit": limit})

    @endpoint
    def update(self, name: str, patch: Body) -> Ask[Agent]:
        """Change an agent with an `AgentPatch`."""
        return Ask("PATCH", path("agents", name), Agent, patch)

    @endpoint
    def publish(self, name: str) -> Ask[Agent]:
        return Ask("POST", path("agents", name, "publish"), Agent)

    @endpoint
    def delete(self, name: str) -> Ask[Agent]:
        return Ask("DELETE", path("agents", name), Agent)

    @endpoint
    def catalog(self) -> Ask[Catalog]:
        return Ask("GET", path("catalog"), Catalog)

    @endpoint
    def usage(self) -> Ask[TenantUsage]:
        return Ask("GET", path("model-usage"), TenantUsage)

    @endpoint
    def model_calls(
        self, *, session: str | None = None, cursor: str | None = None, limit: int | None = None
    ) -> Ask[Page[ModelCall]]:
        query = {"session": session, "cursor": cursor, "limit": limit}
        return Ask("GET", path("model-calls"), Page[ModelCall], query=query)

    @endpoint
    def tool_calls(
        self, *, session: str | None = None, cursor: str | None = None, limit: int | None = None
    ) -> Ask[Page[ToolCall]]:
        query = {"session": session, "cursor": cursor, "limit": limit}
        return Ask("GET", path("tool-calls"), Page[ToolCall], query=query)
