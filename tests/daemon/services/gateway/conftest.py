import secrets
from contextlib import AsyncExitStack
from types import SimpleNamespace

import httpx
import pytest
import trio

from pinfold.daemon.config.agents import Budgets
from pinfold.daemon.services.gateway.tool_proxy import ToolProxy
from pinfold.daemon.services.gateway.tool_servers import open_connections
from pinfold.daemon.services.gateway.usage import Caller, UsageRecorder
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.net.http_server import serve_http
from pinfold.protocols.acp.pins import Dialect, Pins
from pinfold.protocols.api.agents import CallQuery
from pinfold.store.store import open_store


class Gateway:
    """Endpoints as a session has them, but on this host's loopback, over a real store."""

    def __init__(self, store, nursery, stack):
        self.store, self._nursery, self._stack = store, nursery, stack

    def start(self, routes=None, servers=None, **budgets):
        self.servers = servers or {}
        self.ledger = UsageRecorder(
            self.store, Outbound(), lambda: routes or {}, lambda: self.servers, lambda: Budgets(**budgets)
        )
        self._stack.push_async_callback(self.ledger.aclose)

    async def open(self, kind, tenant="default", **pins):
        fixed = {"image": "i", "command": ("c",), "shape": "s", "model_wires": tuple(Dialect)}
        events = []

        async def record(kind, data):
            events.append((kind, data))

        caller = Caller(tenant, secrets.token_hex(), Pins(**fixed | pins), secrets.token_hex(), record)
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self._nursery.start_soon(serve_http, listener, kind(self.ledger, caller))
        port, headers = listener.socket.getsockname()[1], {"authorization": f"Bearer {caller.token}"}
        http = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False, verify=False
        )
        await self._stack.enter_async_context(http)
        return SimpleNamespace(http=http, port=port, caller=caller, events=events)

    async def open_tools(self, tenant="default", **pins):
        async def keep(task_status):
            with trio.CancelScope() as scope:
                async with open_connections(self.ledger) as connections:
                    task_status.started((connections, scope))
                    await trio.sleep_forever()

        connections, scope = await self._nursery.start(keep)
        session = await self.open(lambda *given: ToolProxy(*given, connections), tenant, **pins)
        session.end = scope.cancel
        return session

    async def recorded(self, query, session):
        caller = session.caller
        page = await self.store.read(lambda db: query(db, caller.tenant, CallQuery(session=caller.session)))
        return page.items[::-1]


@pytest.fixture
async def gateway(tmp_path):
    async with (
        open_store(tmp_path / "db") as store,
        AsyncExitStack() as stack,
        trio.open_nursery() as nursery,
    ):
        for name in ("default", "other"):
            await store.write(lambda db, name=name: db.insert("tenants", name=name, created_at=db.now))
        yield Gateway(store, nursery, stack)
        nursery.cancel_scope.cancel()
