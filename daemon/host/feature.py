"""Routes for health, capacity and leases."""

from pinfold.daemon.core import Core
from pinfold.daemon.features import Feature
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import ANYONE, PUBLIC, Routes
from pinfold.protocols.api.host import Health, HeldLease, PoolStatus, Room, ShapeSize, SigningKey, Status
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.version import VERSION
from pinfold.store import leases
from pinfold.store.runs import parse_shape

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


class HostFeature(Feature):
    routes = (routes,)
