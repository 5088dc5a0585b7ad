"""A session's `/workspace`: read while the agent lives, and kept when it ends."""

import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from pinfold.daemon.engine.drivers import Blob, RunRecord
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.workspaces import as_problems, blocking, max_bytes
from pinfold.daemon.workers.streams import download
from pinfold.isolation.files import trees
from pinfold.isolation.files.exports import write_export
from pinfold.protocols.acp.pins import HOME, WORKSPACE, Pins
from pinfold.protocols.limits import Shape
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import GUEST_USER, Export, File, Tar

KEPT_NAME = "workspace.tar"
#: In a report's data, the digest of the agent's home.
HOME_KEY = "home"

#: What comes out of a session may be this many times its disk.
OUT_FACTOR = 2


def max_bytes_out(shape: Shape) -> int:
    """Return the limit on exports. An agent is stopped only once past its disk, and a tar repeats hard links."""
    return OUT_FACTOR * max_bytes(shape)


async def give_identity(box: Sandbox, pins: Pins) -> None:
    """Set the agent's git identity.

    It goes in a file, since a harness's variables are fixed. Any other git setting overrides it.
    """
    if pins.agent:
        settings = f'[user]\n\tname = "{pins.agent}"\n\temail = "{pins.agent}@pinfold.invalid"\n'
        await box.put([File(HOME, ".gitconfig", settings.encode(), 0o644, GUEST_USER)])


async def keep(blobs: Blobs, box: Sandbox, folder: str, shape: Shape) -> Blob:
    """Stage a folder of a dead guest."""
    with as_problems():
        async with download(box, folder, Tar(), max_bytes_out(shape)) as chunks:
            return await blobs.stage_stream(chunks)


async def fit(blobs: Blobs, tars: Sequence[Blob], shape: Shape) -> bool:
    """Whether one disk holds the files of them all. They are read only if their headers could make the difference."""
    if sum(tar.size for tar in tars) <= max_bytes(shape):
        return True

    def content_bytes() -> int:
        total = 0
        for tar in tars:
            with blobs.open(tar) as archive:
                members = trees.members(archive, trees.TreeLimits(sys.maxsize))
                total += sum(member.size for member, _ in members)
        return total

    return await blocking(content_bytes, bulk=True) <= max_bytes(shape)


async def export_live(box: Sandbox, export: Export, out: IO[bytes], shape: Shape) -> None:
    with as_problems():
        async with download(box, WORKSPACE, export, max_bytes_out(shape)) as chunks:
            async for chunk in chunks:
                await blocking(partial(out.write, chunk))


async def export_kept(blobs: Blobs, run: RunRecord, export: Export, out: IO[bytes], temporary: Path) -> None:
    tar, limit = await kept(blobs, run), max_bytes_out(run.shape)

    def write() -> None:
        with tempfile.TemporaryDirectory(prefix="workspace-", dir=temporary) as folder:
            with blobs.open(tar) as archive:
                trees.unpack(archive, Path(folder), owner=None, max_bytes=limit)
            write_export(Path(folder), export, out, limit, blobs.open_source, temporary)

    await blocking(write, bulk=True)


async def kept(blobs: Blobs, run: RunRecord) -> Blob:
    """The workspace as a finished session left it."""
    return await blobs.get(run.tenant, left_by(run)[0])


def left_by(run: RunRecord) -> tuple[str, str | None]:
    """The digests of a finished session's workspace and, if that was kept too, of its home."""
    assert run.report is not None
    if run.report.evidence:
        return run.report.evidence[0].content_hash, (run.report.data or {}).get(HOME_KEY)
    why = (run.report.data or {}).get("workspace_error") or run.report.exit.detail or ""
    raise Problem(409, "workspace_unavailable", f"The session ended, and left no workspace. {why}".strip())
