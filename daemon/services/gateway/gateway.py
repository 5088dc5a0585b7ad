"""The gateway as the areas see it: the tools that it offers, and the calls that it has served."""

from collections.abc import Callable

import trio

from pinfold.daemon.config.host import RetentionSettings
from pinfold.daemon.services import bulk
from pinfold.daemon.services.gateway.tool_servers import open_connections
from pinfold.daemon.services.gateway.upstreams import open_to
from pinfold.daemon.services.gateway.usage import UsageRecorder
from pinfold.daemon.services.retention import cutoff
from pinfold.protocols.api.agents import CallQuery, ToolServerSummary
from pinfold.protocols.gateway.mcp import RpcError
from pinfold.protocols.problems import Problem
from pinfold.store import gateway as calls
from pinfold.store.store import Store


class Gateway:
    def __init__(
        self, store: Store, usage: UsageRecorder, retention: Callable[[], RetentionSettings]
    ) -> None:
        self._store = store
        self._retention = retention
        self.usage = usage

    async def tool_servers(self, tenant: str) -> list[ToolServerSummary]:
        """Each server that is open to the tenant, with the tools that it has now."""
        servers, found = open_to(self.usage.servers(), tenant), dict[str, ToolServerSummary]()

        async def ask(name: str) -> None:
            remote = await connections.to(name, servers[name])
            try:
                found[name] = ToolServerSummary(name=name, tools=[t["name"] for t in await remote.tools()])
            except (Problem, RpcError) as error:
                found[name] = ToolServerSummary(name=name, tools=[], unavailable=str(error))

        async with open_connections(self.usage) as connections, trio.open_nursery() as nursery:
            for name in servers:
                nursery.start_soon(ask, name)
        return [found[name] for name in servers]

    async def served_a_tool_call(self, tenant: str, session: str) -> bool:
        page = await self._store.read(lambda db: calls.tool_calls(db, tenant, CallQuery(session=session)))
        return any(call.outcome == "served" for call in page.items)

    async def sweep(self) -> None:
        # The current period's calls are what its budget is counted from.
        before = min(cutoff(self._retention().days), self.usage.period_start())
        await bulk.write_until_done(self._store, lambda db: calls.forget_before(db, before))
