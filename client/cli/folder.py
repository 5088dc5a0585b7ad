"""The user's own folder, as one side of a mirror. Nothing here leaves it, or follows a link inside it."""

import itertools
import os
import stat
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from pinfold.isolation import projects
from pinfold.isolation.trees import Budget, Source, Tree, write_tar
from pinfold.protocols.workspace.mirroring import CONFLICT_SUFFIX

#: The daemon has its own, lower limit. This one stops a mistaken `cwd` before the upload.
MAX_BYTES = 8 * 1024**3


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._tree = Tree(root)
        # What was ever ignored stays so. Otherwise an agent could get `.env` by editing `.gitignore`.
        self._hidden: set[str] = set()
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        # Git also knows the user's global excludes, those of folders above, and what is tracked regardless.
        self._tracked = self._ask_git("--cached")
        self._hidden.update(self._ask_git("--others", "--ignored", "--exclude-standard", "--directory"))

    def _ask_git(self, *options: str) -> set[str]:
        command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", *options]
        try:
            done = subprocess.run(command, cwd=self.root, stdin=subprocess.DEVNULL, capture_output=True)
        except FileNotFoundError:
            return set()
        return {os.fsdecode(path).rstrip("/") for path in done.stdout.split(b"\0") if path}

    def hides(self, path: str) -> bool:
        return not self._hidden.isdisjoint(itertools.accumulate(path.split("/"), "{}/{}".format))

    def listing(self, known: Iterable[str] = ()) -> dict[str, str]:
        ignored = projects.ignored(self._tree)

        def skip(path: str, is_folder: bool) -> bool:
            if ignored(path, is_folder):
                self._hidden.add(path)
            return path in self._hidden

        found = projects.entries(self._tree, skip, self._tracked.union(known))
        return projects.portable(projects.listing(found, Budget(MAX_BYTES)))

    def pack(self, paths: Iterable[str], out: IO[bytes]) -> None:
        write_tar(self._tree.pick(paths), out, Budget(MAX_BYTES))

    def fingerprint(self, path: str) -> str | None:
        with self._tree.look(path) as entry:
            return projects.fingerprint(entry)

    def replace(self, path: str, content: Source, executable: bool, expected: str | None) -> bool:
        """Write the file, unless it is no longer the `expected` one. Its other permissions are kept."""
        with self._tree.look(path) as old:
            mode = stat.S_IMODE(old.status.st_mode) if old and old.content else 0o666 & ~self._umask
        if executable != bool(mode & stat.S_IXUSR):
            mode = mode | (mode & 0o444) >> 2 if executable else mode & ~0o111
        return self._tree.write(path, content, mode, only_if=lambda: self.fingerprint(path) == expected)

    def remove(self, path: str, expected: str | None) -> bool:
        if unchanged := self.fingerprint(path) == expected:
            self._tree.remove(path)
        return unchanged

    def keep_aside(self, path: str, content: Source) -> str:
        """Save the agent's side of a conflict beside the user's, under a name that is free."""
        names = (
            f"{path}{f'.{number}' if number > 1 else ''}{CONFLICT_SUFFIX}" for number in itertools.count(1)
        )
        name = next(name for name in names if not os.path.lexists(self.root / name))
        self.replace(name, content, False, None)
        return name
