"""One layer's worth of the host's files, packed the same way every time."""

import os
import posixpath
import re
import shutil
import subprocess
import sysconfig
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pinfold.daemon.services.images.export import END_OF_ARCHIVE, member
from pinfold.isolation.files.tar_stream import CHUNK_BYTES
from pinfold.protocols.worker.errors import BadImage

#: Searched before PATH, which may begin with a version manager's shims.
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
#: 2000-01-01. Zip files cannot hold a time before 1980, and some tools read 0 as "missing".
FIXED_TIME = 946684800
LDD_TIMEOUT_SECONDS = 120

_LIBRARY = re.compile(r"^\t(?:(\S+) => )?(/.+) \(0x[0-9a-f]+\)$", re.MULTILINE)
#: glibc loads the first when a thread exits. Prebuilt Node addons and Python wheels link to the rest.
_UNLISTED = ("libgcc_s.so.1", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1")


@dataclass(frozen=True, slots=True)
class _Entry:
    kind: bytes
    mode: int
    content: Path | bytes = b""
    target: str = ""


def find_program(name: str) -> Path | None:
    found = shutil.which(name, path=f"{SYSTEM_PATH}:{os.environ.get('PATH', '')}")
    return Path(found).resolve() if found else None


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def list_libraries(binaries: Iterable[Path]) -> str:
    return subprocess.run(
        ["ldd", *map(str, binaries)],
        env={"PATH": SYSTEM_PATH, "LC_ALL": "C"},
        capture_output=True,
        text=True,
        timeout=LDD_TIMEOUT_SECONDS,
        check=False,  # It fails for a static binary, which needs nothing.
    ).stdout


class LayerBuilder:
    """Builds one layer. Paths are the image's, with no leading slash. Owners and times are never the host's."""

    def __init__(self, chosen: Mapping[str, Path] | None = None) -> None:
        #: Programs that the operator has named in place of the host's.
        self.chosen = chosen or {}
        self.entries: dict[str, _Entry] = {}
        self._binaries: dict[Path, str] = {}

    def _add(self, path: str, entry: _Entry) -> None:
        if (parent := posixpath.dirname(path)) and parent not in self.entries:
            self.folder(parent)
        self.entries[path] = entry

    def folder(self, path: str, mode: int = 0o755) -> None:
        self._add(path, _Entry(tarfile.DIRTYPE, mode))

    def link(self, path: str, target: str) -> None:
        self._add(path, _Entry(tarfile.SYMTYPE, 0o777, target=target))

    def data(self, path: str, content: bytes, mode: int = 0o644) -> None:
        self._add(path, _Entry(tarfile.REGTYPE, mode, content))

    def file(self, path: str, source: Path) -> None:
        executable = source.stat().st_mode & 0o100
        if (executable or source.suffix == ".so") and is_elf(source):
            # One binary often has many names: git's commands, or all of busybox.
            first = self._binaries.setdefault(source.resolve(), path)
            if first != path:
                self.link(path, f"/{first}")
                return
        self._add(path, _Entry(tarfile.REGTYPE, 0o755 if executable else 0o644, source))

    def programs(self, names: Iterable[str], *, required: bool = False) -> None:
        for name in names:
            if source := self.chosen.get(name) or find_program(name):
                self.file(f"usr/bin/{name}", source)
            elif required:
                raise BadImage(f"this host has no {name}; install it")

    def libraries(self, sonames: Iterable[str]) -> None:
        """Add those of the named libraries that the host has."""
        folder = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
        for soname in sonames:
            if (source := (folder / soname).resolve()).exists():
                self._binaries[source] = f"usr/lib/{soname}"
                self._add(f"usr/lib/{soname}", _Entry(tarfile.REGTYPE, 0o755, source))

    def tree(self, path: str, source: Path, skip: Callable[[str], bool] = lambda _: False) -> None:
        """Copy a folder. A link that leaves it is dropped: it may lead to the host's configuration."""
        source = source.resolve()
        for folder, folders, files in os.walk(source):
            inside = folder[len(str(source)) + 1 :]
            folders[:] = sorted(name for name in folders if not skip(posixpath.join(inside, name)))
            for name in (*folders, *sorted(files)):
                item, relative = Path(folder, name), posixpath.join(inside, name)
                if skip(relative):
                    continue
                if item.is_symlink():
                    if (target := item.resolve()).is_relative_to(source):
                        self.link(f"{path}/{relative}", os.path.relpath(target, folder))
                elif item.is_file():
                    self.file(f"{path}/{relative}", item)

    def add_libraries(self, below: Iterable["LayerBuilder"]) -> None:
        """Add what the binaries load and the lower layers lack, all in the one folder that loaders search."""
        if not self._binaries:
            return
        listing = list_libraries(self._binaries)
        lower = {path: entry.content for builder in below for path, entry in builder.entries.items()}
        for name, found in sorted(set(_LIBRARY.findall(listing))):
            libraries = {posixpath.basename(name or found): Path(found).resolve()}
            if name == "libc.so.6":
                beside = [Path(found).with_name(each) for each in _UNLISTED]
                libraries |= {each.name: each.resolve() for each in beside if each.exists()}
            for soname, source in libraries.items():
                if lower.get(path := f"usr/lib/{soname}") != source:
                    self._add(path, _Entry(tarfile.REGTYPE, 0o755, source))

    def _pieces(self) -> Iterator[bytes]:
        for path, entry in sorted(self.entries.items(), key=lambda item: item[0].split("/")):
            header = tarfile.TarInfo(path)
            header.type, header.mode, header.linkname = entry.kind, entry.mode, entry.target
            header.mtime = FIXED_TIME
            yield from member(header, entry.content)
        yield END_OF_ARCHIVE

    def chunks(self) -> Iterator[bytes]:
        """The layer as a tar archive."""
        pending = bytearray()
        for piece in self._pieces():
            pending += piece
            if len(pending) >= CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
        yield bytes(pending)
