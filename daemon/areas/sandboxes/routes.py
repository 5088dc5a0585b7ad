"""Routes for the life of a kept sandbox."""

from pinfold.daemon.areas.sandboxes import reasons
from pinfold.daemon.areas.sandboxes.drafts import Drafts
from pinfold.daemon.areas.sandboxes.service import Sandboxes
from pinfold.daemon.areas.sandboxes.snapshots import Snapshots
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.protocols.api import labels
from pinfold.protocols.api.pages import Page, WaitQuery
from pinfold.protocols.api.sandboxes import (
    NewSandbox,
    NewSnapshot,
    Sandbox,
    SandboxChange,
    SandboxQuery,
    SettleQuery,
    Snapshot,
)
from pinfold.store import sandboxes as rows


def routes(sandboxes: Sandboxes, drafts: Drafts, snapshots: Snapshots) -> Routes:
    api = Routes("Sandboxes")

    async def _settled(call: Call, sandbox: Sandbox, query: WaitQuery) -> Sandbox:
        return await sandboxes.show(call.tenant, sandbox.id, query.wait)

    @api.post("/v1/sandboxes", refresh=_settled)
    async def create_sandbox(call: Call, body: NewSandbox, query: WaitQuery) -> Sandbox:
        """Create a sandbox. `wait` holds the reply while it is queued."""
        draft = await drafts.of(call.tenant, body)
        return await _settled(call, await sandboxes.create(call.tenant, draft, call.commit), query)

    @api.get("/v1/sandboxes")
    async def list_sandboxes(call: Call, query: SandboxQuery) -> Page[Sandbox]:
        """List sandboxes, newest first."""
        wanted = [labels.split(selector) for selector in query.label]
        states = [query.state] if query.state else None
        found, following = await call.read(
            lambda db: rows.page(db, call.tenant, query.cursor, query.limit, states, wanted, query.person)
        )
        return Page(items=list(map(sandboxes.view, found)), next_cursor=following)

    @api.get("/v1/sandboxes/<sandbox_id>")
    async def get_sandbox(call: Call, sandbox_id: str, query: WaitQuery) -> Sandbox:
        """Get a sandbox. `wait` holds the reply while it is queued, or is saving its files."""
        return await sandboxes.show(call.tenant, sandbox_id, query.wait)

    @api.patch("/v1/sandboxes/<sandbox_id>")
    async def change_sandbox(call: Call, sandbox_id: str, body: SandboxChange) -> Sandbox:
        """Change when a sandbox expires, or how long it may be idle."""
        return await call.commit(lambda db: sandboxes.change(db, call.tenant, sandbox_id, body))

    @api.post("/v1/sandboxes/<sandbox_id>/pause", status=200, refresh=_settled)
    async def pause_sandbox(call: Call, sandbox_id: str, query: SettleQuery) -> Sandbox:
        """End a sandbox's processes, save its files and free its lease."""
        stopping = await call.commit(
            lambda db: sandboxes.stop(db, call.tenant, sandbox_id, "pause", reasons.PAUSED)
        )
        return await _settled(call, stopping, query)

    @api.post("/v1/sandboxes/<sandbox_id>/resume", status=200, refresh=_settled)
    async def resume_sandbox(call: Call, sandbox_id: str, query: WaitQuery) -> Sandbox:
        """Queue a paused sandbox again, with its files."""
        return await _settled(call, await sandboxes.resume(call.tenant, sandbox_id, call.commit), query)

    @api.post("/v1/sandboxes/<sandbox_id>/snapshot")
    async def snapshot_sandbox(call: Call, sandbox_id: str, body: NewSnapshot) -> Snapshot:
        """Make an image of a running or paused sandbox's files."""
        return Snapshot(image=await snapshots.take(call.tenant, sandbox_id, body.name))

    @api.delete("/v1/sandboxes/<sandbox_id>")
    async def remove_sandbox(call: Call, sandbox_id: str) -> Sandbox:
        """End a sandbox, and delete its files."""
        return await call.commit(
            lambda db: sandboxes.stop(db, call.tenant, sandbox_id, "remove", reasons.REMOVED)
        )

    return api
