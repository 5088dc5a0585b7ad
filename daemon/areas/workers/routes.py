"""Routes for workers on other hosts, and for the servers through which they join."""

from pinfold.daemon.areas.workers.roster import Roster
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import OPERATOR, Routes
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.api.workers import Fleet, NewWorker, ServerFiles, Worker, WorkerRequest
from pinfold.protocols.problems import Problem
from pinfold.store import workers


def routes(roster: Roster) -> Routes:
    api = Routes("Workers")

    @api.post("/v1/workers", scopes=OPERATOR, secret="join")
    async def add_worker(call: Call, body: WorkerRequest) -> NewWorker:
        """Enrol a worker, and return the token with which it joins."""
        roster.check(body)
        added = await call.commit(lambda db: roster.add(db, body))
        await roster.await_servers()
        return added

    @api.get("/v1/workers", scopes=OPERATOR)
    async def list_workers(call: Call, query: PageQuery) -> Page[Worker]:
        """List the enrolled workers by name. The daemon's own host is not among them."""
        rest = [record for record in await call.read(workers.enrolled) if record.name > (query.cursor or "")]
        items = roster.views(rest[: query.limit])
        return Page(items=items, next_cursor=items[-1].name if len(rest) > query.limit else None)

    @api.get("/v1/workers/<name>", scopes=OPERATOR)
    async def get_worker(call: Call, name: str) -> Worker:
        """Get a worker, with its capacity, version and last contact."""
        return roster.views([await call.read(lambda db: workers.get(db, name))])[0]

    @api.post("/v1/workers/<name>/drain", status=200, scopes=OPERATOR)
    async def drain_worker(call: Call, name: str) -> Worker:
        """Give a worker no new work. Its runs finish, and its idle sandboxes move to other workers."""
        await call.commit(lambda db: roster.set_draining(db, name, True))
        return await get_worker(call, name)

    @api.post("/v1/workers/<name>/undrain", status=200, scopes=OPERATOR)
    async def undrain_worker(call: Call, name: str) -> Worker:
        """Give a drained worker work again."""
        await call.commit(lambda db: roster.set_draining(db, name, False))
        return await get_worker(call, name)

    @api.delete("/v1/workers/<name>", scopes=OPERATOR)
    async def remove_worker(call: Call, name: str) -> Worker:
        """Revoke a worker's join token, at once and for good. Its attempts are `lost`."""
        removed = await call.commit(lambda db: roster.remove(db, name))
        await roster.await_servers()
        return removed

    @api.get("/v1/fleet", scopes=OPERATOR)
    async def get_fleet(call: Call) -> Fleet:
        """Get the fleet's NATS servers, and whether one answers the daemon now."""
        await roster.await_servers()
        return roster.fleet()

    @api.post("/v1/fleet/config", status=200, scopes=OPERATOR, secret="servers")
    async def create_server_files(call: Call) -> ServerFiles:
        """Get the config and the certificates of each NATS server that the operator runs."""
        if not (files := roster.network.server_files()):
            detail = "The daemon runs the fleet's only server. List the others as `servers` under [fleet]."
            raise Problem(409, "no_cluster", detail)
        return ServerFiles(servers=files)

    return api
