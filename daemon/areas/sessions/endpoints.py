"""A session's ways out: the model gateway, its granted tools, and the operator's list of hosts."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import trio

from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.services.gateway.model_proxy import ModelProxy
from pinfold.daemon.services.gateway.tool_proxy import ToolProxy
from pinfold.daemon.services.gateway.usage import Caller, UsageRecorder
from pinfold.isolation.net.http_server import serve_http
from pinfold.isolation.net.proxy import proxy_environment, serve_proxy
from pinfold.protocols.acp import events
from pinfold.protocols.acp.framing import Json, member
from pinfold.protocols.acp.pins import MODEL_PORT, TOOL_PORT, Pins, environment
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.gateway import mcp

_NOT_PROXIED = dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost")


class SessionEndpoints:
    def __init__(self, usage: UsageRecorder, hosts: Sequence[str], pins: Pins) -> None:
        self._usage, self._hosts, self._pins = usage, hosts, pins
        self._token = f"pfs_{secrets.token_urlsafe(32)}"

    def mcp_servers(self, initialized: Json) -> list[Json]:
        if not (self._pins.grants and member(initialized, "agentCapabilities", "mcpCapabilities", "http")):
            return []
        url = f"http://127.0.0.1:{TOOL_PORT}{mcp.PATH}"
        headers = [{"name": "Authorization", "value": f"Bearer {self._token}"}]
        return [{"type": "http", "name": mcp.SERVER_NAME, "url": url, "headers": headers}]

    @asynccontextmanager
    async def open(self, live: LiveSession) -> AsyncIterator[dict[str, str]]:
        """Serve the doors, and give the environment that leads to them."""
        ledger, box = self._usage, live.box
        caller = Caller(live.tenant, live.id, self._pins, self._token, live.record)
        variables, tools = environment(self._pins, self._token), ToolProxy(ledger, caller)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve_http, await box.door(MODEL_PORT), ModelProxy(ledger, caller))
                if self._pins.grants:
                    nursery.start_soon(serve_http, await box.door(TOOL_PORT), tools)
                if self._hosts:
                    door = await box.door()
                    nursery.start_soon(serve_proxy, door, AllowList(self._hosts), partial(_refused, live))
                    variables |= proxy_environment(door) | _NOT_PROXIED
                yield variables
                nursery.cancel_scope.cancel()
        finally:
            await tools.aclose()


def _refused(live: LiveSession, endpoint: str) -> None:
    live.note(events.EGRESS_REFUSED, {"endpoint": endpoint})
