"""A folder seen as a project: the files that git would look at. Blocking, and shared with the command line."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import IO

from pinfold.isolation.files.safe_paths import Skip
from pinfold.isolation.files.trees import BadTree, Entry, FixedSizeReader, Tree, TreeLimits
from pinfold.protocols.workspace import ignores, patches
from pinfold.protocols.workspace.mirroring import CONFLICT_SUFFIX, is_git

#: Both versions of a changed file are held in memory.
MAX_PATCHED_FILE_BYTES = 32 * 1024 * 1024


def ignored(tree: Tree, texts: dict[str, str] | None = None) -> Skip:
    """Make a filter for what `.gitignore` files name, `.git` itself, and the copies kept from conflicts.

    Each `.gitignore` that it reads is put in `texts`.
    """

    def read(path: str) -> str:
        with tree.look(path) as entry:
            data = entry.content.read(ignores.MAX_FILE_BYTES) if entry and entry.content else b""
        if texts is not None and data:
            texts[path] = ignores.text_of(data)
        return ignores.text_of(data)

    rules = ignores.Ignores(read)
    return lambda path, is_folder: (
        is_git(path.rpartition("/")[2]) or path.endswith(CONFLICT_SUFFIX) or rules(path, is_folder)
    )


def entries(tree: Tree, skip: Skip, include: Iterable[str] = ()) -> Iterator[Entry]:
    """Yield what `skip` lets through, and then the rest of `include`. As in git, a tracked file is never ignored."""
    missing = set(include)
    for entry in tree.walk(skip):
        missing.discard(entry.path)
        yield entry
    yield from tree.pick(sorted(missing))


def _mode(entry: Entry) -> str:
    if entry.target is not None:
        return patches.LINK
    return patches.EXECUTABLE if entry.executable else patches.FILE


def fingerprint(entry: Entry | None) -> str | None:
    """Return an entry's `MODE:SHA256`, or None for a folder or a missing entry."""
    if entry is None or (entry.content is None and entry.target is None):
        return None
    digest = hashlib.sha256(os.fsencode(entry.target or ""))
    if entry.content:
        content = FixedSizeReader(entry.content, entry.status.st_size)
        while chunk := content.read():
            digest.update(chunk)
    return f"{_mode(entry)}:{digest.hexdigest()}"


def listing(found: Iterable[Entry], budget: TreeLimits) -> dict[str, str]:
    prints = {}
    for entry in found:
        budget.spend(entry.status.st_size if entry.content else 0)
        if mark := fingerprint(entry):
            prints[entry.path] = mark
    return prints


def portable(prints: dict[str, str]) -> dict[str, str]:
    """Drop the names that are not UTF-8, which JSON cannot carry."""
    return {path: mark for path, mark in prints.items() if path.encode(errors="replace").decode() == path}


def _version(tree: Tree, path: str) -> patches.Version | None:
    with tree.look(path) as entry:
        if entry and entry.target is not None:
            return patches.Version(patches.LINK, os.fsencode(entry.target))
        if not entry or not entry.content:
            return None
        if (size := entry.status.st_size) > MAX_PATCHED_FILE_BYTES:
            raise BadTree(
                f"{path[:200]!r} changed and is over {MAX_PATCHED_FILE_BYTES:,} bytes, too large for a patch. "
                "Take the workspace as a tar, or name the file in .gitignore."
            )
        return patches.Version(_mode(entry), entry.content.read(size))


def write_patch(old: Tree, new: Tree, out: IO[bytes], max_bytes: int) -> None:
    before = listing(old.walk(lambda path, _: is_git(path.rpartition("/")[2])), TreeLimits(max_bytes))
    # The rules that went in still count, or emptying `.gitignore` would let out all that it named.
    then, now = ignored(old), ignored(new)
    found = entries(new, lambda path, is_folder: now(path, is_folder) or then(path, is_folder), before)
    after = listing(found, TreeLimits(max_bytes))
    for path in sorted(before.keys() | after.keys()):
        if before.get(path) != after.get(path):
            out.writelines(patches.diff(path, _version(old, path), _version(new, path)))
