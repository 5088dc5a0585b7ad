"""Routes for clones and bundles."""

from collections.abc import Callable
from dataclasses import asdict

from pinfold.daemon.areas.builds import remote
from pinfold.daemon.areas.builds.clone_driver import CloneDriver
from pinfold.daemon.areas.builds.specs import CloneSpec
from pinfold.daemon.areas.repositories.copies import Copies
from pinfold.daemon.areas.repositories.driver import BundleDriver, BundleSpec
from pinfold.daemon.areas.runs.views import show
from pinfold.daemon.areas.sessions import views
from pinfold.daemon.areas.sessions.driver import SessionDriver
from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.engine.drivers import RETRIED_ATTEMPTS, NewRun
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services.outbound import Outbound
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.api.pages import WaitQuery
from pinfold.protocols.api.repositories import NewBundle, NewClone
from pinfold.protocols.api.runs import Run
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.problems import Problem
from pinfold.store.db import Db

IMAGE = "builtin:git"
#: The sandbox is small, so that it finds room beside the sessions that it serves.
VCPU, MEMORY_MB = 0.5, 512
DISK_FACTOR = 3
_NO_POOL = (
    "A clone runs as a build, and no pool takes this tenant's builds. "
    'The operator must add one with kinds = ["build"], and reload the daemon.'
)


def _shape(content_mb: int) -> Shape:
    """Size the sandbox. Its disk holds the content, and that again as a tar or a bundle, with room to spare."""
    return Shape("git", VCPU, MEMORY_MB, DISK_FACTOR * content_mb)


def routes(
    engine: Engine,
    sessions: Sessions,
    copies: Copies,
    outbound: Outbound,
    build_settings: Callable[[], BuildSettings],
    egress: Callable[[], EgressSettings],
) -> Routes:
    api = Routes("Repositories")

    async def _await_run(call: Call, run: Run, query: WaitQuery) -> Run:
        record = await engine.finished(call.tenant, run.id, query.wait)
        return show(record, engine.waiting_for(record))

    async def _submit(call: Call, new: NewRun, query: WaitQuery) -> Run:
        admission = await engine.admit(call.tenant, new)

        def add(db: Db) -> Run:
            if new.step:  # A session that was deleted while it was being copied must leave no bundle.
                views.record(db, call.tenant, new.step)
            return show(engine.add(db, admission))

        with engine.reserve_or_lease(admission):
            run = await call.commit(add)
        return await _await_run(call, run, query)

    @api.post("/v1/clones", refresh=_await_run)
    async def create_clone(call: Call, body: NewClone, query: WaitQuery) -> Run:
        """Clone a repository, with the credential that the operator bound to it.

        The run's evidence is `workspace.tar`. Its `content_hash` is a blob, for the `workspace` of a session.
        """
        engine.check_room(call.tenant)
        settings, listed = build_settings(), AllowList(egress().build)
        found = await remote.resolve(outbound, settings, listed, call.tenant, body.repository, body.ref)
        if not any(pool.takes(call.tenant, Kind.BUILD) for pool in engine.policy.pools):
            raise Problem(422, "no_pool", _NO_POOL)
        spec = CloneSpec(**asdict(found), **body.model_dump(exclude={"repository"}))
        shape = _shape(settings.max_source_mb)
        # Someone is waiting for it, so it goes ahead of the tenant's builds.
        new = NewRun(CloneDriver, spec, IMAGE, shape, priority=1, max_attempts=RETRIED_ATTEMPTS)
        return await _submit(call, new, query)

    @api.post("/v1/sessions/<session_id>/bundles", refresh=_await_run)
    async def create_bundle(call: Call, session_id: str, body: NewBundle, query: WaitQuery) -> Run:
        """Bundle the commits in a session's workspace, during the session or after it.

        The run's evidence is `summary.json` and, unless `have` covers every commit, `commits.bundle`.
        """
        session = await sessions.find(call.tenant, session_id)
        engine.check_room(call.tenant)
        tar, only_git = await copies.take(session, only_git=not body.status)
        private = SessionDriver.needs_trust(SessionDriver.read_spec(session))
        spec = BundleSpec(request=body, tar=tar.digest, only_git=only_git, private=private)
        shape = _shape(session.shape.disk_mb)
        new = NewRun(
            BundleDriver,
            spec,
            IMAGE,
            shape,
            [tar],
            step=session.id,
            priority=1,
            max_attempts=RETRIED_ATTEMPTS,
        )
        return await _submit(call, new, query)

    return api
