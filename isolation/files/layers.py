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
from pinfold.protocols.limits import MB

OPAQUE = "user.overlay.opaque"
WHITEOUT = ".wh."
OPAQUE_WHITEOUT = ".wh..wh..opq"
MAX_PATH_BYTES = 4096
#: A file has this many runs of data at most. Past them, its holes are written out.
MAX_EXTENTS = 10_000

#: The runtime works on these with its privileges when the layer is next used, so they must be Pinfold's own.
_RESERVED = {".pinfold-init", ".pinfold", "dev", "proc", "sys"}
_READ_BY_RUNTIMES = {"etc/passwd", "etc/group"}


def write_layer(upper: Path, out: IO[bytes]) -> None:
    """Left out are sockets, names that a layer would take for whiteouts, and paths too long or deep to unpack."""

    def skip(path: str, is_folder: bool) -> bool:
        too_deep = is_folder and path.count("/") + 1 >= safe_paths.MAX_DEPTH
        too_long = len(path) > MAX_PATH_BYTES - len(OPAQUE_WHITEOUT) - 1
        return path in _RESERVED or path.rpartition("/")[2].startswith(WHITEOUT) or too_deep or too_long

    first_names: dict[int, str] = {}
    for parent, entry in safe_paths.walk_with_parents(upper, max_entries=sys.maxsize, skip=skip):
        if _is_safe(entry):
            with suppress(FileNotFoundError, safe_paths.UnsafePath):  # The guest has just changed it.
                _write_entry(parent, entry, first_names, out)
    out.write(bytes(2 * tarfile.BLOCKSIZE))


def _is_safe(entry: Entry) -> bool:
    if entry.path in _READ_BY_RUNTIMES:
        return entry.is_file and entry.status.st_size <= MB
    return entry.path != "etc" or entry.is_folder


def _write_entry(parent: int, entry: Entry, first_names: dict[int, str], out: IO[bytes]) -> None:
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
            _write_file(header, file, status, out)
        if status.st_nlink > 1:
            first_names[status.st_ino] = entry.path


def _write_header(header: tarfile.TarInfo, out: IO[bytes], kind: bytes = tarfile.REGTYPE) -> None:
    header.type = kind
    out.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))


def _write_file(header: tarfile.TarInfo, file: BinaryIO, status: os.stat_result, out: IO[bytes]) -> None:
    """Holes cost a guest nothing, so they must not be written out. This is GNU tar's sparse format 0.1."""
    extents = [(0, status.st_size)]
    if status.st_size > status.st_blocks * 512 + MB:
        extents = [*_extents(file.fileno(), status.st_size), (status.st_size, 0)]
        header.pax_headers = {
            "GNU.sparse.size": str(status.st_size),
            "GNU.sparse.numblocks": str(len(extents)),
            "GNU.sparse.map": ",".join(f"{start},{size}" for start, size in extents),
        }
    header.size = sum(size for _, size in extents)
    _write_header(header, out)
    for start, size in extents:
        file.seek(start)
        shutil.copyfileobj(FixedSizeReader(file, size), out, CHUNK)
    out.write(bytes(-header.size % tarfile.BLOCKSIZE))


def _extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    for _ in range(MAX_EXTENTS):
        try:
            start = min(os.lseek(fd, end, os.SEEK_DATA), size)
            end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        if start == end:
            return
        yield start, end - start
    yield end, size - end
