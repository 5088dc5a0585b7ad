"""A session's ways out: the model gateway, its granted tools, and the operator's list of hosts."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.services.gateway.model_proxy import ModelProxy
from pinfold.daemon.services.gateway.tool_proxy import ToolProxy
from pinfold.daemon.services.gateway.tool_servers import open_connections
from pinfold.daemon.services.gateway.usage import Caller, UsageRecorder
from pinfold.daemon.workers.streams import GuestListener, egress
from pinfold.isolation.net.http_server import Handler, serve_http
from pinfold.protocols.acp.framing import Json, member
from pinfold.protocols.acp.pins import MODEL_PORT, TOOL_PORT, Pins, environment
from pinfold.protocols.gateway import mcp

_NOT_PROXIED = dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost")


class SessionEndpoints:
    def __init__(self, usage: UsageRecorder, pins: Pins, token: str, hosts: Sequence[str]) -> None:
        self._usage, self._pins, self._token, self._hosts = usage, pins, token, hosts

    def mcp_servers(self, initialized: Json) -> list[Json]:
        if not (self._pins.grants and member(initialized, "agentCapabilities", "mcpCapabilities", "http")):
            return []
        url = f"http://127.0.0.1:{TOOL_PORT}{mcp.PATH}"
        headers = [{"name": "Authorization", "value": f"Bearer {self._token}"}]
        return [{"type": "http", "name": mcp.SERVER_NAME, "url": url, "headers": headers}]

    @asynccontextmanager
    async def open(self, live: LiveSession, *, resumed: bool) -> AsyncIterator[dict[str, str]]:
        """Serve the endpoints, and yield the variables that point at them. The listeners are the worker's, and stay."""
        caller = Caller(live.tenant, live.id, self._pins, self._token, live.record)
        if resumed:
            await self._usage.recall(caller)
        variables = environment(self._pins, self._token)
        handlers: dict[int, Handler] = {MODEL_PORT: ModelProxy(self._usage, caller)}
        async with AsyncExitStack() as stack:
            if self._pins.grants:
                connections = await stack.enter_async_context(open_connections(self._usage))
                handlers[TOOL_PORT] = ToolProxy(self._usage, caller, connections)
            for port in handlers:
                await live.box.listen(port)
            if self._hosts:
                proxy = egress(live.box, self._hosts, live.note_refusal, known=live.position.refusals)
                variables |= await stack.enter_async_context(proxy) | _NOT_PROXIED
            async with trio.open_nursery() as nursery:
                for port, handler in handlers.items():
                    nursery.start_soon(serve_http, GuestListener(live.box, port), handler)
                yield variables
                nursery.cancel_scope.cancel()
