"""E2B's routes for a sandbox's lifecycle.

In E2B only the timeout ends a sandbox, and its clock stops during a pause.
"""

import math
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import Field
from quart import Response

from pinfold.daemon.areas.e2b.keys import AccessKeys
from pinfold.daemon.areas.e2b.wire import Json, Message, checked, reply, unsupported
from pinfold.daemon.areas.sandboxes import reasons
from pinfold.daemon.areas.sandboxes.drafts import Drafts
from pinfold.daemon.areas.sandboxes.service import Sandboxes
from pinfold.daemon.config.e2b import E2bSettings
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.protocols.api.sandboxes import (
    MAX_SECONDS,
    NewSandbox,
    Sandbox,
    SandboxChange,
    SandboxQuery,
    SandboxState,
    Seconds,
)
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store import sandboxes as rows
from pinfold.store.db import Db

#: The SDKs turn features on according to this version.
ENVD_VERSION = "0.6.4"
#: The SDKs build addresses from this domain. Without one, they would point at E2B's cloud.
DOMAIN = "no-public-urls.invalid"
DEFAULT_SECONDS = 300
#: This is less than the minute after which the SDKs give up, so that they hear why.
START_SECONDS = 50
_AT_ONCE = 0.001
_STATES = {"running": (SandboxState.QUEUED, SandboxState.RUNNING), "paused": (SandboxState.PAUSED,)}


class Timeout(Message):
    #: 0 ends the sandbox now.
    timeout: float = Field(ge=0, le=MAX_SECONDS)


class Size(Message):
    timeout: Seconds = DEFAULT_SECONDS
    cpu_count: int | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")


class AutoResume(Message):
    enabled: bool = False


class Create(Size):
    template: str = Field(alias="templateID")
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    auto_pause: bool = False
    allow_internet_access: bool = Field(default=True, alias="allow_internet_access")
    auto_resume: AutoResume = AutoResume()
    network: Any = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None
    paused_retention_seconds: Any = None


class Listing(Message):
    metadata: str = ""
    state: list[str] = []
    next_token: str | None = None
    limit: int = 100
    order: Literal["asc", "desc"] = "desc"
    template: str | None = None
    started_after: str | None = None


def _refuse_any(asked: dict[str, object]) -> None:
    for what, value in asked.items():
        if value:
            raise unsupported(what)


def _request(body: Create, settings: E2bSettings) -> NewSandbox:
    _refuse_any(
        {
            "auto_resume": body.auto_resume.enabled,
            "E2B's network rules": body.network,
            "E2B's MCP gateway": body.mcp is not None,
            "workload identities": body.iam,
            "volumes": body.volume_mounts,
            "paused_retention": body.paused_retention_seconds,
        }
    )
    limits = {"vcpu": body.cpu_count, "memory_mb": body.memory_mb, "timeout_seconds": body.timeout}
    return checked(
        NewSandbox,
        image=settings.image_of(body.template),
        limits={name: value for name, value in limits.items() if value is not None},
        user="user",
        env=body.env_vars,
        labels=body.metadata,
        egress=None if body.allow_internet_access else [],
        idle_seconds=MAX_SECONDS,
        on_timeout="pause" if body.auto_pause else "remove",
    )


def _from_now(seconds: float) -> str:
    return timestamp(datetime.now(UTC) + timedelta(seconds=seconds))


