"""Folders that outlast their sandboxes: installed packages, a build's layers, the builtin checkers.

    cache/folders/GROUP/TENANT/NAME/files    the folder
    cache/folders/GROUP/TENANT/NAME/size     its bytes on disk
    cache/folders/.drafts/                   what is checked out, on its way in, or on its way out

An entry appears and goes by one rename, and its modification time is its last use. Guests wrote its content,
so that is hostile. Everything here blocks, and is safe to call from any thread.
"""

import errno
import io
import os
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from pinfold.isolation.files import safe_paths, trees
from pinfold.isolation.files.ids import host_id
from pinfold.isolation.files.trees import Tree
from pinfold.protocols.model import check_filename
from pinfold.protocols.worker.errors import StartError
from pinfold.protocols.worker.facts import TreeSize
from pinfold.protocols.worker.specs import CacheKey, CacheLimits

#: Syncs that overlap share the journal's commits.
SYNC_THREADS = 16
_FILES, _SIZE = "files", "size"
_BLOCK_BYTES = 512


class FolderCache:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._drafts = root / ".drafts"
        self._drafts.mkdir(parents=True, exist_ok=True)
        #: What an earlier worker left unfinished.
        self._orphans = list(self._drafts.iterdir())
        #: Held to move an entry, and to change what follows.
        self._lock = threading.Lock()
        self._mounted: Counter[Path] = Counter()
        #: The folders that are checked out and may come back.
        self._checkouts: dict[Path, CacheKey] = {}

    def _place(self, key: CacheKey) -> Path:
        return self._root.joinpath(*map(check_filename, (key.group, key.tenant, key.name)))

    def _new_draft(self) -> Path:
        return self._drafts / secrets.token_hex(8)

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        (draft := self._new_draft()).mkdir(parents=True)
        try:
            yield draft
        finally:
            safe_paths.remove(draft)

    def has(self, key: CacheKey) -> bool:
        """Whether the cache has this folder. Asking counts as a use."""
        try:
            os.utime(self._place(key))
        except FileNotFoundError:
            return False
        return True

    def hold(self, key: CacheKey) -> Path:
        """Return a folder, and keep it for reading until `release`."""
        with self._lock:
            if not self.has(key):
                raise StartError(f"The worker's cache of {key.group} no longer has what the run needs.")
            self._mounted[self._place(key)] += 1
        return self._place(key) / _FILES

    def release(self, key: CacheKey) -> None:
        with self._lock:
            self._mounted -= Counter([self._place(key)])

    def checkout(self, key: CacheKey, owner: int, *, fresh: bool) -> Path:
        """Take a folder, or an empty one, out of the cache. It is the caller's alone until `discard`."""
        draft = self._new_draft()
        with self._lock:
            if fresh:
                self._checkouts = {folder: its for folder, its in self._checkouts.items() if its != key}
            self._checkouts[draft / _FILES] = key
            with suppress(FileNotFoundError):
                self._place(key).rename(draft)
        if fresh:
            safe_paths.remove(draft)
        if not draft.exists():
            (draft / _FILES).mkdir(parents=True)
            os.chown(draft / _FILES, host_id(owner), host_id(owner))
        return draft / _FILES

    def give_back(self, checkout: Path, limit: TreeSize | None) -> bool:
        """Put a checked-out folder back. It is not synced, which would take longer than the cache saves a build."""
        if not checkout.exists() or (size := _measure(checkout, limit)) is None:
            return False
        (checkout.parent / _SIZE).write_text(str(size))
        with self._lock:
            return checkout in self._checkouts and self._enter(checkout.parent, self._checkouts[checkout])

    def discard(self, checkout: Path, check: Callable[[], None] = lambda: None) -> None:
        with self._lock:
            self._checkouts.pop(checkout, None)
        safe_paths.remove(checkout.parent, check)

    def save(self, source: Path, key: CacheKey, owner: int, limit: TreeSize | None) -> bool:
        """Take a folder that nothing writes to any more."""
        if (size := _measure(source, limit)) is None:
            return False
        with self._draft() as draft:
            try:
                source.rename(draft / _FILES)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                (draft / _FILES).mkdir()
                _copy(Tree(source), Tree(draft / _FILES, owner))
            return self._commit(draft, key, size)

    def fill(self, key: CacheKey, archive: bytes) -> None:
        with self._draft() as draft:
            (draft / _FILES).mkdir()
            trees.unpack(io.BytesIO(archive), draft / _FILES, owner=0, max_bytes=len(archive))
            self._commit(draft, key, len(archive))

    def _commit(self, draft: Path, key: CacheKey, size: int) -> bool:
        (draft / _FILES).chmod(0o755)
        (draft / _SIZE).write_text(str(size))
        # Or a power cut could leave an entry of empty files, and every later run would fail on it.
        _sync_tree(draft)
        with self._lock:
            return self._enter(draft, key)

    def _enter(self, draft: Path, key: CacheKey) -> bool:
        if (place := self._place(key)).exists():
            return False
        place.parent.mkdir(parents=True, exist_ok=True)
        os.utime(draft)
        draft.rename(place)
        return True

    def trim(self, group: str, limits: CacheLimits) -> None:
        trash, keep, kept_bytes = [], {self._place(key) for key in limits.keep}, 0
        with self._lock:
            now = time.time()
            ages = {place: now - place.stat().st_mtime for place in (self._root / group).glob("*/*")}
            for place, age in sorted(ages.items(), key=lambda item: item[1]):
                size = int((place / _SIZE).read_text() or 0)
                needed = age <= limits.grace_seconds or place in keep or place in self._mounted
                too_much = limits.max_bytes is not None and kept_bytes + size > limits.max_bytes
                if not needed and (age > limits.max_idle_seconds or too_much):
                    trash.append(place.rename(self._new_draft()))
                else:
                    kept_bytes += size
        for path in trash:
            safe_paths.remove(path)

    def adopt_released(self, cache_dir: Path) -> None:
        """Move in the separate caches that the first release had. A gate that it queued still needs its packages."""
        for size in list(cache_dir.glob(f"npm/*/*/{_SIZE}")):
            entry = size.parent
            with suppress(FileNotFoundError):
                (entry / "node_modules").rename(entry / _FILES)
            if not entry.parent.name.startswith("."):
                self._enter(entry, CacheKey("npm", entry.parent.name, entry.name))
        for name in ("npm", "builds", "builtins"):
            with suppress(FileNotFoundError):
                self._orphans.append((cache_dir / name).rename(self._new_draft()))

    def remove_orphans(self) -> None:
        while self._orphans:
            safe_paths.remove(self._orphans.pop())


