"""Where tools come from: the operator's servers, and the probe of conformance."""

import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Protocol

import trio

from pinfold.daemon.config.agents import ToolServer
from pinfold.daemon.services.gateway.usage import UsageRecorder
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.acp.framing import Json
from pinfold.protocols.gateway import mcp

if TYPE_CHECKING:
    from pinfold.daemon.services.gateway.mcp_client import McpClient


class ToolSource(Protocol):
    async def tools(self) -> list[Json]: ...

    async def call(self, tool: str, arguments: Json) -> Json: ...


class Connections:
    """One session's connections to tool servers. Each session has its own, so no state is shared."""

    def __init__(self, nursery: trio.Nursery, usage: UsageRecorder) -> None:
        self._nursery, self._usage = nursery, usage
        self._clients: dict[str, McpClient] = {}

    async def to(self, name: str, server: ToolServer) -> ToolSource:
        # The SDK takes a second and 40 MB to load, so only a daemon that uses a tool server loads it.
        if not self._clients:
            await in_thread(importlib.import_module, f"{__package__}.mcp_client")
        from pinfold.daemon.services.gateway.mcp_client import McpClient

        if name in self._clients and self._clients[name].server != server:
            self._clients.pop(name).retire()  # The config was reloaded.
        if name not in self._clients:
            self._clients[name] = McpClient(self._nursery, self._usage.http, name, server)
        return self._clients[name]


@asynccontextmanager
async def open_connections(usage: UsageRecorder) -> AsyncIterator[Connections]:
    async with trio.open_nursery() as nursery:
        yield Connections(nursery, usage)
        nursery.cancel_scope.cancel()


class ProbeTool:
    """The tool that conformance grants."""

    async def tools(self) -> list[Json]:
        schema = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
        about = {"description": mcp.PROBE_DESCRIPTION, "annotations": {"readOnlyHint": True}}
        return [{"name": mcp.PROBE_TOOL, "inputSchema": schema, **about}]

    async def call(self, tool: str, arguments: Json) -> Json:
        return mcp.text_result(str(arguments.get("word", ""))[::-1])
