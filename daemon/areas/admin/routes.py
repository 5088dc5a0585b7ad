"""Routes for the daemon itself: health, capacity, leases, metrics, backup and the API reference."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from quart import Response

from pinfold.daemon.areas.admin import backup
from pinfold.daemon.areas.admin.metrics import Metrics
from pinfold.daemon.areas.admin.worker_metrics import worker_metrics
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.openapi import ApiDocument
from pinfold.daemon.http.routes import ANYONE, OPERATOR, PUBLIC, Routes
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.tenants import Tenants
from pinfold.daemon.state import StateDir
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.host import (
    Health,
    HeldLease,
    PoolStatus,
    QueuedRun,
    Restarting,
    Room,
    ShapeSize,
    SigningKey,
    Status,
)
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.api.workers import Worker
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.protocols.version import VERSION
from pinfold.protocols.worker.facts import WorkerInfo
from pinfold.store import leases, runs
from pinfold.store import tenants as tenant_rows
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord, parse_kind_and_shape

MAX_UPCOMING = 100


def routes(
    engine: Engine,
    tenants: Tenants,
    readiness: Readiness,
    tasks: Tasks,
    metrics: Metrics,
    api_document: ApiDocument,
    state: StateDir,
    blobs: Blobs,
    worker_info: Callable[[], WorkerInfo],
    workers: Callable[[], Awaitable[list[Worker]]],
    prepare_restart: Callable[[], Awaitable[Callable[[], object]]],
    public_key: str,
    shape_table: Callable[[], Sequence[Shape]],
) -> Routes:
    api = Routes("Host")
    started_at = timestamp(datetime.now(UTC))

    @api.get("/healthz", scopes=PUBLIC)
    async def get_health() -> Health:
        """Check the daemon's health. The status is 200 while it accepts work."""
        readiness.check_accepting()
        return Health()

    @api.get("/v1/signing-key", scopes=ANYONE)
    async def get_signing_key(call: Call) -> SigningKey:
        """Get the public key that checks this daemon's receipts and conformance evidence."""
        return SigningKey(public_key=public_key)

    @api.get("/v1/status")
    async def get_status(call: Call) -> Status:
        """Get the host's capacity, and how much of it is in use."""
        enrolled = await workers() if call.operator else []
        policy = engine.policy
        held = [a.lease for a in engine.attempts.values() if call.operator or a.tenant == call.tenant]
        tickets = [lease.ticket for lease in held]
        uncounted = 0 if policy.host_counts_interactive else sum(t.interactive for t in tickets)
        return Status(
            version=VERSION,
            started_at=started_at,
            time=timestamp(datetime.now(UTC)),
            rootless=worker_info().rootless,
            cgroup_version=worker_info().cgroup_version,
            capacity=Room(leases=policy.max_leases + uncounted, vcpu=policy.vcpu, memory_mb=policy.memory_mb),
            used=Room(
                leases=len(held),
                vcpu=sum(t.shape.vcpu for t in tickets if not t.interactive),
                memory_mb=sum(t.shape.memory_mb for t in tickets),
            ),
            queued={
                name: engine.queued(name) for name in (tenants.names() if call.operator else [call.tenant])
            },
            pools=[
                PoolStatus(
                    name=pool.name,
                    kinds=sorted(pool.kinds - {Kind.SANDBOX}),
                    sandboxes=Kind.SANDBOX in pool.kinds,
                    max_leases=pool.max_leases,
                    leases=sum(lease.pool == pool.name for lease in held),
                )
                for pool in policy.pools
                if call.operator or pool.tenants is None or call.tenant in pool.tenants
            ],
            shapes=[ShapeSize.model_validate(shape, from_attributes=True) for shape in shape_table()],
            workers=enrolled,
        )

    @api.get("/v1/leases")
    async def list_leases(call: Call, query: PageQuery) -> Page[HeldLease]:
        """List the leases that are held now, oldest first: the tenant's own, or for an operator everyone's."""
        rows = await call.read(lambda db: leases.held(db, None if call.operator else call.tenant))
        rows = [row for row in rows if row["attempt"] > (query.cursor or "")]
        items = []
        for row in rows[: query.limit]:
            kind, shape = parse_kind_and_shape(row["kind"], row["shape"])
            size = {"shape": shape.name, "vcpu": shape.vcpu, "memory_mb": shape.memory_mb}
            work = {"kind": kind.shown, "sandbox": row["step"] if kind is Kind.SANDBOX else None}
            items.append(HeldLease.model_validate(dict(row) | size | work))
        return Page(items=items, next_cursor=items[-1].attempt if len(rows) > query.limit else None)

    @api.get("/v1/queue")
    async def get_queue(call: Call) -> Page[QueuedRun]:
        """List the runs that are next in turn, with what each waits for: the tenant's, or for an operator everyone's.

        Of a tenant's runs that are alike, only the first is listed. The list has one page, of at most 100.
        """
        tickets = engine.upcoming(None if call.operator else call.tenant)[:MAX_UPCOMING]

        def read(db: Db) -> list[RunRecord]:
            found = []
            for ticket in tickets:
                with suppress(Problem):  # The run is a colleague's, or is not committed yet.
                    found.append(runs.get(db, ticket.tenant, ticket.run_id, spec=False))
            return found

        return Page(
            items=[
                QueuedRun(
                    run=run.id,
                    tenant=run.tenant,
                    kind=run.kind.shown,
                    shape=run.shape.name,
                    created_at=run.created_at,
                    waiting_for=why,
                )
                for run in await call.read(read)
                if (why := engine.waiting_for(run))
            ]
        )

    @api.get("/openapi.json", scopes=PUBLIC, download="application/json")
    async def get_openapi() -> Response:
        """Get this OpenAPI document."""
        return Response(await api_document.text(), content_type="application/json")

    @api.get("/metrics", scopes=OPERATOR, download="text/plain")
    async def get_metrics(call: Call) -> Response:
        """Get metrics in Prometheus's text format."""
        text = await metrics.text(await call.read(tenant_rows.everyone)) + worker_metrics(await workers())
        return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    @api.post("/v1/restart", status=202, scopes=OPERATOR)
    async def restart_daemon(call: Call) -> Restarting:
        """Restart the daemon with the code that is now installed and the current config file.

        Guests go on. The restart is done once `started_at` in the status has changed.
        """
        readiness.check_not_draining()
        call.afterwards(await prepare_restart())
        return Restarting(started_at=started_at)

    @api.post("/v1/backup", status=200, scopes=OPERATOR, download="application/x-tar")
    async def create_backup(call: Call) -> Response:
        """Download all that the daemon keeps, for every tenant, as it is now."""
        async with blobs.deleting:
            snapshot = await in_thread(backup.take_snapshot, state)
        call.afterwards(lambda: tasks.spawn(backup.discard, snapshot))
        return streams.download(backup.as_tar(snapshot), "pinfold-backup.tar", "application/x-tar")

    return api
