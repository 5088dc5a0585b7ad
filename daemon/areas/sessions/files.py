"""Routes for a session's workspace. Reading works during the session and after it."""

import io
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import IO

from quart import Response

from pinfold.daemon.areas.sessions import views, workspaces
from pinfold.daemon.areas.sessions.driver import SessionDriver
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.areas.sessions.transfers import Transfers
from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import READ, Routes
from pinfold.daemon.services.blobs import Blobs, source_of
from pinfold.daemon.services.workspaces import as_problems, blocking, lay_tar, max_bytes
from pinfold.daemon.workers.streams import uploaded
from pinfold.isolation.files import trees
from pinfold.isolation.sharing.turns import in_bulk_thread, in_thread
from pinfold.protocols.acp import events
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.api.sessions import Listing, ListingQuery, Paths, Session
from pinfold.protocols.worker.errors import SandboxLost
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import Export, Fingerprints, Patch, Tar
from pinfold.store.runs import RunRecord

TAR = "application/x-tar"
PATCH = "text/x-diff"


async def _chunks(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    """Yield a temporary file's content in chunks, and then close it."""
    with file:
        while chunk := await in_thread(file.read, trees.CHUNK):
            yield chunk


def _reply(file: IO[bytes], name: str, media_type: str) -> Response:
    response = streams.download(_chunks(file), name, media_type)
    response.content_length = os.fstat(file.fileno()).st_size
    return response


def routes(
    engine: Engine, blobs: Blobs, sessions: Sessions, live_sessions: LiveSessions, transfers: Transfers
) -> Routes:
    api = Routes("Sessions")

    async def write_export(run: RunRecord, export: Export, out: IO[bytes]) -> None:
        live = live_sessions.get(run.id)
        if live is None and (await sessions.find(run.tenant, run.id)).report is None:
            raise views.not_ready()
        async with transfers.readers[run.tenant]:
            if live is not None:
                # If the worker dies meanwhile, the session ends, and its workspace is kept with it.
                with suppress(SandboxLost):
                    async with live.workspace_lock:
                        if not live.gone:
                            return await workspaces.export_live(live.box, export, out, run.shape)
                out.seek(0)
                out.truncate()
            ended = await engine.finished(run.tenant, run.id)
            # The kept workspace is unpacked first.
            transfers.disk.check(run.tenant, (await workspaces.kept(blobs, ended)).size)
            await workspaces.export_kept(blobs, ended, export, out, transfers.folder)

    async def spooled(run: RunRecord, export: Export) -> IO[bytes]:
        """Copy an export to a temporary file, so that a slow reader does not hold up the session."""
        with ExitStack() as on_error:
            file = on_error.enter_context(transfers.spool(run.tenant))
            await write_export(run, export, file)
            await blocking(partial(file.seek, 0))
            on_error.pop_all()
        return file

    @asynccontextmanager
    async def writing(call: Call, session_id: str) -> AsyncIterator[Sandbox]:
        live = await sessions.open_one(call.tenant, session_id)
        async with live.workspace_lock:
            if live.talk.end:
                raise events.ended(live.talk.end.detail)
            try:
                with as_problems():
                    yield live.box
            except SandboxLost as loss:
                raise events.ended(str(loss)) from None

    @api.get("/v1/sessions/<session_id>/workspace", download=TAR)
    async def get_workspace(call: Call, session_id: str) -> Response:
        """Download the whole workspace as a tar."""
        run, name = await sessions.find(call.tenant, session_id), f"{session_id}.tar"
        if run.report is not None:
            return streams.download_blob(blobs, await workspaces.kept(blobs, run), name, TAR)
        return _reply(await spooled(run, Tar()), name, TAR)

    @api.get("/v1/sessions/<session_id>/patch", download=PATCH)
    async def get_patch(call: Call, session_id: str) -> Response:
        """Download what has changed since the conversation began, for `git apply`. Ignored files are left out."""
        run = await sessions.find(call.tenant, session_id)
        digest = SessionDriver.read_spec(run).workspace
        base = source_of(await blobs.get(call.tenant, digest)) if digest else None
        return _reply(await spooled(run, Patch(base)), f"{session_id}.patch", PATCH)

    @api.post("/v1/sessions/<session_id>/workspace/list", status=200, scopes=READ)
    async def list_files(call: Call, session_id: str, body: Paths, query: ListingQuery) -> Listing:
        """Fingerprint the files that `.gitignore` lets through, and the given paths whether or not it does."""
        prints = io.BytesIO()
        await write_export(
            await sessions.find(call.tenant, session_id),
            Fingerprints(tuple(body.paths), query.ignore_files),
            prints,
        )
        return await in_bulk_thread(lambda: Listing(files=json.loads(prints.getvalue())))

    @api.post("/v1/sessions/<session_id>/workspace/read", status=200, scopes=READ, download=TAR)
    async def read_files(call: Call, session_id: str, body: Paths) -> Response:
        """Download the given paths as a tar. Those that do not exist are left out."""
        run = await sessions.find(call.tenant, session_id)
        return _reply(await spooled(run, Tar(only=tuple(body.paths))), "files.tar", TAR)

    @api.post("/v1/sessions/<session_id>/workspace/write", status=200, upload=TAR)
    async def write_files(call: Call, session_id: str) -> Session:
        """Unpack a tar into a running session's workspace, replacing files of the same name."""
        shape = (await sessions.open_one(call.tenant, session_id)).shape
        with transfers.spool(call.tenant) as archive:
            async for chunk in call.chunks(max_bytes(shape), "That is the session's whole disk."):
                await blocking(partial(archive.write, chunk))
            await blocking(partial(archive.seek, 0))
            async with (
                writing(call, session_id) as box,
                aclosing(_chunks(archive)) as chunks,
                uploaded(box, chunks) as upload,
            ):
                await lay_tar(box, upload, shape)
        return await sessions.show(call.tenant, session_id)

    @api.post("/v1/sessions/<session_id>/workspace/remove", status=200)
    async def remove_files(call: Call, session_id: str, body: Paths) -> Session:
        """Remove files from a running session's workspace."""
        async with writing(call, session_id) as box:
            await box.remove(WORKSPACE, body.paths)
        return await sessions.show(call.tenant, session_id)

    return api
