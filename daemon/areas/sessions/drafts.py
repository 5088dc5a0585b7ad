"""A request for a session, made into a run: from an agent, or from a session that has ended."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pinfold.daemon.areas.sessions import views, workspaces
from pinfold.daemon.areas.sessions.driver import SessionDriver
from pinfold.daemon.areas.sessions.specs import Earlier, SessionSpec, new_token
from pinfold.daemon.engine.drivers import Blob, NewRun
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.secrets import Secrets
from pinfold.daemon.services.workspaces import check_tar
from pinfold.protocols.acp.pins import Pins
from pinfold.protocols.api.labels import MAX_LABELS
from pinfold.protocols.api.sessions import NewSession
from pinfold.protocols.api.variables import laid_over
from pinfold.protocols.limits import Shape
from pinfold.protocols.problems import Problem, invalid
from pinfold.store import gateway as calls
from pinfold.store import sessions
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord
from pinfold.store.store import Store


class Draft(NamedTuple):
    run: NewRun
    earlier: Earlier | None = None


def _left_by(run: RunRecord, spec: SessionSpec) -> tuple[str, str | None]:
    """Older files are never put in the place of lost ones, since a mirror would take them for the agent's work."""
    try:
        return workspaces.left_by(run)
    except Problem as problem:
        remedy = (
            f"To go back to before it: pinfold session resume {spec.earlier.session}"
            if spec.earlier
            else "Open a new session."
        )
        raise Problem(problem.status, problem.code, f"{problem.detail} {remedy}") from None


class Drafts:
    def __init__(
        self,
        store: Store,
        blobs: Blobs,
        secrets: Secrets,
        pins_of_agent: Callable[[str, str], Awaitable[Pins]],
        shape_table: Callable[[], Sequence[Shape]],
    ) -> None:
        self._store = store
        self._blobs = blobs
        self._secrets = secrets
        self._pins_of_agent = pins_of_agent
        self._shape_table = shape_table

    async def of(self, tenant: str, request: NewSession) -> Draft:
        if request.resume is not None:
            return await self._resuming(tenant, request, request.resume)
        if request.agent is None:
            raise invalid("agent", "is required, unless resume names a session")
        pins = await self._pins_of_agent(tenant, request.agent)
        tars = await self._blobs.take(tenant, {"workspace": request.workspace} if request.workspace else {})
        spec = SessionSpec(pins=pins, workspace=tars[0].digest if tars else None, token=new_token())
        new = await self._run(tenant, request, spec, tars, {})
        for tar in tars:
            await check_tar(self._blobs, tar, new.shape)
        return Draft(new)

    async def _resuming(self, tenant: str, request: NewSession, session_id: str) -> Draft:
        """Draft a session that resumes another.

        It has the agent's current settings, so nothing withdrawn comes back.
        """

        def read(db: Db) -> tuple[RunRecord, sessions.Opening | None, int]:
            run = views.record(db, tenant, session_id)
            spent = calls.session_usage(db, tenant, run.id).charged_tokens
            return run, sessions.opening(db, tenant, run.id), spent

        if request.workspace:
            raise invalid("workspace", "cannot go with resume; write the files once the session runs")
        run, opening, spent = await self._store.read(read)
        views.refuse_conformance(run)
        if run.report is None:
            detail = f"Session {run.id} has not ended. Attach to it, or close it first."
            raise Problem(409, "session_not_ended", detail)
        old = SessionDriver.read_spec(run)
        # A session that never started passes on the files that it was given.
        workspace, home = _left_by(run, old) if opening or run.report.evidence else old.files
        conversation = old.earlier.conversation if old.earlier else run.id
        private = SessionDriver.needs_trust(old)
        earlier = Earlier(
            session=run.id, conversation=conversation, workspace=workspace, home=home, private=private
        )
        pins = await self._pins_of_agent(tenant, request.agent or old.pins.agent or "")
        carried = {
            "agent_session": opening.agent_session if opening else old.pins.agent_session,
            "earlier_tokens": old.pins.earlier_tokens + spent,
        }
        spec = old.model_copy(update={"pins": pins.model_copy(update=carried), "earlier": earlier})
        digests = {workspace, home, old.workspace}
        tars = [await self._blobs.get(tenant, digest) for digest in digests if digest]
        new = await self._run(tenant, request, spec, tars, dict(run.labels))
        laid = [tar for tar in tars if tar.digest in spec.files]
        if not await workspaces.fit(self._blobs, laid, new.shape):
            detail = (
                f"The workspace and home of {run.id} are over the {new.shape.disk_mb:,} MB of disk that "
                f"{pins.agent} has. Give it a larger shape with `pinfold agent update {pins.agent} --sandbox SHAPE`, "
                f"or take the files with `pinfold session workspace {run.id}`."
            )
            raise Problem(422, "bad_workspace", detail)
        return Draft(new, earlier)

    async def _run(
        self, tenant: str, request: NewSession, spec: SessionSpec, tars: list[Blob], labels: dict[str, str]
    ) -> NewRun:
        """Build the run. What the request itself sets overrides `spec` and `labels`."""
        if len(labels := labels | request.labels) > MAX_LABELS:
            raise invalid("labels", f"are more than {MAX_LABELS} with those of the resumed session")
        given = {**laid_over(spec.pins, spec, request), "unattended_seconds": request.unattended_seconds}
        pins = spec.pins.model_copy(update=given)
        await self._secrets.variables(tenant, pins.secrets)
        spec = spec.model_copy(update={**laid_over(spec, request), "pins": pins})
        return replace(SessionDriver.new_run(self._shape_table(), pins), spec=spec, blobs=tars, labels=labels)
