"""Moves files between a tar and a folder, when either may be hostile.

Folders are reached through `safe_paths`, so no link is ever followed, even while a guest is alive.
Everything here blocks: use a thread.
"""

import errno
import gzip
import io
import os
import secrets
import shutil
import stat
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol, cast

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import host_id
from pinfold.isolation.files.safe_paths import MAX_DEPTH, Skip, TooDeep, TooManyEntries, UnsafePath
from pinfold.isolation.files.tar_memory import forget_entries
from pinfold.isolation.sharing.slices import give_way

MAX_ENTRIES = 500_000
#: tarfile holds an entry's extended headers in memory. A longest path and link target fit in this.
MAX_HEADER_BYTES = 16 * 1024
CHUNK = 256 * 1024

#: The errors for a name that has gone, or has become something else, since it was listed.
_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL)


class BadTree(Exception):
    """The tar or the folder breaks a rule or a limit. The message is a sentence for the user."""


class Source(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Entry:
    """A folder, a link (with a `target`) or a regular file (with `content`, open until the next entry)."""

    path: str
    status: os.stat_result
    content: IO[bytes] | None = None
    target: str | None = None

    @property
    def executable(self) -> bool:
        return bool(self.status.st_mode & stat.S_IXUSR)


def parts(path: str) -> list[str]:
    try:
        names = safe_paths.steps_of(path)
    except UnsafePath:
        raise BadTree(
            f"The path {path[:200]!r} leaves the folder; use relative paths without '..'."
        ) from None
    if len(names) > MAX_DEPTH:
        raise BadTree(f"The path {path[:200]!r} is more than {MAX_DEPTH} folders deep; flatten it.")
    return names


def _cause(error: OSError | UnsafePath) -> OSError | None:
    cause = error if isinstance(error, OSError) else error.__cause__
    return cause if isinstance(cause, OSError) else None


@contextmanager
def _unless_changed(path: str) -> Iterator[None]:
    """Leaves the block if `path` has gone, or is not what it was a moment ago."""
    try:
        yield
    except (OSError, UnsafePath) as error:
        if (cause := _cause(error)) and cause.errno not in _CHANGED:
            raise BadTree(f"Cannot read {path[:200]!r}: {cause.strerror}.") from cause


def _open_entry(parent: int, name: str, path: str, status: os.stat_result, files: ExitStack) -> Entry | None:
    """Open an entry, or return None for a special file. A regular file stays open until `files` closes."""
    if stat.S_ISDIR(status.st_mode):
        return Entry(path, status)
    with _unless_changed(path):
        if stat.S_ISLNK(status.st_mode):
            return Entry(path, status, target=os.readlink(name, dir_fd=parent))
        content = files.enter_context(safe_paths.open_file(parent, name))
        return Entry(path, os.fstat(content.fileno()), content=content)
    return None


class Tree:
    """A folder that nothing done through this object can leave. New files belong to guest id `owner`."""

    def __init__(self, folder: Path, owner: int | None = None) -> None:
        # With the dot, since the folder itself may be a link: its user chose it.
        self._root = os.path.join(folder, ".")
        self._owner = owner

    def _own(self, parent: int, name: str) -> None:
        if self._owner is not None:
            os.chown(name, host_id(self._owner), host_id(self._owner), dir_fd=parent, follow_symlinks=False)

    def _make_step(self, parent: int, name: str) -> None:
        os.mkdir(name, dir_fd=parent)
        if self._owner is not None:
            self._own(parent, name)
            with safe_paths.open_folder(parent, name) as made:
                os.fchmod(made, 0o755)

    def _descend(self, names: list[str], create: bool = False) -> AbstractContextManager[int]:
        return safe_paths.open_folder(self._root, "/".join(names), self._make_step if create else None)

    @contextmanager
    def _changing(self, path: str, create: bool = True) -> Iterator[tuple[int, str]]:
        if not (names := parts(path)):
            raise BadTree(f"The path {path!r} names no file.")
        try:
            with self._descend(names[:-1], create) as parent:
                yield parent, names[-1]
        except (OSError, UnsafePath) as error:
            cause = _cause(error)
            if cause is None or cause.errno in (errno.ENOTDIR, errno.ELOOP):
                why = "a link or a file stands where a folder should"
            else:
                why = cause.strerror or str(cause)
            raise BadTree(f"Cannot write {path[:200]!r}: {why}.") from cause

    @contextmanager
    def look(self, path: str) -> Iterator[Entry | None]:
        """What is at `path`. None if that is nothing, a special file, or behind a link."""
        give_way()
        *folders, name = parts(path) or ["."]
        entry = None
        with ExitStack() as files:
            with _unless_changed(path), self._descend(folders) as parent:
                status = os.stat(name, dir_fd=parent, follow_symlinks=False)
                entry = _open_entry(parent, name, path, status, files)
            yield entry

    def pick(self, paths: Iterable[str]) -> Iterator[Entry]:
        for path in paths:
            with self.look(path) as entry:
                if entry:
                    yield entry

    def walk(self, skip: Skip | None = None) -> Iterator[Entry]:
        """Yield every entry, sorted, each folder before its contents. `skip(path, is_folder)` prunes."""
        last = None
        try:
            for parent, last in safe_paths.walk_with_parents(self._root, skip=skip):
                with ExitStack() as files:
                    if entry := _open_entry(parent, last.name, last.path, last.status, files):
                        yield entry
        except TooDeep as error:
            raise BadTree(f"The folders are nested more than {MAX_DEPTH} deep; flatten them.") from error
        except TooManyEntries as error:
            most = safe_paths.MAX_ENTRIES
            raise BadTree(f"There are more than {most:,} files and folders; leave some out.") from error
        except OSError as error:
            if last is None:
                raise  # The folder itself is missing or shut, which is no fault of its content.
            raise BadTree(f"Cannot read {last.path[:200]!r}: {error.strerror}.") from error

    def make_folder(self, path: str) -> None:
        if names := parts(path):
            with self._changing("/".join([*names, "_"])):
                pass

    def write(
        self,
        path: str,
        content: Source,
        mode: int,
        *,
        mtime: float | None = None,
        only_if: Callable[[], bool] | None = None,
    ) -> bool:
        """Write a file atomically, unless `only_if`, which is asked at the last moment, returns False."""
        with self._changing(path) as (parent, name), self._draft(parent) as draft:
            with open(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb"
            ) as file:
                shutil.copyfileobj(content, file, CHUNK)
                file.flush()
                os.fchmod(file.fileno(), mode & 0o777)
                if mtime is not None:
                    os.utime(file.fileno(), (mtime, mtime))
            if only_if and not only_if():
                return False
            self._own(parent, draft)
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            return True

    def link(self, path: str, target: str) -> None:
        with self._changing(path) as (parent, name), self._draft(parent) as draft:
            os.symlink(target, draft, dir_fd=parent)
            self._own(parent, draft)
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)

    @contextmanager
    def _draft(self, parent: int) -> Iterator[str]:
        name = f".pinfold-{secrets.token_hex(8)}"
        try:
            yield name
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)

    def remove(self, path: str) -> None:
        """Remove a file or a link if it is there, and the folders that this leaves empty."""
        with self.look(path) as entry:
            if entry is None or stat.S_ISDIR(entry.status.st_mode):
                return
        with self._changing(path, create=False) as (parent, name):
            os.unlink(name, dir_fd=parent)
        folders = parts(path)[:-1]
        with suppress(OSError, UnsafePath):
            while folders:
                name = folders.pop()
                with self._descend(folders) as parent:
                    os.rmdir(name, dir_fd=parent)


