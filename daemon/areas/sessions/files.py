"""Routes for a session's workspace. Reading works during the session and after it."""

import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO
from weakref import WeakSet

import trio
from quart import Response

from pinfold.daemon.areas.sessions import views, workspaces
from pinfold.daemon.areas.sessions.driver import SessionSpec
from pinfold.daemon.areas.sessions.workspaces import blocking, max_bytes, max_bytes_out
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import READ, Routes
from pinfold.isolation.files import projects, trees
from pinfold.isolation.files.trees import Tree, TreeLimits
from pinfold.isolation.worker.sandbox import Sandbox
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.api.sessions import Listing, Paths, Session
from pinfold.protocols.problems import Problem
from pinfold.store.runs import RunRecord

routes = Routes("Sessions")

TAR = "application/x-tar"
PATCH = "text/x-diff"
#: For each tenant. Each transfer holds a copy on the scratch disk, so that a slow peer holds up no session.
MAX_TRANSFERS = 16
MAX_PARALLEL_READS = 2

_spools: defaultdict[str, WeakSet[IO[bytes]]] = defaultdict(WeakSet)
_readers: defaultdict[str, trio.Semaphore] = defaultdict(lambda: trio.Semaphore(MAX_PARALLEL_READS))


def _spool(call: Call) -> IO[bytes]:
    if sum(not file.closed for file in _spools[call.tenant]) >= MAX_TRANSFERS:
        detail = f"The tenant has {MAX_TRANSFERS} workspace transfers in progress. Retry when one is done."
        raise Problem(429, "too_many_transfers", detail, retry_after=1)
    _spools[call.tenant].add(file := tempfile.TemporaryFile(dir=call.core.ground.scratch_dir))  # noqa: SIM115
    return file


async def _download(call: Call, write: Callable[[IO[bytes]], None], name: str, media_type: str) -> Response:
    file = _spool(call)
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


@asynccontextmanager
async def _reading(call: Call, session_id: str) -> AsyncIterator[tuple[RunRecord, Path]]:
    core = call.core
    live = views.live_of(core, session_id)
    run = await views.find(core, call.tenant, session_id)
    if live is None and run.report is None:
        raise views.not_ready()
    async with _readers[call.tenant]:
        if live is not None:
            async with live.workspace_lock:
                if not live.gone:
                    yield run, live.box.folder(WORKSPACE)
                    return
        run = await core.engine.finished(call.tenant, session_id)
        async with workspaces.unpacked(core, await workspaces.kept(core, run), run.shape) as folder:
            yield run, folder


@asynccontextmanager
async def _writing(call: Call, session_id: str) -> AsyncIterator[Sandbox]:
    live = await views.open_one(call.core, call.tenant, session_id)
    async with live.workspace_lock:
        if live.talk.end:
            raise Problem(409, "session_ended", f"{live.talk.end.detail} Open a new session.")
        yield live.box


@routes.get("/v1/sessions/<session_id>/workspace", download=TAR)
async def get_workspace(call: Call, session_id: str) -> Response:
    """Download the whole workspace as a tar."""
    run, name = await views.find(call.core, call.tenant, session_id), f"{session_id}.tar"
    if run.report is not None:
        return streams.download_blob(call, await workspaces.kept(call.core, run), name, TAR)
    async with _reading(call, session_id) as (_, folder):
        return await _download(
            call, lambda out: trees.pack(folder, out, max_bytes=max_bytes_out(run.shape)), name, TAR
        )


@routes.get("/v1/sessions/<session_id>/patch", download=PATCH)
async def get_patch(call: Call, session_id: str) -> Response:
    """Download what has changed since the session opened, for `git apply`. Ignored files are left out."""
    async with _reading(call, session_id) as (run, new):
        digest = SessionSpec.model_validate_json(run.spec).workspace
        base = await call.core.blobs.get(call.tenant, digest) if digest else None
        async with workspaces.unpacked(call.core, base, run.shape) as old:

            def write(out: IO[bytes]) -> None:
                projects.write_patch(Tree(old), Tree(new), out, max_bytes_out(run.shape))

            return await _download(call, write, f"{session_id}.patch", PATCH)


@routes.post("/v1/sessions/<session_id>/workspace/list", status=200, scopes=READ)
async def list_files(call: Call, session_id: str, body: Paths) -> Listing:
    """Fingerprint the files that `.gitignore` lets through, and the given paths whether or not it does."""
    async with _reading(call, session_id) as (run, folder):
        tree = Tree(folder)
        found = projects.entries(tree, projects.ignored(tree), body.paths)
        prints = await blocking(lambda: projects.listing(found, TreeLimits(max_bytes_out(run.shape))))
    return Listing(files=projects.portable(prints))


@routes.post("/v1/sessions/<session_id>/workspace/read", status=200, scopes=READ, download=TAR)
async def read_files(call: Call, session_id: str, body: Paths) -> Response:
    """Download the given paths as a tar. Those that do not exist are left out."""
    async with _reading(call, session_id) as (run, folder):
        found, budget = Tree(folder).pick(body.paths), TreeLimits(max_bytes_out(run.shape))
        return await _download(call, lambda out: trees.write_tar(found, out, budget), "files.tar", TAR)


@routes.post("/v1/sessions/<session_id>/workspace/write", status=200, upload=TAR)
async def write_files(call: Call, session_id: str) -> Session:
    """Lay a tar over a running session's workspace."""
    limit = max_bytes((await views.open_one(call.core, call.tenant, session_id)).box.order.shape)
    with _spool(call) as archive:
        async for chunk in call.chunks(limit, "That is the session's whole disk."):
            await blocking(lambda: archive.write(chunk))  # noqa: B023
        archive.seek(0)
        await blocking(lambda: trees.check(archive, max_bytes=limit))
        archive.seek(0)
        async with _writing(call, session_id) as box:
            await workspaces.lay(archive, box)
    return await views.show(call.core, call.tenant, session_id)


@routes.post("/v1/sessions/<session_id>/workspace/remove", status=200)
async def remove_files(call: Call, session_id: str, body: Paths) -> Session:
    """Remove files from a running session's workspace."""
    async with _writing(call, session_id) as box:
        await blocking(lambda: list(map(Tree(box.folder(WORKSPACE)).remove, body.paths)))
    return await views.show(call.core, call.tenant, session_id)
