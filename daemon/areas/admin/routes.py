"""Routes for the daemon itself: health, capacity, leases, metrics, backup and the API reference."""

import json
from datetime import UTC, datetime
from functools import partial

import trio
from quart import Response

from pinfold.daemon.areas.admin import backup
from pinfold.daemon.areas.admin.metrics import Metrics
from pinfold.daemon.areas.admin.retention import sweep_for_ever
from pinfold.daemon.core import Core
from pinfold.daemon.features import Feature
from pinfold.daemon.http import streams
from pinfold.daemon.http.app import route_table
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.openapi import document
from pinfold.daemon.http.routes import ANYONE, OPERATOR, PUBLIC, Routes
from pinfold.protocols.api.host import Health, HeldLease, PoolStatus, Room, ShapeSize, SigningKey, Status
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.model import timestamp
from pinfold.protocols.version import VERSION
from pinfold.store import leases, tenants
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord, parse_shape

routes = Routes("Host")


@routes.get("/healthz", scopes=PUBLIC)
async def get_health(core: Core) -> Health:
    """200 while the daemon accepts work."""
    core.check_accepting()
    return Health()


@routes.get("/v1/signing-key", scopes=ANYONE)
async def get_signing_key(call: Call) -> SigningKey:
    """Get the public key that checks this daemon's receipts and conformance evidence."""
    return SigningKey(public_key=call.core.signer.public_key)


@routes.get("/v1/status")
async def get_status(call: Call) -> Status:
    """Get the host's capacity, and how much of it is in use."""
    core, policy = call.core, call.core.engine.policy
    held = [a.lease for a in core.engine.attempts.values() if call.operator or a.tenant == call.tenant]
    shapes = [lease.ticket.shape for lease in held]
    return Status(
        version=VERSION,
        started_at=core.started_at,
        time=timestamp(datetime.now(UTC)),
        rootless=core.ground.rootless,
        cgroup_version=core.ground.cgroup_version,
        capacity=Room(leases=policy.max_leases, vcpu=policy.vcpu, memory_mb=policy.memory_mb),
        used=Room(
            leases=len(held), vcpu=sum(s.vcpu for s in shapes), memory_mb=sum(s.memory_mb for s in shapes)
        ),
        queued={
            name: core.engine.queued(name)
            for name in (core.tenants.names() if call.operator else [call.tenant])
        },
        pools=[
            PoolStatus(
                name=pool.name,
                kinds=sorted(pool.kinds),
                max_leases=pool.max_leases,
                leases=sum(lease.pool == pool.name for lease in held),
            )
            for pool in policy.pools
            if call.operator or pool.tenants is None or call.tenant in pool.tenants
        ],
        shapes=[ShapeSize.model_validate(shape, from_attributes=True) for shape in core.config.shape_table],
    )


@routes.get("/v1/leases")
async def list_leases(call: Call, query: PageQuery) -> Page[HeldLease]:
    """List the leases that are held now, oldest first: the tenant's own, or for an operator everyone's."""
    rows = await call.read(lambda db: leases.held(db, None if call.operator else call.tenant))
    rows = [row for row in rows if row["attempt"] > (query.cursor or "")]
    items = []
    for row in rows[: query.limit]:
        shape = parse_shape(row["shape"])
        size = {"shape": shape.name, "vcpu": shape.vcpu, "memory_mb": shape.memory_mb}
        items.append(HeldLease.model_validate(dict(row) | size))
    return Page(items=items, next_cursor=items[-1].attempt if len(rows) > query.limit else None)


@routes.get("/openapi.json", scopes=PUBLIC, download="application/json")
async def get_openapi(core: Core) -> Response:
    """This document."""
    return Response(await core.feature(HostFeature).openapi(), content_type="application/json")


@routes.get("/metrics", scopes=OPERATOR, download="text/plain")
async def get_metrics(call: Call) -> Response:
    """Get metrics in Prometheus's text format."""
    text = call.core.feature(HostFeature).metrics.text(await call.read(tenants.everyone))
    return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")


@routes.post("/v1/backup", status=200, scopes=OPERATOR, download="application/x-tar")
async def create_backup(call: Call) -> Response:
    """Download all that the daemon keeps, for every tenant, as it is now."""
    snapshot = await trio.to_thread.run_sync(backup.take_snapshot, call.core.state)
    call.afterwards(lambda: call.core.spawn(backup.discard, snapshot))
    return streams.download(backup.as_tar(snapshot), "pinfold-backup.tar", "application/x-tar")


class HostFeature(Feature):
    routes = (routes,)

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.metrics = Metrics(core)
        self._openapi: str | None = None
        self._describing = trio.Lock()

    async def openapi(self) -> str:
        async with self._describing:
            if self._openapi is None:
                self._openapi = json.dumps(await trio.to_thread.run_sync(document, route_table(self.core)))
        return self._openapi

    async def start(self) -> None:
        await trio.to_thread.run_sync(backup.remove_snapshots, self.core.state)

    async def serve(self) -> None:
        await sweep_for_ever(self.core)

    def run_finished(self, db: Db, run: RunRecord) -> None:
        db.on_commit(partial(self.metrics.count, run))
