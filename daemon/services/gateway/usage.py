"""What all sessions share: the record of calls, each tenant's budget, and connections to upstreams."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import httpx
import trio

from pinfold.daemon.config.agents import Budgets, ModelRoute, ToolServer
from pinfold.daemon.services.outbound import Outbound
from pinfold.protocols.acp.pins import Pins
from pinfold.protocols.api.agents import ModelCall, ToolCall
from pinfold.protocols.gateway import budgets
from pinfold.protocols.gateway.budgets import Account
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store import gateway as calls
from pinfold.store.store import Store

#: Model calls and tool calls together. It bounds the record of calls where no budget does.
MAX_CALLS_PER_SESSION = 100_000
#: The limit on model calls, and on tool calls, in each session. More wait their turn, with their bodies unread.
MAX_PARALLEL_CALLS = 8
RECORD_SECONDS = 2

#: Adds an event to a session's log.
Recorder = Callable[[str, dict[str, Any]], Awaitable[None]]
#: Sees the body of each model call, and delays the call for as long as it waits.
Tap = Callable[[bytes], Awaitable[None]]


@dataclass(slots=True)
class Caller:
    """The session that a model proxy and a tool proxy serve."""

    tenant: str
    session: str
    pins: Pins
    token: str = field(repr=False)
    record: Recorder | None = None
    calls: int = 0
    #: The tokens that the session spent under an earlier daemon.
    tokens_spent: int = 0

    def count_call(self) -> None:
        self.calls += 1
        if self.calls > MAX_CALLS_PER_SESSION:
            detail = f"A session may make {MAX_CALLS_PER_SESSION:,} calls. Open a new session."
            raise Problem(403, "call_limit", detail)


class UsageRecorder:
    def __init__(
        self,
        store: Store,
        outbound: Outbound,
        routes: Callable[[], Mapping[str, ModelRoute]],
        servers: Callable[[], Mapping[str, ToolServer]],
        limits: Callable[[], Budgets],
    ) -> None:
        self.routes, self.servers, self.limits = routes, servers, limits
        self.taps: dict[str, Tap] = {}
        self._store = store
        self._outbound = outbound
        self._accounts: dict[str, Account] = {}
        self._periods: dict[str, str] = {}
        self._loading = trio.Lock()
        self._settled = trio.Event()

    @cached_property
    def http(self) -> httpx.AsyncClient:
        client = httpx.AsyncClient(transport=self._outbound, timeout=None, trust_env=False)
        # A cookie that an upstream set for one tenant's call must not ride on another's.
        client.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        return client

    async def aclose(self) -> None:
        if "http" in vars(self):
            await self.http.aclose()

    def period_start(self) -> str:
        return timestamp(budgets.period_start(self.limits().period, datetime.now(UTC)))

    async def recall(self, caller: Caller) -> None:
        """Count what a session did under an earlier daemon against its limits."""
        who = caller.tenant, caller.session
        usage, tools = await self._store.read(
            lambda db: (calls.session_usage(db, *who), calls.count_tool_calls(db, *who))
        )
        caller.calls, caller.tokens_spent = usage.calls + tools, usage.charged_tokens

    async def tenant_account(self, tenant: str) -> Account:
        remedy = f"It is renewed each {self.limits().period}, and the operator can raise it under [budgets]."
        fresh = Account(f"Tenant {tenant!r}", remedy, self.limits().of_tenant(tenant))
        account, since = self._accounts.setdefault(tenant, fresh), self.period_start()
        account.limit = fresh.limit  # The config may have been reloaded.
        if account.limit is not None and self._periods.get(tenant) != since:
            async with self._loading:
                if self._periods.get(tenant) != since:
                    usage = await self._store.read(lambda db: calls.usage_since(db, tenant, since))
                    account.spent, self._periods[tenant] = usage.charged_tokens, since
        return account

    async def reserve(self, accounts: list[Account], tokens: int) -> None:
        while not budgets.reserve(accounts, tokens):
            await self._settled.wait()

    def settle(self, accounts: list[Account], reserved: int, spent: int) -> None:
        budgets.settle(accounts, reserved, spent)
        self._settled.set()
        self._settled = trio.Event()

    async def begin(self, caller: Caller, call: ModelCall | ToolCall) -> None:
        """Record a call's start. Nothing goes upstream until this is committed, so no crash can hide a call."""
        await self._store.write(lambda db: calls.record(db, caller.tenant, call))

    async def finish(self, caller: Caller, call: ModelCall | ToolCall) -> None:
        with trio.CancelScope(shield=True):
            await self._store.write(lambda db: calls.record(db, caller.tenant, call))
        if caller.record:
            kind = "model.call" if isinstance(call, ModelCall) else "tool.call"
            # Clients hang up as soon as they have read a stream's last event, and that cancels us.
            with trio.move_on_after(RECORD_SECONDS, shield=True):
                await caller.record(kind, call.model_dump(mode="json"))
