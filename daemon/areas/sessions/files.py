"""Routes for a session's workspace. Reading works during the session and after it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

import trio
from quart import Response

from pinfold.daemon.areas.sessions import views, workspaces
from pinfold.daemon.areas.sessions.driver import SessionSpec
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.areas.sessions.transfers import Transfers
from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.areas.sessions.workspaces import blocking, max_bytes, max_bytes_out
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import READ, Routes
from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.files import projects, trees
from pinfold.isolation.files.trees import Tree, TreeLimits
from pinfold.isolation.worker.sandbox import Sandbox
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.api.sessions import Listing, Paths, Session
from pinfold.protocols.problems import Problem
from pinfold.store.runs import RunRecord

TAR = "application/x-tar"
PATCH = "text/x-diff"


async def _download(
    file: IO[bytes], write: Callable[[IO[bytes]], None], name: str, media_type: str
) -> Response:
    """Reply with what `write` puts in the spool `file`, which is closed afterwards."""
    try:
        await blocking(lambda: write(file))
        size = file.tell()
        file.seek(0)
    except BaseException:
        file.close()
        raise

    async def chunks() -> AsyncIterator[bytes]:
        with file:
            while chunk := await trio.to_thread.run_sync(file.read, trees.CHUNK):
                yield chunk

    response = streams.download(chunks(), name, media_type)
    response.content_length = size
    return response


def routes(
    engine: Engine, blobs: Blobs, sessions: Sessions, live_sessions: LiveSessions, transfers: Transfers
) -> Routes:
    api = Routes("Sessions")

    @asynccontextmanager
    async def _reading(call: Call, session_id: str) -> AsyncIterator[tuple[RunRecord, Path]]:
        live = live_sessions.get(session_id)
        run = await sessions.find(call.tenant, session_id)
        if live is None and run.report is None:
            raise views.not_ready()
        async with transfers.readers[call.tenant]:
            if live is not None:
                async with live.workspace_lock:
                    if not live.gone:
                        yield run, live.box.folder(WORKSPACE)
                        return
            run = await engine.finished(call.tenant, session_id)
            async with workspaces.unpacked(
                blobs, transfers.scratch_dir, await workspaces.kept(blobs, run), run.shape
            ) as folder:
                yield run, folder

    @asynccontextmanager
    async def _writing(call: Call, session_id: str) -> AsyncIterator[Sandbox]:
        live = await sessions.open_one(call.tenant, session_id)
        async with live.workspace_lock:
            if live.talk.end:
                raise Problem(409, "session_ended", f"{live.talk.end.detail} Open a new session.")
            yield live.box

    @api.get("/v1/sessions/<session_id>/workspace", download=TAR)
    async def get_workspace(call: Call, session_id: str) -> Response:
        """Download the whole workspace as a tar."""
        run, name = await sessions.find(call.tenant, session_id), f"{session_id}.tar"
        if run.report is not None:
            return streams.download_blob(blobs, await workspaces.kept(blobs, run), name, TAR)
        async with _reading(call, session_id) as (_, folder):
            return await _download(
                transfers.spool(call.tenant),
                lambda out: trees.pack(folder, out, max_bytes=max_bytes_out(run.shape)),
                name,
                TAR,
            )

    @api.get("/v1/sessions/<session_id>/patch", download=PATCH)
    async def get_patch(call: Call, session_id: str) -> Response:
        """Download what has changed since the session opened, for `git apply`. Ignored files are left out."""
        async with _reading(call, session_id) as (run, new):
            digest = SessionSpec.model_validate_json(run.spec).workspace
            base = await blobs.get(call.tenant, digest) if digest else None
            async with workspaces.unpacked(blobs, transfers.scratch_dir, base, run.shape) as old:

                def write(out: IO[bytes]) -> None:
                    projects.write_patch(Tree(old), Tree(new), out, max_bytes_out(run.shape))

                return await _download(transfers.spool(call.tenant), write, f"{session_id}.patch", PATCH)

    @api.post("/v1/sessions/<session_id>/workspace/list", status=200, scopes=READ)
    async def list_files(call: Call, session_id: str, body: Paths) -> Listing:
        """Fingerprint the files that `.gitignore` lets through, and the given paths whether or not it does."""
        async with _reading(call, session_id) as (run, folder):
            tree = Tree(folder)
            found = projects.entries(tree, projects.ignored(tree), body.paths)
            prints = await blocking(lambda: projects.listing(found, TreeLimits(max_bytes_out(run.shape))))
        return Listing(files=projects.portable(prints))

    @api.post("/v1/sessions/<session_id>/workspace/read", status=200, scopes=READ, download=TAR)
    async def read_files(call: Call, session_id: str, body: Paths) -> Response:
        """Download the given paths as a tar. Those that do not exist are left out."""
        async with _reading(call, session_id) as (run, folder):
            found, budget = Tree(folder).pick(body.paths), TreeLimits(max_bytes_out(run.shape))
            return await _download(
                transfers.spool(call.tenant),
                lambda out: trees.write_tar(found, out, budget),
                "files.tar",
                TAR,
            )

    @api.post("/v1/sessions/<session_id>/workspace/write", status=200, upload=TAR)
    async def write_files(call: Call, session_id: str) -> Session:
        """Lay a tar over a running session's workspace."""
        limit = max_bytes((await sessions.open_one(call.tenant, session_id)).box.order.shape)
        with transfers.spool(call.tenant) as archive:
            async for chunk in call.chunks(limit, "That is the session's whole disk."):
                await blocking(lambda: archive.write(chunk))  # noqa: B023
            archive.seek(0)
            await blocking(lambda: trees.check(archive, max_bytes=limit))
            archive.seek(0)
            async with _writing(call, session_id) as box:
                await workspaces.lay(archive, box)
        return await sessions.show(call.tenant, session_id)

    @api.post("/v1/sessions/<session_id>/workspace/remove", status=200)
    async def remove_files(call: Call, session_id: str, body: Paths) -> Session:
        """Remove files from a running session's workspace."""
        async with _writing(call, session_id) as box:
            await blocking(lambda: list(map(Tree(box.folder(WORKSPACE)).remove, body.paths)))
        return await sessions.show(call.tenant, session_id)

    return api
