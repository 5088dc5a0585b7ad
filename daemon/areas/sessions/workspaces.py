"""A session's `/workspace`: filled from a tar, read while the agent lives, and kept when it ends."""

import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO, TypeVar, cast

import trio

from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.engine.drivers import Blob, RunRecord, StorageUnavailable
from pinfold.daemon.services.blobs import Blobs, BlobWriter
from pinfold.isolation.files import trees
from pinfold.isolation.linux.layout import GUEST_USER
from pinfold.isolation.worker.sandbox import Sandbox
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.limits import MB, Shape
from pinfold.protocols.problems import Problem

T = TypeVar("T")

KEPT_NAME = "workspace.tar"


def max_bytes(shape: Shape) -> int:
    """Of what goes in."""
    return shape.disk_mb * MB


def max_bytes_out(shape: Shape) -> int:
    """An agent is stopped only once it is past its disk, and a tar holds a hard link's content again."""
    return 2 * max_bytes(shape)


async def blocking(work: Callable[[], T]) -> T:
    try:
        return await trio.to_thread.run_sync(work)
    except trees.BadTree as fault:
        raise Problem(422, "bad_workspace", f"workspace: {fault}") from None
    except OSError as error:
        raise StorageUnavailable(error.strerror) from None


async def check(blobs: Blobs, tar: Blob, shape: Shape) -> None:
    with blobs.open(tar) as archive:
        await blocking(lambda: trees.check(archive, max_bytes=max_bytes(shape)))


async def lay(archive: IO[bytes], box: Sandbox) -> None:
    limit = max_bytes(box.order.shape)
    await blocking(lambda: trees.unpack(archive, box.folder(WORKSPACE), owner=GUEST_USER, max_bytes=limit))


async def fill(blobs: Blobs, box: Sandbox, tar: Blob) -> None:
    with blobs.open(tar) as archive:
        await lay(archive, box)


class _Sink:
    """A blob writer, as tarfile wants it."""

    def __init__(self, writer: BlobWriter) -> None:
        self.write = writer.write
        self.tell = lambda: writer.size


async def keep(blobs: Blobs, live: LiveSession) -> Blob:
    """Stage the workspace of a dead guest."""

    def pack() -> Blob:
        with blobs.folder.writer() as writer:
            sink = cast(IO[bytes], _Sink(writer))
            trees.pack(live.box.folder(WORKSPACE), sink, max_bytes=max_bytes_out(live.box.order.shape))
            return writer.finish()

    async with live.workspace_lock:
        return await blocking(pack)


async def kept(blobs: Blobs, run: RunRecord) -> Blob:
    """The workspace as a finished session left it."""
    assert run.report is not None
    if run.report.evidence:
        return await blobs.get(run.tenant, run.report.evidence[0].content_hash)
    why = (run.report.data or {}).get("workspace_error") or run.report.exit.detail or ""
    raise Problem(409, "workspace_unavailable", f"The session ended, and left no workspace. {why}".strip())


@asynccontextmanager
async def unpacked(blobs: Blobs, scratch_dir: Path, tar: Blob | None, shape: Shape) -> AsyncIterator[Path]:
    """A folder with the tar's content, for as long as the block."""
    folder = Path(await blocking(partial(tempfile.mkdtemp, prefix="workspace-", dir=scratch_dir)))
    try:
        if tar is not None:
            with blobs.open(tar) as archive:
                await blocking(
                    lambda: trees.unpack(archive, folder, owner=None, max_bytes=max_bytes_out(shape))
                )
        yield folder
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(shutil.rmtree, folder)
