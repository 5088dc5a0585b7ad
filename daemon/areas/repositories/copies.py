"""The copy of a workspace that a bundle is made from."""

from contextlib import suppress

from pinfold.daemon.areas.repositories.driver import NO_REPOSITORY, BundleDriver
from pinfold.daemon.areas.sessions import views, workspaces
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.areas.sessions.transfers import Transfers
from pinfold.daemon.engine.drivers import UnreadableRun
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.services.blobs import Blob, Blobs
from pinfold.daemon.services.disk import DiskSpace, Intake
from pinfold.daemon.services.workspaces import as_problems
from pinfold.daemon.workers.streams import download
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import NoSuchFile, SandboxLost
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import Tar
from pinfold.store import blobs as blob_rows
from pinfold.store import runs
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord


class Copies:
    def __init__(
        self, engine: Engine, blobs: Blobs, disk: DiskSpace, live_sessions: LiveSessions, transfers: Transfers
    ) -> None:
        self._engine = engine
        self._blobs = blobs
        self._disk = disk
        self._live_sessions = live_sessions
        self._transfers = transfers

    async def take(self, session: RunRecord, *, only_git: bool) -> tuple[Blob, bool]:
        """Copy a session's files as a tar, and say whether it holds only `.git`.

        An ended session's whole workspace is already stored, so that is returned even with `only_git`.
        """
        if live := self._live_sessions.get(session.id):
            # If the worker dies meanwhile, the session ends, and its workspace is kept with it.
            with suppress(SandboxLost):
                async with self._transfers.readers[session.tenant], live.workspace_lock:
                    if not live.gone:
                        return await self._stage(session, live.box, ".git" if only_git else ""), only_git
        # Do not wait for a session that was not live: it has either ended or not begun.
        ended = await self._engine.finished(session.tenant, session.id, float("inf") if live else 0)
        if ended.report is None:
            raise views.not_ready()
        return await workspaces.kept(self._blobs, ended), False

    async def _stage(self, session: RunRecord, box: Sandbox, path: str) -> Blob:
        try:
            with as_problems():
                most = workspaces.max_bytes_out(session.shape)
                async with download(box, WORKSPACE, Tar(path), most) as chunks:
                    return await self._blobs.stage_stream(Intake(self._disk, session.tenant).pass_on(chunks))
        except NoSuchFile:
            raise Problem(409, "no_repository", NO_REPOSITORY) from None


def drop_copy(db: Db, run: RunRecord) -> None:
    """Drop a bundle's copy of the workspace. This is called in the transaction that finishes any run."""
    if run.driver == BundleDriver.name:
        with suppress(UnreadableRun):
            spec = BundleDriver.read_spec(runs.get(db, run.tenant, run.id))
            blob_rows.drop(db, run.tenant, run.id, spec.tar)
