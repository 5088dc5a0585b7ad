"""Copies files and folders between this host and a sandbox. What comes out is untrusted, since the guest chooses it."""

import io
import posixpath
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pinfold.cli.packing import packed
from pinfold.isolation.files import trees
from pinfold.protocols.problems import Problem, invalid
from pinfold.resources.inside import Inside
from pinfold.wire import SyncWire

STREAM = "-"


def inside(argument: str) -> tuple[str, str] | None:
    """Split `ID:PATH` into the sandbox's id and the path. Return None for a local path."""
    found = re.fullmatch(r"((?:sbx|ses)_[^/:]*):(.*)", argument, re.DOTALL)
    return (found[1], found[2] or ".") if found else None


def _name(path: str) -> str:
    """Return the name that a copy gets in its target folder. It is empty for `folder/.`, which copies the contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..", "~") else name


class _Download(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], limits: trees.TreeLimits | None = None) -> None:
        self._chunks, self._limits, self._rest = chunks, limits, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        if self._limits:
            self._limits.spend(count, 0)
        return count


class Copier:
    """Copies as `cp -r` does: a copy to an existing folder goes inside it. Each method returns the copy's path."""

    def __init__(self, sandboxes: Inside[SyncWire], sandbox_id: str, user: str | None) -> None:
        self._sandboxes, self._id, self._user = sandboxes, sandbox_id, user

    def _is_folder(self, path: str) -> bool:
        try:
            entry = self._sandboxes.stat(self._id, path, user=self._user)
        except Problem as problem:
            if problem.code != "file_not_found":
                raise
            return False
        return "folder" in (entry.kind, entry.target_kind)

    def send(self, source: str, to: str) -> str:
        if source == STREAM:
            return self._sandboxes.write_file(self._id, to, sys.stdin.buffer, user=self._user).path
        mode = (local := Path(source)).stat().st_mode
        if self._is_folder(to) or (to.endswith("/") and not stat.S_ISDIR(mode)):
            to = posixpath.join(to, _name(source))
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            with local.open("rb") as pipe:
                return self._sandboxes.write_file(self._id, to, pipe, user=self._user).path
        # A file goes as a tar too, which keeps its mode and its time.
        folder, name = (to, ".") if stat.S_ISDIR(mode) else posixpath.split(to)
        with packed(lambda archive: archive.add(local.resolve(), name)) as tar:
            made = self._sandboxes.write_tar(self._id, folder or ".", tar, user=self._user)
        return posixpath.normpath(posixpath.join(made.path, name))

    def fetch(self, source: str, to: str, max_bytes: int) -> str:
        if to == STREAM:
            sys.stdout.buffer.writelines(self._sandboxes.read_file(self._id, source, user=self._user))
            sys.stdout.buffer.flush()
            return to
        entry, local = self._sandboxes.stat(self._id, source, user=self._user), Path(to)
        is_folder = "folder" in (entry.kind, entry.target_kind)
        goes_inside = local.is_dir() or (to.endswith("/") and not is_folder)
        target = local / _name(source) if goes_inside else local
        # An earlier copy may have brought the link.
        if target.is_symlink() and not (target == local and to.endswith(("/", "/."))):
            raise invalid("TO", f"{str(target)!r} is a link. Remove it, or name what it leads to")
        if target.exists() and not (target.is_dir() if is_folder else target.is_file()):
            wanted = "a folder" if is_folder else "a regular file"
            raise invalid("TO", f"{str(target)!r} is not {wanted}. Choose another name")
        (target if is_folder else target.parent).mkdir(parents=True, exist_ok=True)
        try:
            if is_folder:
                tar = _Download(self._sandboxes.read_tar(self._id, source, user=self._user))
                trees.unpack(io.BufferedReader(tar), target, owner=None, max_bytes=max_bytes)
            else:
                chunks = self._sandboxes.read_file(self._id, source, user=self._user)
                mode = 0o755 if entry.kind == "file" and entry.mode & stat.S_IXUSR else 0o644
                content = io.BufferedReader(_Download(chunks, trees.TreeLimits(max_bytes)))
                trees.Tree(target.parent).write(target.name, content, mode)
        except trees.BadTree as fault:
            advice = " Or raise --max-mb." if f"{max_bytes:,} bytes" in str(fault) else ""
            raise Problem(422, "bad_archive", f"The copy stopped. {fault}{advice}") from None
        return str(target)
