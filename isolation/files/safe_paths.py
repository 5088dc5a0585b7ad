"""Files beneath a folder whose content is hostile.

Each step of a path is opened from the step before, never through a link, so no name leads outside.
That holds while a guest is alive and swapping folders for links. Only regular files are opened.
Everything here blocks: call it in a thread unless the files are few and small.
"""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pinfold.isolation.sharing.slices import give_way

#: A walk holds two descriptors for each level. Real trees, node_modules included, stay far below this.
MAX_DEPTH = 128
MAX_ENTRIES = 1_000_000

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC

#: An open directory, or a path that the daemon itself chose.
Root = int | Path | str
#: Given a path and whether it is a folder, says whether to leave it out, with all that it holds.
Skip = Callable[[str, bool], bool]


class UnsafePath(Exception):
    """A path holds something that an honest guest would not leave. The message names the path and the reason."""


class TooDeep(UnsafePath):
    """Folders are nested further than a walk goes."""


class TooManyEntries(UnsafePath):
    """A tree holds more than a walk was allowed to list."""


@dataclass(frozen=True, slots=True)
class Entry:
    #: The path, relative to the root, with `/`. A name that is not UTF-8 has surrogate escapes.
    path: str
    #: The status of the entry itself, not of what it may link to.
    status: os.stat_result

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


def steps_of(path: str) -> list[str]:
    steps = [step for step in path.split("/") if step not in ("", ".")]
    if path.startswith("/") or ".." in steps or "\0" in path:
        raise UnsafePath(f"{path!r} is not a path beneath its folder")
    return steps


@contextmanager
def open_folder(root: Root, path: str = "", make: Callable[[int, str], None] | None = None) -> Iterator[int]:
    """A descriptor of the folder at `path`.

    A missing step raises FileNotFoundError, unless there is a `make(parent, name)` to create it.
    """
    steps = steps_of(path)
    fd = os.open(".", FOLDER_FLAGS, dir_fd=root) if isinstance(root, int) else os.open(root, FOLDER_FLAGS)
    try:
        for step in steps:
            try:
                child = _open_step(fd, step, make)
            except OSError as error:
                if error.errno in (errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG):
                    raise UnsafePath(f"{step!r} in {path!r} is not a folder") from error
                raise
            os.close(fd)
            fd = child
        yield fd
    finally:
        os.close(fd)


def _open_step(parent: int, name: str, make: Callable[[int, str], None] | None) -> int:
    try:
        return os.open(name, FOLDER_FLAGS, dir_fd=parent)
    except FileNotFoundError:
        if make is None:
            raise
    make(parent, name)
    return os.open(name, FOLDER_FLAGS, dir_fd=parent)


def open_file(root: Root, path: str, max_bytes: int | None = None) -> BinaryIO:
    """The regular file at `path`, for reading. Raises FileNotFoundError if there is none."""
    *parents, name = steps_of(path) or ["."]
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


def walk(
    root: Root, path: str = "", max_entries: int = MAX_ENTRIES, *, ordered: bool = True
) -> Iterator[Entry]:
    """Every entry beneath `path`, of any type, a folder before its content. Raises TooDeep or TooManyEntries.

    If `ordered`, each folder is listed whole and given in name order. What a live guest deletes or renames
    meanwhile is left out.
    """
    for _, entry in walk_with_parents(root, path, max_entries, ordered=ordered):
        yield entry


def walk_with_parents(
    root: Root,
    path: str = "",
    max_entries: int = MAX_ENTRIES,
    *,
    ordered: bool = True,
    skip: Skip | None = None,
) -> Iterator[tuple[int, Entry]]:
    """As `walk`, with a descriptor of the folder that holds each entry. It is open until the next entry."""
    left = max_entries

    def names_in(folder: int) -> Iterator[str]:
        nonlocal left
        with os.scandir(folder) as listing:
            for item in listing:
                if (left := left - 1) < 0:
                    raise TooManyEntries(f"there are more than {max_entries} files and folders")
                yield item.name

    def level(parent: int, name: str, prefix: str) -> Generator[tuple[int, Entry], None, None]:
        try:
            folder = os.open(name, FOLDER_FLAGS, dir_fd=parent)
        except (FileNotFoundError, NotADirectoryError):
            return  # It has gone, or a link or a file has taken its place.
        try:
            for child in sorted(names_in(folder)) if ordered else names_in(folder):
                try:
                    status = os.stat(child, dir_fd=folder, follow_symlinks=False)
                except FileNotFoundError:
                    continue
                yield folder, Entry(prefix + child, status)
        finally:
            os.close(folder)

    with open_folder(root, path) as top:
        # A stack, since nested generators would pass each entry up through every level.
        levels = [level(top, ".", "".join(step + "/" for step in steps_of(path)))]
        try:
            while levels:
                if (found := next(levels[-1], None)) is None:
                    levels.pop()
                    continue
                give_way()
                parent, entry = found
                if skip and skip(entry.path, entry.is_folder):
                    continue
                yield found
                if entry.is_folder:
                    if len(levels) == MAX_DEPTH:
                        raise TooDeep(f"folders are nested more than {MAX_DEPTH} deep")
                    levels.append(level(parent, entry.name, entry.path + "/"))
        finally:
            for unfinished in levels:
                unfinished.close()


def remove(path: Path | str, check: Callable[[], None] = lambda: None) -> None:
    """Delete a tree, however deep, that nothing writes to any more. It need not exist. `check` may raise to stop it."""
    try:
        return os.rmdir(path)
    except FileNotFoundError:
        return
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
    empty(path, check)
    os.rmdir(path)


def empty(path: Path | str, check: Callable[[], None] = lambda: None) -> None:
    """As `remove`, but the folder itself stays."""
    fd = os.open(path, FOLDER_FLAGS)
    # shutil.rmtree recurses and holds a descriptor for each level, and a guest chooses the depth.
    try:
        levels = [_unlink_files(fd, check)]
        while True:
            descend = bool(levels[-1])
            if not descend and len(levels) == 1:
                break
            step = os.open(levels[-1][-1] if descend else "..", FOLDER_FLAGS, dir_fd=fd)
            os.close(fd)
            fd = step
            if descend:
                levels.append(_unlink_files(fd, check))
            else:
                levels.pop()
                os.rmdir(levels[-1].pop(), dir_fd=fd)
    finally:
        os.close(fd)


def _unlink_files(folder: int, check: Callable[[], None]) -> list[str]:
    """Unlink everything but the folders, and return the folders' names."""
    check()
    folders = []
    with os.scandir(folder) as listing:
        for item in listing:
            check()
            give_way()
            if item.is_dir(follow_symlinks=False):
                folders.append(item.name)
            else:
                os.unlink(item.name, dir_fd=folder)
    return folders
