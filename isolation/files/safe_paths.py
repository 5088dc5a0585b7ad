"""Files beneath a folder whose content is hostile.

Each step of a path is opened from the step before, never through a link, so no name leads outside.
Only regular files are opened. Everything here blocks: call it in a thread unless the files are few and small.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

#: A walk holds one descriptor for each level. Real trees, node_modules included, stay far below this.
MAX_DEPTH = 128
MAX_ENTRIES = 1_000_000

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC

#: An open directory, or a path that the daemon itself chose.
Root = int | Path | str


class UnsafePath(Exception):
    """What is there is not what an honest guest leaves. The message names the path and the reason."""


@dataclass(frozen=True, slots=True)
class Entry:
    #: Relative to the root, with `/`. A name that is not UTF-8 has surrogate escapes.
    path: str
    #: Of the entry itself, not of what it may link to.
    status: os.stat_result

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


def _steps(path: str) -> list[str]:
    steps = [step for step in path.split("/") if step not in ("", ".")]
    if path.startswith("/") or ".." in steps or "\0" in path:
        raise UnsafePath(f"{path!r} is not a path beneath its folder")
    return steps


@contextmanager
def open_folder(root: Root, path: str = "") -> Iterator[int]:
    """A descriptor of the folder at `path`. Raises FileNotFoundError if there is none."""
    steps = _steps(path)
    fd = os.open(".", FOLDER_FLAGS, dir_fd=root) if isinstance(root, int) else os.open(root, FOLDER_FLAGS)
    try:
        for step in steps:
            try:
                child = os.open(step, FOLDER_FLAGS, dir_fd=fd)
            except OSError as error:
                if error.errno in (errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG):
                    raise UnsafePath(f"{step!r} in {path!r} is not a folder") from error
                raise
            os.close(fd)
            fd = child
        yield fd
    finally:
        os.close(fd)


def open_file(root: Root, path: str, max_bytes: int | None = None) -> BinaryIO:
    """The regular file at `path`, for reading. Raises FileNotFoundError if there is none."""
    *parents, name = _steps(path) or ["."]
    with open_folder(root, "/".join(parents)) as folder:
        # O_PATH pins the inode without opening it, so a FIFO cannot block and a device is never touched.
        pinned = os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, dir_fd=folder)
    try:
        status = os.fstat(pinned)
        if not stat.S_ISREG(status.st_mode):
            raise UnsafePath(f"{path!r} is not a regular file")
        if max_bytes is not None and status.st_size > max_bytes:
            raise UnsafePath(f"{path!r} is larger than {max_bytes} bytes")
        return open(f"/proc/self/fd/{pinned}", "rb")
    finally:
        os.close(pinned)


def read_file(root: Root, path: str, max_bytes: int) -> bytes:
    with open_file(root, path, max_bytes) as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise UnsafePath(f"{path!r} is larger than {max_bytes} bytes")
    return content


def walk(root: Root, path: str = "", max_entries: int = MAX_ENTRIES) -> Iterator[Entry]:
    """Every entry beneath `path`, of any type: each folder's in name order, a folder before its content."""
    left = max_entries

    def visit(folder: int, prefix: str, depth: int) -> Iterator[Entry]:
        nonlocal left
        if depth > MAX_DEPTH:
            raise UnsafePath(f"folders are nested more than {MAX_DEPTH} deep")
        names = []
        with os.scandir(folder) as listing:
            for item in listing:
                left -= 1
                if left < 0:
                    raise UnsafePath(f"there are more than {max_entries} files and folders")
                names.append(item.name)
        for name in sorted(names):
            entry = Entry(prefix + name, os.stat(name, dir_fd=folder, follow_symlinks=False))
            yield entry
            if entry.is_folder:
                with open_folder(folder, name) as child:
                    yield from visit(child, entry.path + "/", depth + 1)

    with open_folder(root, path) as top:
        yield from visit(top, "".join(step + "/" for step in _steps(path)), 1)


def remove(path: Path | str) -> None:
    """Delete a tree, however deep, that nothing writes to any more. It need not exist."""
    try:
        return os.rmdir(path)
    except FileNotFoundError:
        return
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
    fd = os.open(path, FOLDER_FLAGS)
    # shutil.rmtree recurses and holds a descriptor for each level, and a guest chooses the depth.
    try:
        levels = [_unlink_files(fd)]
        while True:
            descend = bool(levels[-1])
            if not descend and len(levels) == 1:
                break
            step = os.open(levels[-1][-1] if descend else "..", FOLDER_FLAGS, dir_fd=fd)
            os.close(fd)
            fd = step
            if descend:
                levels.append(_unlink_files(fd))
            else:
                levels.pop()
                os.rmdir(levels[-1].pop(), dir_fd=fd)
    finally:
        os.close(fd)
    os.rmdir(path)


def _unlink_files(folder: int) -> list[str]:
    """Unlink all but the folders, and name those."""
    folders = []
    with os.scandir(folder) as listing:
        for item in listing:
            if item.is_dir(follow_symlinks=False):
                folders.append(item.name)
            else:
                os.unlink(item.name, dir_fd=folder)
    return folders
