"""The user's own folder, as one side of a mirror. Nothing here leaves it, or follows a link inside it."""

import itertools
import os
import stat
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from pinfold.isolation.files import projects
from pinfold.isolation.files.trees import Source, Tree, TreeLimits, write_tar
from pinfold.protocols.workspace.mirroring import CONFLICT_SUFFIX
from pinfold.protocols.workspace.privacy import Privacy

#: The daemon has its own, lower limit. This one stops a mistaken `cwd` before the upload.
MAX_BYTES = 8 * 1024**3


class _Git:
    """The repository that a folder is in, if any. It knows what is tracked, and ignore rules from elsewhere."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._place: list[str] = []
        #: Git's data directory, which need not be named `.git`.
        self.store: Path | None = None
        found = self._run("rev-parse", "--is-inside-work-tree", "--show-cdup", "--absolute-git-dir")
        if found.startswith("true\n"):
            _, top, store = found.removesuffix("\n").split("\n", 2)
            self.store = Path(store)
            # If the repository ignores this whole folder, as with a scratch folder, using it would hide every file.
            if not (top and self._run("check-ignore", ".")):
                # Fixed now, so that files which an agent writes are never taken for a repository.
                self._place = [f"--git-dir={store}", f"--work-tree={top or '.'}"]

    def _run(self, *words: str, stdin: str = "") -> str:
        command = ["git", "-c", "core.fsmonitor=false", "-c", "safe.bareRepository=explicit", *words]
        try:
            done = subprocess.run(command, cwd=self._root, input=os.fsencode(stdin), capture_output=True)
        except FileNotFoundError:
            return ""
        return os.fsdecode(done.stdout)

    def _paths(self, *words: str, stdin: str = "") -> set[str]:
        found = self._run(*self._place, *words, "-z", stdin=stdin) if self._place else ""
        return set(filter(None, found.split("\0")))

    def tracked(self) -> set[str]:
        return self._paths("ls-files", "--cached")

    def matching(self, paths: Iterable[str]) -> set[str]:
        """Return the paths that an ignore rule matches, whether or not they exist."""
        asked = "".join(f"./{path}\0" for path in paths)
        found = self._paths("check-ignore", "--no-index", "--stdin", stdin=asked) if asked else ()
        return {path.removeprefix("./") for path in found}

    def ignored(self) -> set[str]:
        found = self._paths("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
        # Git also lists a folder that no rule matches, if everything now in it is ignored.
        folders = {path for path in found if path.endswith("/")}
        return (found - folders) | self.matching(folder.removesuffix("/") for folder in folders)


class Folder:
    def __init__(self, root: Path, privacy: Privacy | None = None) -> None:
        self.root = root
        self.git = _Git(root)
        self._tree = Tree(root)
        self._privacy = privacy or Privacy()
        if self.git.store:
            self._privacy.paths.add(os.path.relpath(self.git.store, root.resolve()))
        self._tracked: set[str] = set()
        self._umask = os.umask(0o077)
        os.umask(self._umask)

    def hides(self, path: str) -> bool:
        """Whether the path is untracked and private, as of the last listing."""
        return path not in self._tracked and self._privacy.holds(path)

    def ignored_among(self, paths: Iterable[str]) -> set[str]:
        """Return the paths that are or have been ignored, as of the last listing. They need not exist."""
        asked = set(paths) - self._tracked
        found = self._privacy.among(asked)
        # Only git knows the rules from outside the folder, and a `!` inside it could undo them.
        outside = self.git.matching(asked - found)
        self._privacy.paths |= outside
        return found | outside

    def listing(self) -> dict[str, str]:
        rules: dict[str, str] = {}
        ignored, self._tracked = projects.ignored(self._tree, rules), self.git.tracked()
        hidden = self._privacy.paths
        hidden |= self.git.ignored()

        def skip(path: str, is_folder: bool) -> bool:
            if ignored(path, is_folder):
                hidden.add(path)
            return path in hidden

        found = projects.entries(self._tree, skip, self._tracked)
        prints = projects.portable(projects.listing(found, TreeLimits(MAX_BYTES)))
        self._privacy.remember(rules)
        return prints

    def pack(self, paths: Iterable[str], out: IO[bytes]) -> None:
        write_tar(self._tree.pick(paths), out, TreeLimits(MAX_BYTES))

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