def _measure(folder: Path, limit: TreeSize | None) -> int | None:
    """Return a folder's bytes on disk, or None if it is over the limit."""
    try:
        entries = safe_paths.walk(folder, "", limit.files if limit else sys.maxsize, ordered=False)
        size = sum(entry.status.st_blocks for entry in entries) * _BLOCK_BYTES
    except safe_paths.UnsafePath:
        if limit is None:
            raise
        return None
    return size if limit is None or size <= limit.bytes else None


def _copy(source: Tree, target: Tree) -> None:
    for entry in source.walk():
        if entry.content:
            target.write(entry.path, entry.content, 0o755 if entry.executable else 0o644)
        elif entry.target is not None:
            target.link(entry.path, entry.target)
        else:
            target.make_folder(entry.path)


def _sync_tree(top: Path) -> None:
    entries = [e for e in safe_paths.walk(top, "", sys.maxsize, ordered=False) if e.is_file or e.is_folder]
    with ThreadPoolExecutor(SYNC_THREADS) as threads:
        shares = [entries[first::SYNC_THREADS] for first in range(SYNC_THREADS)]
        list(threads.map(partial(_sync, top), shares))
    with safe_paths.open_folder(top) as folder:
        os.fsync(folder)


def _sync(top: Path, entries: list[safe_paths.Entry]) -> None:
    for entry in entries:
        with (safe_paths.open_file if entry.is_file else safe_paths.open_folder)(top, entry.path) as opened:
            os.fsync(opened)