def _view(sandbox: Sandbox) -> Json:
    is_paused = sandbox.state is SandboxState.PAUSED
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.image,
        "clientID": "pinfold",
        "envdVersion": ENVD_VERSION,
        "domain": DOMAIN,
        "state": "paused" if is_paused else "running",
        "startedAt": sandbox.created_at,
        "endAt": sandbox.expires_at or _from_now(0 if is_paused else sandbox.idle_seconds),
        "cpuCount": math.ceil(sandbox.resources.vcpu),
        "memoryMB": sandbox.resources.memory_mb,
        "diskSizeMB": sandbox.resources.disk_mb,
        "metadata": sandbox.labels,
        "lifecycle": {"autoResume": False, "onTimeout": "pause" if sandbox.on_timeout == "pause" else "kill"},
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def routes(
    sandboxes: Sandboxes, drafts: Drafts, keys: AccessKeys, settings: Callable[[], E2bSettings]
) -> Routes:
    api = Routes("E2B")

    def _existing(db: Db, call: Call, sandbox_id: str) -> Sandbox:
        if (found := sandboxes.view(rows.get(db, call.tenant, sandbox_id))).state is SandboxState.ENDED:
            raise reasons.not_running(found)
        return found

    def _opened(call: Call, sandbox: Sandbox, status: int) -> Response:
        if sandbox.state is not SandboxState.RUNNING:
            raise reasons.not_running(sandbox)
        tokens = {
            "envdAccessToken": keys.issue("access", call.token.id, sandbox.id),
            "trafficAccessToken": keys.issue("contexts", call.token.id, sandbox.id),
        }
        return reply(_view(sandbox) | tokens, status)

    async def _started(call: Call, made: Sandbox, query: object = None) -> Response:
        sandbox = await sandboxes.show(call.tenant, made.id, START_SECONDS)
        if sandbox.state is SandboxState.QUEUED:  # Its caller will never learn its id.
            await call.write(lambda db: sandboxes.stop(db, call.tenant, made.id, "remove", reasons.REMOVED))
        return _opened(call, sandbox, 201)

    @api.post("/sandboxes", refresh=_started)
    @api.post("/v2/sandboxes", refresh=_started)
    async def create(call: Call, body: Create) -> Sandbox | Response:
        draft = await drafts.of(call.tenant, _request(body, settings()))
        return await _started(call, await sandboxes.create(call.tenant, draft, call.commit))

    @api.post("/sandboxes/<sandbox_id>/connect")
    @api.post("/v2/sandboxes/<sandbox_id>/connect")
    async def connect(call: Call, sandbox_id: str, body: Size) -> Response:
        _refuse_any({"a way to resize a sandbox": body.cpu_count or body.memory_mb})

        def prolong(db: Db) -> Sandbox:
            sandbox = _existing(db, call, sandbox_id)
            never = sandbox.expires_at is None and sandbox.state is not SandboxState.PAUSED
            if never or (sandbox.expires_at or "") > _from_now(body.timeout):
                return sandbox
            return sandboxes.change(db, call.tenant, sandbox_id, SandboxChange(timeout_seconds=body.timeout))

        def resumed(start: Callable[[Db], Sandbox]) -> Awaitable[Sandbox]:
            """The timeout is set only if the resume is admitted."""
            return call.commit(lambda db: (prolong(db), start(db))[1])

        await sandboxes.resume(call.tenant, sandbox_id, resumed)
        await call.commit(prolong)
        return _opened(call, await sandboxes.show(call.tenant, sandbox_id, START_SECONDS), 200)

    @api.get("/v2/sandboxes")
    async def list_sandboxes(call: Call, query: Listing) -> Response:
        _refuse_any(
            {
                "a filter by template or by time": query.template or query.started_after,
                "lists with the oldest first": query.order == "asc",
            }
        )
        names = set(",".join(query.state or _STATES).split(","))
        states = [state for name in names for state in _STATES.get(name, ())]
        # The SDKs quote each key and value twice.
        labels = [(unquote(key), unquote(value)) for key, value in parse_qsl(query.metadata, True)]
        page = checked(
            SandboxQuery,
            cursor=query.next_token,
            limit=query.limit,
            label=["=".join(each) for each in labels],
        )
        found, following = await call.read(
            lambda db: rows.page(db, call.tenant, page.cursor, page.limit, states, labels)
        )
        response = reply([_view(sandboxes.view(record)) for record in found])
        if following:
            response.headers["X-Next-Token"] = following
        return response

    @api.get("/sandboxes/<sandbox_id>")
    async def describe(call: Call, sandbox_id: str) -> Response:
        return reply(_view(await call.read(lambda db: _existing(db, call, sandbox_id))))

    @api.post("/sandboxes/<sandbox_id>/timeout")
    async def set_timeout(call: Call, sandbox_id: str, body: Timeout) -> Response:
        def change(db: Db) -> Sandbox:
            if (sandbox := _existing(db, call, sandbox_id)).state is SandboxState.PAUSED:
                raise reasons.not_running(sandbox)
            wanted = SandboxChange(timeout_seconds=body.timeout or _AT_ONCE)
            return sandboxes.change(db, call.tenant, sandbox_id, wanted)

        await call.commit(change)
        return Response(b"", 204)

    @api.post("/sandboxes/<sandbox_id>/pause")
    async def pause(call: Call, sandbox_id: str) -> Response:
        def stop(db: Db) -> Sandbox:
            sandboxes.change(db, call.tenant, sandbox_id, SandboxChange(timeout_seconds=None))
            return sandboxes.stop(db, call.tenant, sandbox_id, "pause", reasons.PAUSED)

        if (await call.commit(stop)).state is SandboxState.PAUSED:
            raise Problem(409, "sandbox_paused", "The sandbox is paused already.")
        if (sandbox := await sandboxes.show(call.tenant, sandbox_id, math.inf)).state is SandboxState.ENDED:
            raise reasons.not_running(sandbox)
        return Response(b"", 204)

    @api.delete("/sandboxes/<sandbox_id>")
    async def kill(call: Call, sandbox_id: str) -> Response:
        def stop(db: Db) -> Sandbox:
            _existing(db, call, sandbox_id)
            return sandboxes.stop(db, call.tenant, sandbox_id, "remove", reasons.REMOVED)

        await call.commit(stop)
        return Response(b"", 204)

    return api
