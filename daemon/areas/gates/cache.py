"""Installed dependencies, kept on disk for each tenant so that a second entry installs nothing.

An entry of the cache is `TENANT/KEY/node_modules` beside a file that holds its size. It appears by one
rename and never changes; its folder's modification time is its last use.
"""

import errno
import os
import shutil
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold.isolation.files.trees import BadTree, Tree

MODULES = "node_modules"
#: What was used this recently stays, whatever the limits: after a restart its gate may not have resumed yet.
GRACE_SECONDS = 3600
#: No tenant has this name.
_DRAFTS = ".drafts"
_SIZE = "size"


def _copy(source: Tree, target: Tree) -> None:
    for entry in source.walk():
        if entry.content:
            target.write(entry.path, entry.content, 0o755 if entry.executable else 0o644)
        elif entry.target is not None:
            target.link(entry.path, entry.target)
        else:
            target.make_folder(entry.path)


class DependencyCache:
    """`keep` and `trim` block."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._in_use: Counter[Path] = Counter()

    def modules(self, tenant: str, key: str) -> Path:
        return self._root / tenant / key / MODULES

    def has(self, tenant: str, key: str) -> bool:
        """Asking counts as a use."""
        try:
            os.utime(self.modules(tenant, key).parent)
        except FileNotFoundError:
            return False
        return True

    @contextmanager
    def pinned(self, tenant: str, key: str) -> Iterator[None]:
        place = Counter([self.modules(tenant, key).parent])
        self._in_use += place
        try:
            yield
        finally:
            self._in_use -= place

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        (drafts := self._root / _DRAFTS).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=drafts, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def keep(self, tenant: str, key: str, project: Path, owner: int) -> None:
        """Take the `node_modules` that a dead guest left in `project`. Raises BadTree."""
        source, place = project / MODULES, self.modules(tenant, key).parent
        with suppress(FileExistsError):
            # npm makes none if every dependency is optional and for another platform.
            source.mkdir()
        if not stat.S_ISDIR(source.lstat().st_mode):
            raise BadTree(f"The install left a {MODULES} that is not a folder.")
        size = sum(entry.status.st_blocks * 512 for entry in Tree(source).walk())
        with self._draft() as draft:
            (staged := draft / key).mkdir()
            try:
                source.rename(staged / MODULES)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                (staged / MODULES).mkdir()
                _copy(Tree(source), Tree(staged / MODULES, owner))
            for folder in (staged, staged / MODULES):
                folder.chmod(0o755)
            (staged / _SIZE).write_text(str(size))
            # Or a power cut could leave an entry of empty files, and every later gate would fail on it.
            os.sync()
            place.parent.mkdir(exist_ok=True)
            if not place.exists():
                staged.rename(place)

    def trim(self, max_age_seconds: float, max_bytes: int) -> None:
        """Remove what is too old, and the least recently used of what is too much."""
        now, kept = time.time(), 0
        for draft in self._root.glob(f"{_DRAFTS}/*"):
            with suppress(FileNotFoundError):
                if now - draft.stat().st_mtime > GRACE_SECONDS:
                    shutil.rmtree(draft)
        places = [size.parent for size in self._root.glob(f"*/*/{_SIZE}")]
        for place in sorted(places, key=lambda place: -place.stat().st_mtime):
            size, age = int((place / _SIZE).read_text()), now - place.stat().st_mtime
            spare = age > GRACE_SECONDS and place not in self._in_use
            if spare and (age > max_age_seconds or kept + size > max_bytes):
                with self._draft() as draft:
                    place.rename(draft / place.name)
            else:
                kept += size
