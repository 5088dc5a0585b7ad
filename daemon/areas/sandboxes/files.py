"""A sandbox's files, with the permissions of a user. Each call is one run of the file tool."""

import stat
from collections.abc import AsyncIterable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import trio

from pinfold.daemon.areas.sandboxes.live import LiveSandbox, place
from pinfold.daemon.areas.sandboxes.tool import Tool
from pinfold.isolation.sharing.turns import turn
from pinfold.protocols.api.sandboxes import MAX_LISTED, FileChange, FileEntry, FileKind, FileList
from pinfold.protocols.model import timestamp
from pinfold.protocols.worker.file_tool import CHANGE_FIELDS, Entry

#: A list ends early once its paths hold this much.
MAX_LIST_BYTES = 4 << 20
_ENTRIES_A_TURN = 100
#: Smaller pieces of a file are gathered, since each write to a remote worker waits for its answer.
_WRITE_BYTES = 256 * 1024
_EPOCH = datetime.fromtimestamp(0, UTC)
#: The last second of the year 9999.
_LATEST_SECONDS = 253_402_300_799
_KINDS: dict[int, FileKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
#: The kind of change for each of inotify's bits.
_CHANGES = {
    0x2: "written",
    0x4: "changed",
    0x40: "moved_away",
    0x80: "created",
    0x100: "created",
    0x200: "removed",
}


def _text(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="replace")


def view(entry: Entry) -> FileEntry:
    is_link, seconds = stat.S_ISLNK(entry.mode), min(max(0, entry.seconds), _LATEST_SECONDS)
    followed = _KINDS.get(stat.S_IFMT(entry.followed_mode), "other")
    return FileEntry(
        path=_text(entry.path),
        kind=_KINDS.get(stat.S_IFMT(entry.mode), "other"),
        size_bytes=entry.size,
        mode=stat.S_IMODE(entry.mode),
        owner=_text(entry.owner),
        group=_text(entry.group),
        modified_at=timestamp(_EPOCH + timedelta(seconds=seconds, microseconds=entry.nanoseconds // 1000)),
        target=_text(entry.target) if is_link else None,
        target_kind=followed if is_link and entry.followed_mode else None,
    )


async def simple(live: LiveSandbox, user: str | None, operation: str, path: str) -> FileEntry:
    """Run `stat`, `mkdir` or `remove` on a path, and return its entry."""
    with await Tool.start(live, user, operation, path.rstrip("/") or "/") as tool:
        return view(await tool.result())


async def move(live: LiveSandbox, user: str | None, path: str, to: str) -> FileEntry:
    # The tool starts in the home only if the first path begins there.
    source, target = (place(each) for each in (path, to))
    if target[0] == "~" and source[0] != "~":
        home = await simple(live, user, "stat", "~")
        target = "/", f"{home.path}/{target[1]}"
    with await Tool.start(live, user, "move", path, target[1]) as tool:
        return view(await tool.result())


async def listing(live: LiveSandbox, user: str | None, path: str, depth: int) -> FileList:
    items: list[FileEntry] = []
    size = 0
    with await Tool.start(live, user, "list", path.rstrip("/") or "/", str(depth)) as tool:
        while entry := await tool.entry():
            if (
                len(items) == MAX_LISTED
                or (size := size + len(entry.path) + len(entry.target)) > MAX_LIST_BYTES
            ):
                return FileList(items=items, truncated=True)
            items.append(view(entry))
            if not len(items) % _ENTRIES_A_TURN:
                async with turn():
                    await trio.lowlevel.checkpoint()
    return FileList(items=items)


async def read(live: LiveSandbox, user: str | None, path: str) -> Tool:
    """Start reading a file, or refuse one that cannot be opened. The caller takes the bytes, and closes the tool."""
    return await opened(await Tool.start(live, user, "read", path))


async def opened(tool: Tool) -> Tool:
    """Wait until the tool has begun to answer, and return it. If it fails, close it."""
    with ExitStack() as on_error:
        on_error.callback(tool.close)
        await tool.fill()
        on_error.pop_all()
    return tool


async def write(live: LiveSandbox, user: str | None, path: str, chunks: AsyncIterable[bytes]) -> FileEntry:
    with await Tool.start(live, user, "write", path) as tool:
        pending = bytearray()
        async for chunk in chunks:
            if not pending and len(chunk) >= _WRITE_BYTES:
                await tool.send(chunk)
                continue
            pending += chunk
            if len(pending) >= _WRITE_BYTES:
                await tool.send(bytes(pending))
                pending.clear()
        await tool.send(bytes(pending))
        await tool.close_stdin()
        return view(await tool.result())


class Watch:
    def __init__(self, tool: Tool, folder: str) -> None:
        self._tool = tool
        #: Every change's path begins with it.
        self.folder = folder
        self.close = tool.close

    async def take(self, seconds: float) -> FileChange | None:
        """Return the next change, or None if there is none within `seconds`."""
        with trio.move_on_after(seconds):
            while fields := await self._tool.record(CHANGE_FIELDS):
                if change := next((name for bit, name in _CHANGES.items() if int(fields[0]) & bit), None):
                    return FileChange.model_validate(
                        {"path": fields[1].decode(errors="replace"), "change": change}
                    )
        return None


async def watch(live: LiveSandbox, user: str | None, path: str, depth: int) -> Watch:
    """Watch a folder from the moment that this returns. A `depth` above 1 follows new folders to any depth."""
    with ExitStack() as on_error:
        tool = on_error.enter_context(
            await Tool.start(live, user, "watch", path.rstrip("/") or "/", str(depth))
        )
        first = await tool.record(CHANGE_FIELDS)
        assert first is not None
        on_error.pop_all()
    return Watch(tool, first[1].decode(errors="replace"))
