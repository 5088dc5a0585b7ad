"""A folder of a sandbox as a tar, in either direction. The file tool's records stand for the tar's headers."""

import stat
import tarfile
from collections.abc import AsyncIterator
from typing import IO

import trio

from pinfold.daemon.areas.sandboxes import files
from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.areas.sandboxes.tool import Tool
from pinfold.daemon.services.images.export import END_OF_ARCHIVE
from pinfold.isolation.files import trees
from pinfold.isolation.sharing.slices import sliced
from pinfold.protocols.api.sandboxes import FileEntry
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.file_tool import Entry, unpack_record
from pinfold.protocols.worker.interface import CHUNK_BYTES

_TYPES = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
_LATEST_SECONDS = 2**33


async def unpack(live: LiveSandbox, path: str, user: str | None, tar: IO[bytes], max_bytes: int) -> FileEntry:
    """Unpack a tar into the sandbox as `user`, without devices and pipes. `tar` is read in a thread."""

    def convert() -> None:
        pending = bytearray()

        def add(data: bytes, *, flush: bool = False) -> None:
            pending.extend(data)
            if flush or len(pending) >= CHUNK_BYTES:
                trio.from_thread.run(tool.send, bytes(pending))
                pending.clear()

        with sliced(live.tenant):
            for member, content in trees.members(tar, trees.TreeLimits(max_bytes)):
                if record := _record(member):
                    add(record)
                    while data := content.read(CHUNK_BYTES):
                        add(data)
        add(b"", flush=True)

    with await Tool.start(live, user, "unpack", path.rstrip("/") or "/") as tool:
        try:
            # A limiter of its own: a slow upload must not hold a thread that other work needs.
            await trio.to_thread.run_sync(convert, limiter=trio.CapacityLimiter(1))  # noqa: TID251
        except trees.BadTree as fault:
            raise Problem(422, "bad_archive", f"{fault} What came before that has been unpacked.") from None
        await tool.close_stdin()
        return files.view(await tool.result())


def _record(member: tarfile.TarInfo) -> bytes | None:
    kind = stat.S_IFDIR if member.isdir() else stat.S_IFLNK if member.issym() else stat.S_IFREG
    name = "/".join(trees.parts(member.name))
    if not name or member.isdev():
        return None
    target = "/".join(trees.parts(member.linkname)) or "." if member.islnk() else member.linkname
    if "\0" in target:
        raise trees.BadTree(f"The link {name[:200]!r} has a NUL in its target.")
    seconds = int(member.mtime) if 0 <= member.mtime < _LATEST_SECONDS else 0
    size, target = (member.size, "") if member.isreg() else (0, target if kind != stat.S_IFDIR else "")
    if not (member.isreg() or member.isdir() or target):
        return None
    return unpack_record(kind | member.mode & 0o777, size, seconds, name, target)


async def pack(live: LiveSandbox, user: str | None, path: str) -> Tool:
    """Start packing a folder, or refuse an unreadable one. Give the tool to `as_tar`, and close it afterwards."""
    return await files.opened(await Tool.start(live, user, "pack", path.rstrip("/") or "/"))


async def as_tar(tool: Tool) -> AsyncIterator[bytes]:
    """Convert the output of `pack` to a tar. Sockets and pipes are left out."""
    top, pending = await tool.entry(), bytearray()
    while top and (entry := await tool.entry()):
        if (header := _header(entry, top.path)) is None:
            continue
        pending += header.tobuf(tarfile.PAX_FORMAT, "utf-8")
        left = header.size
        while left and (data := await tool.receive(left)):
            pending += data
            left -= len(data)
            if len(pending) >= CHUNK_BYTES // 2:
                yield bytes(pending)
                pending.clear()
        pending += bytes(-header.size % tarfile.BLOCKSIZE)
        if len(pending) >= CHUNK_BYTES // 8:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + END_OF_ARCHIVE


def _header(entry: Entry, top: str) -> tarfile.TarInfo | None:
    if (kind := _TYPES.get(stat.S_IFMT(entry.mode))) is None:
        return None
    header = tarfile.TarInfo(entry.path.removeprefix(top).lstrip("/"))
    header.type, header.mode, header.linkname = kind, entry.mode & 0o777, entry.target
    header.mtime, header.size = max(0, entry.seconds), entry.size if header.isreg() else 0
    return header
