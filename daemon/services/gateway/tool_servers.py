"""A client of one upstream MCP server over HTTP. Each session has its own, so no state is shared."""

import itertools
import json
from contextlib import suppress

import httpx
import trio

from pinfold.daemon.config.agents import ToolServer
from pinfold.daemon.services.gateway.upstreams import chunks_of, read_key
from pinfold.daemon.services.outbound import failure_reason
from pinfold.protocols.acp.framing import Json
from pinfold.protocols.gateway import mcp
from pinfold.protocols.gateway.redaction import Redactor
from pinfold.protocols.gateway.sse import EventData
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem

MAX_REPLY_BYTES = 16 * MB
MAX_PAGES = 100
#: A tool may run for long, but a list of tools is waited for by a user or by a starting agent.
LIST_SECONDS = 20
GOODBYE_SECONDS = 1


class _SessionExpired(Exception):
    pass


class RemoteTools:
    """Raises `RpcError` for the server's own errors, and `Problem` when it cannot be talked to."""

    def __init__(self, http: httpx.AsyncClient, name: str, server: ToolServer) -> None:
        self._http, self._name, self.server = http, name, server
        self._ids = itertools.count(1)
        self._greeting = trio.Lock()
        self._greeted = False
        self._session: dict[str, str] = {}

    async def tools(self) -> list[Json]:
        found: list[Json] = []
        params: Json = {}
        with trio.move_on_after(min(LIST_SECONDS, self.server.timeout_seconds)):
            for _ in range(MAX_PAGES):
                page = await self._request("tools/list", params)
                if not isinstance(tools := page.get("tools"), list):
                    raise self._trouble("sent no list of tools")
                found += [one for one in tools if isinstance(one, dict) and isinstance(one.get("name"), str)]
                if not page.get("nextCursor"):
                    return found
                params = {"cursor": page["nextCursor"]}
        raise self._trouble("did not finish listing its tools")

    async def call(self, tool: str, arguments: Json) -> Json:
        with trio.move_on_after(self.server.timeout_seconds):
            return await self._request("tools/call", {"name": tool, "arguments": arguments})
        raise self._trouble(f"did not answer in {self.server.timeout_seconds:g} s")

    async def aclose(self) -> None:
        if "mcp-session-id" in self._session:
            with trio.move_on_after(GOODBYE_SECONDS, shield=True), suppress(httpx.HTTPError, Problem):
                headers = self._headers(await read_key(self._name, self.server))
                await self._http.delete(self.server.url, headers=headers)

    def _trouble(self, what: str) -> Problem:
        return Problem(
            502, "tool_server_unavailable", f"Tool server {self._name!r} {what}. Tell the operator."
        )

    def _headers(self, key: str | None) -> dict[str, str]:
        headers = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
        return headers | self._session | ({"authorization": f"Bearer {key}"} if key else {})

    async def _request(self, method: str, params: Json) -> Json:
        # A 404 means that the request was not run, so even a call is safe to send again.
        for _ in range(2):
            try:
                await self._greet()
                return await self._post({"id": next(self._ids), "method": method, "params": params})
            except _SessionExpired:
                self._greeted = False
        raise self._trouble("keeps forgetting its session")

    async def _greet(self) -> None:
        async with self._greeting:
            if self._greeted:
                return
            self._session = {}
            client = {"name": "pinfold", "version": "1"}
            params = {"protocolVersion": mcp.VERSIONS[0], "capabilities": {}, "clientInfo": client}
            agreed = await self._post({"id": next(self._ids), "method": "initialize", "params": params})
            if agreed.get("protocolVersion") in mcp.VERSIONS:
                self._session["mcp-protocol-version"] = agreed["protocolVersion"]
            await self._post({"method": "notifications/initialized"})
            self._greeted = True

    async def _post(self, message: Json) -> Json:
        key = await read_key(self._name, self.server)
        headers, content = self._headers(key), json.dumps({"jsonrpc": "2.0", **message})
        try:
            async with self._http.stream("POST", self.server.url, headers=headers, content=content) as reply:
                if reply.status_code == 404 and "mcp-session-id" in headers:
                    raise _SessionExpired
                if not reply.is_success:
                    raise self._trouble(f"answered HTTP {reply.status_code}")
                if (session := reply.headers.get("mcp-session-id")) and session.isascii():
                    self._session["mcp-session-id"] = session
                return await self._result(reply, message["id"], Redactor(key)) if "id" in message else {}
        except httpx.HTTPError as error:
            raise self._trouble(
                f"could not be reached ({failure_reason(error) or type(error).__name__})"
            ) from None

    async def _result(self, reply: httpx.Response, request_id: int, redactor: Redactor) -> Json:
        streamed = reply.headers.get("content-type", "").startswith("text/event-stream")
        events, body = EventData(MAX_REPLY_BYTES), bytearray()
        async with chunks_of(reply) as chunks:
            async for chunk in chunks:
                if not streamed:
                    body += redactor.feed(chunk)
                for data in events.feed(redactor.feed(chunk)) if streamed else ():
                    if (result := mcp.read_result(data, request_id)) is not None:
                        return result
                if events.overflowed or len(body) > MAX_REPLY_BYTES:
                    raise self._trouble(f"sent a reply of over {MAX_REPLY_BYTES // MB} MB")
        if (result := mcp.read_result(bytes(body) + redactor.flush(), request_id)) is None:
            raise self._trouble("sent something that is not an MCP reply")
        return result


class ProbeTool:
    """The tool that conformance grants."""

    async def tools(self) -> list[Json]:
        schema = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
        about = {"description": "Returns the word, reversed.", "annotations": {"readOnlyHint": True}}
        return [{"name": mcp.PROBE_TOOL, "inputSchema": schema, **about}]

    async def call(self, tool: str, arguments: Json) -> Json:
        return mcp.text_result(str(arguments.get("word", ""))[::-1])
