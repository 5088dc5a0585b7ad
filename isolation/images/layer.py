"""Unpack one hostile layer into one empty folder, in the form that overlayfs reads.

Every name is opened one component at a time from the folder's fd, and no link is ever followed, so
nothing outside can be reached. Extended attributes are dropped: `user.overlay.*` would steer the mount.
"""

import contextlib
import errno
import io
import os
import shutil
import stat
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pinfold.isolation.files import ids
from pinfold.isolation.files.layers import MAX_PATH_CHARACTERS, OPAQUE, OPAQUE_WHITEOUT, WHITEOUT
from pinfold.isolation.files.tar_stream import TarStream
from pinfold.protocols.sharing import SyncSteps
from pinfold.protocols.worker.errors import BadImage
from pinfold.protocols.worker.facts import TreeSize

#: Deeper than any node_modules, and shallow enough for the recursive tools that clean up.
MAX_DEPTH = 256

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
# No guest can gain ids, and on the host a set-id file would lend out a subordinate one.
_FILE_BITS = 0o777
_LATEST_TIME = 2**33

Parts = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Unpacked:
    #: The digest of the tar archive, which the image's config must name.
    diff_id: str
    size: TreeSize


def _split(name: str) -> Parts:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if ".." in parts:
        raise BadImage(f"the path {name[:200]!r} leads out of the layer")
    if len(parts) > MAX_DEPTH or len(name) > MAX_PATH_CHARACTERS or "\0" in name:
        raise BadImage(f"the path {name[:200]!r} is too long, too deep or holds a NUL")
    return parts


def _times(entry: tarfile.TarInfo) -> tuple[float, float]:
    moment = entry.mtime if 0 <= entry.mtime < _LATEST_TIME else 0
    return moment, moment


