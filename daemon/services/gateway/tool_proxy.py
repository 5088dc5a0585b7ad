"""The tool proxy: `checkfu-control`, an MCP server that has exactly the tools granted to one agent."""

import hashlib
import json
import logging
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import UTC, datetime

import trio

from pinfold.daemon.services.gateway.tool_servers import Connections, ProbeTool, ToolSource
from pinfold.daemon.services.gateway.upstreams import ToolServerFault, permitted
from pinfold.daemon.services.gateway.usage import MAX_PARALLEL_CALLS, Caller, UsageRecorder
from pinfold.isolation.net.http_server import Exchange
from pinfold.protocols.acp import framing
from pinfold.protocols.acp.events import TOOL_UNAVAILABLE
from pinfold.protocols.acp.framing import Json
from pinfold.protocols.api.agents import ToolCall
from pinfold.protocols.gateway import mcp
from pinfold.protocols.gateway.mcp import RpcError
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem

MAX_REQUEST_BYTES = 4 * MB
#: A request this small is read at once, so that a cancel does not wait behind the calls that it would end.
MAX_CANCEL_BYTES = 4096

log = logging.getLogger(__name__)


class ToolProxy:
    def __init__(self, usage: UsageRecorder, caller: Caller, connections: Connections) -> None:
        self._usage, self._caller, self._connections = usage, caller, connections
        self._granted = mcp.servers_by_tool(caller.pins.grants)
        self._open: dict[trio.CancelScope, int | str] = {}
        self._slots = trio.Semaphore(MAX_PARALLEL_CALLS)

    async def __call__(self, exchange: Exchange) -> None:
        try:
            if exchange.path != mcp.PATH:
                raise Problem(404, "unknown_path", f"The MCP endpoint is {mcp.PATH}.")
            exchange.require_token(self._caller.token)
            if exchange.method != "POST":
                raise Problem(405, "method_not_allowed", "This server takes only POST, and opens no stream.")
            answer = await self._receive(exchange)
            await exchange.reply(202 if answer is None else 200, answer)
        except Problem as problem:
            await exchange.reply(problem.status, framing.error(None, framing.INVALID_REQUEST, problem.detail))
        except RpcError as error:
            await exchange.reply(400, framing.error(None, error.code, error.message))

    async def _receive(self, exchange: Exchange) -> Json | None:
        if int(exchange.headers.get("content-length", MAX_REQUEST_BYTES)) > MAX_CANCEL_BYTES:
            async with self._slots:
                return await self._serve(await exchange.body(MAX_REQUEST_BYTES), nullcontext())
        body = await exchange.body(MAX_CANCEL_BYTES)
        if (cancelled := mcp.read_cancel(body)) is None:
            return await self._serve(body, self._slots)
        # Two clients in one sandbox may use the same id, and then it is unknown whose is meant.
        if len(scopes := [scope for scope, named in self._open.items() if named == cancelled]) == 1:
            scopes[0].cancel()
        return None

    async def _serve(self, body: bytes, slot: AbstractAsyncContextManager[None]) -> Json | None:
        if (request := mcp.read_request(body)) is None:
            return None
        with trio.CancelScope() as scope:
            self._open[scope] = request.id
            try:
                async with slot:
                    return await self._answer(request)
            finally:
                del self._open[scope]
        return framing.error(request.id, mcp.CANCELLED, "The request was cancelled.")

    async def _answer(self, request: mcp.Request) -> Json:
        try:
            match request.method:
                case "initialize":
                    return framing.result(request.id, mcp.greeting(request.params))
                case "ping":
                    return framing.result(request.id, {})
                case "tools/list":
                    return framing.result(request.id, {"tools": await self._list()})
                case "tools/call":
                    return framing.result(request.id, await self._call(*mcp.read_call(request.params)))
            raise RpcError(framing.METHOD_NOT_FOUND, "This server has only tools.")
        except RpcError as error:
            return framing.error(request.id, error.code, error.message)

    async def _source(self, name: str) -> ToolSource:
        if name == mcp.PROBE_SERVER:
            return ProbeTool()
        server = permitted(self._usage.servers(), "tool server", name, self._caller.tenant)
        return await self._connections.to(name, server)

    async def _list(self) -> list[Json]:
        self._caller.count_call()
        listed = []
        for server in sorted(set(self._granted.values())):
            try:
                tools = await (await self._source(server)).tools()
            except (Problem, RpcError) as error:
                # One server that is down must not take the others' tools with it.
                log.warning(
                    "session %s goes without the tools of %s: %s", self._caller.session, server, error
                )
                if self._caller.record:
                    await self._caller.record(TOOL_UNAVAILABLE, {"server": server, "detail": str(error)})
            else:
                listed += [tool for tool in tools if self._granted.get(tool["name"]) == server]
        return listed

    async def _call(self, tool: str, arguments: Json) -> Json:
        self._caller.count_call()
        server = self._granted.get(tool)
        canonical = json.dumps(arguments, sort_keys=True, separators=(",", ":")).encode()
        entry = ToolCall(
            id=new_id("tcall"),
            session=self._caller.session,
            server=server,
            tool=tool,
            arguments_digest=f"sha256:{hashlib.sha256(canonical).hexdigest()}",
            started_at=timestamp(datetime.now(UTC)),
            outcome="interrupted",
        )
        outcome = "denied"
        try:
            if server is None:
                raise RpcError(framing.INVALID_PARAMS, f"This agent was granted no tool {tool!r}.")
            source = await self._source(server)
            outcome = "interrupted"
            await self._usage.begin(self._caller, entry)
            try:
                result = await source.call(tool, arguments)
            except (Problem, RpcError) as error:
                if not (isinstance(error, ToolServerFault) and error.may_have_acted):
                    outcome = "failed"
                raise
            outcome = "served"
            return result
        except Problem as problem:
            # Report it as a tool's result, so that the model hears why and can go on.
            return mcp.text_result(problem.detail, is_error=True)
        finally:
            await self._usage.finish(self._caller, entry.model_copy(update={"outcome": outcome}))
