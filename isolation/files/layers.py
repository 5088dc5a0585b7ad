"""The upper folder of an overlay, written as an OCI layer. The guest may be alive. Everything here blocks."""

import errno
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, BinaryIO

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import FIRST_GUEST_ID
from pinfold.isolation.files.safe_paths import Entry
from pinfold.isolation.files.trees import CHUNK, FixedSizeReader
from pinfold.isolation.sharing.slices import give_way
from pinfold.protocols.limits import MB

OPAQUE = "user.overlay.opaque"
WHITEOUT = ".wh."
OPAQUE_WHITEOUT = ".wh..wh..opq"
MAX_PATH_CHARACTERS = 4096
#: Leaves room for the whiteout that marks a folder as opaque.
MAX_SAVED_PATH_CHARACTERS = MAX_PATH_CHARACTERS - len(OPAQUE_WHITEOUT) - 1
MAX_SAVED_DEPTH = safe_paths.MAX_DEPTH - 1
#: A file has this many runs of data at most. Past them, its smallest holes are written out.
MAX_EXTENTS = 10_000

#: Where each run of a file's data starts and ends.
Extents = list[tuple[int, int]]

#: The runtime works on these with its privileges when the layer is next used, so they must be Pinfold's own.
_RESERVED = {".pinfold-init", ".pinfold", "dev", "proc", "sys"}
_READ_BY_RUNTIMES = {"etc/passwd", "etc/group"}
#: runc starts nothing if one of their lines is this long.
_MAX_LINE_BYTES = 64 * 1024


def write_layer(upper: Path, out: IO[bytes], max_hole_bytes: int) -> None:
    """Write an overlay's upper folder as a layer.

    It leaves out sockets, names like whiteouts, paths too long or deep to unpack, and files too full of holes.
    """

    def skip(path: str, is_folder: bool) -> bool:
        too_deep = is_folder and path.count("/") + 1 > MAX_SAVED_DEPTH
        too_long = len(path) > MAX_SAVED_PATH_CHARACTERS
        return path in _RESERVED or path.rpartition("/")[2].startswith(WHITEOUT) or too_deep or too_long

    first_names: dict[int, str] = {}
    holes = _Holes(max_hole_bytes)
    for parent, entry in safe_paths.walk_with_parents(upper, max_entries=sys.maxsize, skip=skip):
        with suppress(FileNotFoundError, safe_paths.UnsafePath):  # The guest has just changed it.
            if _is_safe(parent, entry):
                _write_entry(parent, entry, first_names, holes, out)
    out.write(bytes(2 * tarfile.BLOCKSIZE))


def _is_safe(parent: int, entry: Entry) -> bool:
    if entry.path in _READ_BY_RUNTIMES:
        lines = safe_paths.read_file(parent, entry.name, MB).split(b"\n")
        return max(map(len, lines)) < _MAX_LINE_BYTES
    return entry.path != "etc" or entry.is_folder


def _write_entry(
    parent: int, entry: Entry, first_names: dict[int, str], holes: "_Holes", out: IO[bytes]
) -> None:
    status, header = entry.status, tarfile.TarInfo(entry.path)
    header.mode, header.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    header.uid, header.gid = (max(0, each - FIRST_GUEST_ID) for each in (status.st_uid, status.st_gid))
    if stat.S_ISCHR(status.st_mode):  # No guest can make a device, so this is a whiteout.
        _write_header(tarfile.TarInfo(entry.path.removesuffix(entry.name) + WHITEOUT + entry.name), out)
    elif entry.is_folder:
        _write_header(header, out, tarfile.DIRTYPE)
        with safe_paths.open_folder(parent, entry.name) as folder:
            if OPAQUE in os.listxattr(folder) and os.getxattr(folder, OPAQUE) == b"y":
                _write_header(tarfile.TarInfo(f"{entry.path}/{OPAQUE_WHITEOUT}"), out)
    elif stat.S_ISLNK(status.st_mode):
        try:
            header.linkname = os.readlink(entry.name, dir_fd=parent)
        except OSError as error:
            raise FileNotFoundError from error
        _write_header(header, out, tarfile.SYMTYPE)
    elif stat.S_ISFIFO(status.st_mode):
        _write_header(header, out, tarfile.FIFOTYPE)
    elif entry.is_file and status.st_nlink > 1 and status.st_ino in first_names:
        header.linkname = first_names[status.st_ino]
        _write_header(header, out, tarfile.LNKTYPE)
    elif entry.is_file:
        with safe_paths.open_file(parent, entry.name) as file:
            if (extents := holes.extents(file.fileno(), status)) is None:
                return
            _write_file(header, file, status.st_size, extents, out)
        if status.st_nlink > 1:
            first_names[status.st_ino] = entry.path


def _write_header(header: tarfile.TarInfo, out: IO[bytes], kind: bytes = tarfile.REGTYPE) -> None:
    header.type = kind
    out.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))


def _write_file(header: tarfile.TarInfo, file: BinaryIO, size: int, extents: Extents, out: IO[bytes]) -> None:
    stored = sum(end - start for start, end in extents)
    header.size = size
    out.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8") if stored == size else sparse_header(header, extents))
    for start, end in extents:
        file.seek(start)
        shutil.copyfileobj(FixedSizeReader(file, end - start), out, CHUNK)
    out.write(bytes(-stored % tarfile.BLOCKSIZE))


def sparse_header(header: tarfile.TarInfo, extents: Extents) -> bytes:
    """Encode a file's header in GNU tar's sparse format 0.1."""
    runs = [*((start, end - start) for start, end in extents), (header.size, 0)]
    header.pax_headers = {
        "GNU.sparse.size": str(header.size),
        "GNU.sparse.numblocks": str(len(runs)),
        "GNU.sparse.map": ",".join(f"{start},{size}" for start, size in runs),
    }
    # From 8 GB the stored size would join those fields, and tarfile take it for the file's. GNU's block holds any.
    header.size = 0
    extended = header.tobuf(tarfile.PAX_FORMAT, "utf-8")[: -tarfile.BLOCKSIZE]
    header.size = sum(size for _, size in runs)
    return extended + header.tobuf(tarfile.GNU_FORMAT, "utf-8")[-tarfile.BLOCKSIZE :]


class _Holes:
    """A budget for writing out the holes of sparse files, which cost a guest nothing to make."""

    def __init__(self, max_bytes: int) -> None:
        self._left = max_bytes

    def extents(self, fd: int, status: os.stat_result) -> Extents | None:
        """Return the ranges of a file to write, or None if they would be over the budget."""
        if status.st_size <= status.st_blocks * 512:
            return [(0, status.st_size)]
        extents: Extents = []
        data = gap = 0
        for start, end in _data(fd, status.st_size):
            data += end - start
            _join(extents, start, end, gap)
            while len(extents) > MAX_EXTENTS:
                gap, apart, extents = max(2 * gap, tarfile.BLOCKSIZE), extents, []
                for each in apart:
                    _join(extents, *each, gap)
        if (filled := sum(end - start for start, end in extents) - data) > self._left:
            return None
        self._left -= filled
        return extents


def _join(extents: Extents, start: int, end: int, gap: int) -> None:
    if extents and start - extents[-1][1] <= gap:
        start = extents.pop()[0]
    extents.append((start, end))


def _data(fd: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        give_way()
        try:
            start = min(os.lseek(fd, end, os.SEEK_DATA), size)
            end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        if start == size:
            return
        yield start, end