class TreeLimits:
    """Counts entries and bytes against their limits."""

    def __init__(self, max_bytes: int, max_entries: int = MAX_ENTRIES) -> None:
        self._max_bytes, self._max_entries = max_bytes, max_entries
        self._bytes = self._entries = 0

    def spend(self, size: int, entries: int = 1) -> None:
        self._bytes += size
        self._entries += entries
        if self._entries > self._max_entries:
            raise BadTree(f"There are more than {self._max_entries:,} files and folders; leave some out.")
        if self._bytes > self._max_bytes:
            raise BadTree(f"The files hold more than {self._max_bytes:,} bytes; leave some out.")


class FixedSizeReader:
    """`size` bytes of a file that a live guest may be growing or cutting: never more, and padded if fewer."""

    def __init__(self, source: Source, size: int) -> None:
        self._source, self._left = source, size

    def read(self, size: int = CHUNK, /) -> bytes:
        give_way()
        size = min(size, self._left)
        self._left -= size
        return self._source.read(size).ljust(size, b"\0")


class _Metered:
    """The file object that tarfile reads. It only goes forward, and limits the size of each entry's headers."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0
        self.allowance = MAX_HEADER_BYTES

    def read(self, size: int = CHUNK, /) -> bytes:
        if not 0 <= size <= self.allowance:
            raise tarfile.ReadError("a header is too long")
        self.allowance -= size
        self._position += size
        self.last = self._source.read(size)
        if len(self.last) < size:
            raise tarfile.ReadError("it is cut short")
        return self.last

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self.read(position - self._position)


def members(archive: IO[bytes], budget: TreeLimits) -> Iterator[tuple[tarfile.TarInfo, Source]]:
    """The entries of a plain or gzipped tar, each with its content, which is readable until the next."""
    if isinstance(archive, io.BufferedReader):  # It need not be able to seek.
        magic = archive.peek(2)
    else:
        archive.seek(-len(magic := archive.read(2)), os.SEEK_CUR)
    compressed = magic.startswith(b"\x1f\x8b")
    stream = _Metered(gzip.GzipFile(fileobj=archive, mode="rb") if compressed else archive)
    with _reading(), tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8") as tar:
        while member := tar.next():
            give_way()
            forget_entries(tar)
            if member.size < 0 or member.issparse():
                raise tarfile.ReadError(f"{member.name[:200]!r} is sparse or has a negative size")
            size = member.size if member.isreg() else 0
            budget.spend(size)
            stream.allowance = size
            content = FixedSizeReader(stream, size)
            yield member, content
            while content.read(CHUNK):
                pass
            stream.allowance = MAX_HEADER_BYTES
        # tarfile takes a damaged header for the end.
        if any(stream.last):
            raise tarfile.ReadError("a header is damaged")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, IndexError) as error:
        raise BadTree(f"This is not a readable tar or tar.gz ({error}); pack it again.") from error


def check(archive: IO[bytes], *, max_bytes: int, max_entries: int = MAX_ENTRIES) -> None:
    """Refuse a tar that is damaged, too large or leaves its folder, without writing anything."""
    for member, _ in members(archive, TreeLimits(max_bytes, max_entries)):
        parts(member.name)


def unpack(
    archive: IO[bytes],
    folder: Path,
    *,
    owner: int | None,
    max_bytes: int,
    max_entries: int = MAX_ENTRIES,
    skip: Callable[[list[str]], bool] | None = None,
) -> None:
    """Unpack a tar over `folder`. Hard links become copies. Devices, FIFOs and what `skip` names stay out."""
    tree, budget = Tree(folder, owner), TreeLimits(max_bytes, max_entries)
    known: set[int] = set()
    with _reading():
        for member, content in members(archive, budget):
            names = parts(member.name)
            if skip and skip(names):
                continue
            # Folders that a path only implies take inodes too.
            implied = {hash(tuple(names[:depth])) for depth in range(1, len(names))} - known
            budget.spend(0, len(implied))
            known |= implied
            mode = 0o755 if member.mode & stat.S_IXUSR else 0o644
            mtime = member.mtime if 0 <= member.mtime < 2**33 else None
            if member.isdir():
                known.add(hash(tuple(names)))
                tree.make_folder(member.name)
            elif member.isreg():
                tree.write(member.name, content, mode, mtime=mtime)
            elif member.issym():
                tree.link(member.name, member.linkname)
            elif member.islnk():
                with tree.look(member.linkname) as original:
                    if not original or not original.content:
                        raise BadTree(f"The hard link {member.name[:200]!r} names no earlier file.")
                    budget.spend(size := original.status.st_size, 0)
                    tree.write(member.name, FixedSizeReader(original.content, size), mode, mtime=mtime)


def write_tar(entries: Iterable[Entry], out: IO[bytes], budget: TreeLimits) -> None:
    with tarfile.TarFile(fileobj=out, mode="w", encoding="utf-8", copybufsize=CHUNK) as tar:
        for entry in entries:
            member = tarfile.TarInfo(entry.path)
            member.mtime = int(entry.status.st_mtime)
            member.mode = 0o755 if entry.executable else 0o644
            if entry.content:
                member.size = entry.status.st_size
            elif entry.target is not None:
                member.type, member.linkname = tarfile.SYMTYPE, entry.target
            else:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            budget.spend(member.size)
            tar.addfile(member, FixedSizeReader(entry.content, member.size) if entry.content else None)
            forget_entries(tar)


def pack(folder: Path, out: IO[bytes], *, max_bytes: int, max_entries: int = MAX_ENTRIES) -> None:
    """Write `folder` as a tar. Links are stored as links; sockets, devices and FIFOs are left out."""
    write_tar(Tree(folder).walk(), out, TreeLimits(max_bytes, max_entries))