class _Tree:
    def __init__(self, root: int, stream: TarStream, limit: TreeSize) -> None:
        self._root = root
        self._stream = stream
        self._limit = limit
        # Archives list a folder's files together, so one open parent serves most entries.
        self._parent: tuple[Parts, int] = ((), os.dup(root))
        self._folder_times: dict[str, tuple[float, float]] = {}
        self.files = 0
        self.holes = 0

    def close(self) -> None:
        os.close(self._parent[1])

    def _count(self) -> None:
        self.files += 1
        if self.files > self._limit.files:
            raise BadImage("it holds more files than images.max_files allows")

    def _open(self, parts: Parts, *, create: bool) -> int:
        known, start = self._parent
        if parts[: len(known)] != known:
            known, start = (), self._root
        folder = os.dup(start)
        for name in parts[len(known) :]:
            try:
                try:
                    below = os.open(name, _FOLDER, dir_fd=folder)
                except (FileNotFoundError, NotADirectoryError):
                    found = self._mode(folder, name)
                    if not create or (found and not stat.S_ISCHR(found)):
                        raise
                    self._count()
                    below = self._make_folder(folder, name)
            finally:
                os.close(folder)
            folder = below
        return folder

    def _enter(self, parts: Parts) -> int:
        if parts != self._parent[0]:
            folder = self._open(parts, create=True)
            self.close()
            self._parent = (parts, folder)
        return self._parent[1]

    @staticmethod
    def _mode(parent: int, name: str) -> int:
        try:
            return os.lstat(name, dir_fd=parent).st_mode
        except FileNotFoundError:
            return 0

    def _clear(self, parent: int, name: str) -> None:
        """Remove what is at a name, since the later of two entries with one name wins."""
        if stat.S_ISDIR(found := self._mode(parent, name)):
            shutil.rmtree(name, dir_fd=parent)
        elif found:
            os.unlink(name, dir_fd=parent)

    def _make_folder(self, parent: int, name: str) -> int:
        if stat.S_ISDIR(found := self._mode(parent, name)):
            return os.open(name, _FOLDER, dir_fd=parent)
        if found:
            os.unlink(name, dir_fd=parent)
        os.mkdir(name, 0o700, dir_fd=parent)
        folder = os.open(name, _FOLDER, dir_fd=parent)
        os.fchown(folder, ids.host_id(0), ids.host_id(0))
        os.fchmod(folder, 0o755)
        if found:
            # What it replaced hid the layers below, so it must as well.
            os.setxattr(folder, OPAQUE, b"y")
        return folder

    def _folder(self, parts: Parts, entry: tarfile.TarInfo) -> None:
        folder = self._make_folder(self._enter(parts[:-1]), parts[-1])
        self.close()
        self._parent = (parts, folder)
        os.fchown(folder, ids.host_id(entry.uid), ids.host_id(entry.gid))
        os.fchmod(folder, entry.mode & 0o7777)
        self._folder_times["/".join(parts)] = _times(entry)

    def _whiteout(self, parent: int, name: str) -> None:
        """Apply a whiteout. It hides only lower layers, wherever it comes in its own layer."""
        hidden = name.removeprefix(WHITEOUT)
        if name == OPAQUE_WHITEOUT:
            os.setxattr(parent, OPAQUE, b"y")
        elif hidden in ("", ".", ".."):
            raise BadImage(f"the whiteout {name!r} names no file")
        elif not (found := self._mode(parent, hidden)):
            os.mknod(hidden, stat.S_IFCHR, os.makedev(0, 0), dir_fd=parent)
        elif stat.S_ISDIR(found):
            folder = os.open(hidden, _FOLDER, dir_fd=parent)
            os.setxattr(folder, OPAQUE, b"y")
            os.close(folder)

    def _copy(self, file: int, size: int) -> None:
        steps = SyncSteps()
        for piece in self._stream.pieces(size):
            size -= (length := len(piece))
            while piece:
                piece = piece[os.write(file, piece) :]
            if steps.due_after(length):
                os.fdatasync(file)
        if size:
            raise BadImage("its tar archive ends inside a file")

    def _file(self, parent: int, name: str, entry: tarfile.TarInfo) -> None:
        try:
            file = os.open(name, _NEW_FILE, 0o600, dir_fd=parent)
        except FileExistsError:
            self._clear(parent, name)
            file = os.open(name, _NEW_FILE, 0o600, dir_fd=parent)
        try:
            if entry.sparse is None:
                self._copy(file, entry.size)
            else:
                self._sparse(file, entry)
            os.fchown(file, ids.host_id(entry.uid), ids.host_id(entry.gid))
            os.fchmod(file, entry.mode & _FILE_BITS)
            os.utime(file, _times(entry))
        finally:
            os.close(file)

    def _sparse(self, file: int, entry: tarfile.TarInfo) -> None:
        # Each stored byte may dirty a block of its own, so the file counts at its full size.
        self.holes += max(entry.size, 0)
        if self.holes + self._stream.tell() > self._limit.bytes:
            raise BadImage("it unpacks to more than images.max_unpacked_mb allows")
        for offset, size in cast(list[tuple[int, int]], entry.sparse):
            if not 0 <= offset <= offset + size <= entry.size:
                raise BadImage(f"the sparse file {entry.name[:200]!r} has data outside itself")
            os.lseek(file, offset, os.SEEK_SET)
            self._copy(file, size)
        os.ftruncate(file, entry.size)

    def _hard_link(self, parent: int, name: str, entry: tarfile.TarInfo) -> None:
        target = _split(entry.linkname)
        try:
            folder = self._open(target[:-1], create=False)
            try:
                os.link(
                    "".join(target[-1:]), name, src_dir_fd=folder, dst_dir_fd=parent, follow_symlinks=False
                )
            finally:
                os.close(folder)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            raise BadImage(
                f"the hard link {entry.name[:200]!r} points at {entry.linkname[:200]!r}, "
                "which is not a file of the same layer"
            ) from None

    def add(self, entry: tarfile.TarInfo) -> None:
        self._count()
        if not (parts := _split(entry.name)):
            if not entry.isdir():
                raise BadImage("its root is not a folder")
            return
        if any(part.startswith(WHITEOUT) for part in parts[:-1]):
            return  # AUFS kept its own records in such folders.
        if entry.ischr() or entry.isblk():
            # Bootstrapped base images carry /dev/null and its like, which the sandbox's /dev covers.
            if parts[0] == "dev":
                return
            raise BadImage(f"{entry.name[:200]!r} is a device")
        name = parts[-1]
        if name.startswith(WHITEOUT):
            self._whiteout(self._enter(parts[:-1]), name)
        elif entry.isdir():
            self._folder(parts, entry)
        elif entry.isreg():
            self._file(self._enter(parts[:-1]), name, entry)
        else:
            self._special(self._enter(parts[:-1]), name, entry)

    def _special(self, parent: int, name: str, entry: tarfile.TarInfo) -> None:
        self._clear(parent, name)
        if entry.islnk():
            self._hard_link(parent, name, entry)
            return
        if entry.issym():
            os.symlink(entry.linkname, name, dir_fd=parent)
        elif entry.isfifo():
            os.mkfifo(name, dir_fd=parent)
            os.chmod(name, entry.mode & _FILE_BITS, dir_fd=parent)
        else:
            raise BadImage(f"{entry.name[:200]!r} has the unknown tar type {entry.type!r}")
        os.chown(name, ids.host_id(entry.uid), ids.host_id(entry.gid), dir_fd=parent, follow_symlinks=False)
        os.utime(name, _times(entry), dir_fd=parent, follow_symlinks=False)

    def date_folders(self) -> None:
        for path, times in self._folder_times.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # A later entry replaced it.
                folder = self._open(tuple(path.split("/")), create=False)
                os.utime(folder, times)
                os.close(folder)


def _extract(stream: TarStream, tree: _Tree) -> None:
    for entry in stream.entries():
        try:
            tree.add(entry)
        except NotADirectoryError:
            raise BadImage(f"the path {entry.name[:200]!r} leads through a link or a file") from None
        except (ValueError, OverflowError) as error:
            raise BadImage(f"{entry.name[:200]!r} has a malformed header ({error})") from None
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.EMLINK, errno.ENOENT):
                raise
            raise BadImage(f"{entry.name[:200]!r} cannot be made ({error.strerror})") from None
    tree.date_folders()


def unpack(source: io.BufferedReader, folder: Path, limit: TreeSize) -> Unpacked:
    """Fill the empty `folder`. After an error the caller removes what is there."""
    stream = TarStream(source, limit.bytes)
    root = os.open(folder, _FOLDER)
    try:
        os.fchown(root, ids.host_id(0), ids.host_id(0))
        os.fchmod(root, 0o755)
        with contextlib.closing(_Tree(root, stream, limit)) as tree:
            _extract(stream, tree)
    finally:
        os.close(root)
    diff_id = stream.finish()
    return Unpacked(diff_id, TreeSize(stream.tell() + tree.holes, tree.files))
