"""Git on the user's own repository, or on a new one. It is never given a folder that an agent made."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

from pinfold.protocols.problems import Problem

#: Hooks are turned off: a mirrored agent can edit a project's tracked hooks, and the user's config may name those.
_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "safe.bareRepository=explicit")


def joined(items: Iterable[str], end: str = "\n") -> str:
    return "".join(item + end for item in items)


class Git:
    def __init__(self, folder: Path, env: Mapping[str, str] | None = None) -> None:
        self.folder = folder
        self.env = dict(os.environ if env is None else env)

    def _call(self, words: tuple[str, ...], stdin: str | IO[bytes]) -> subprocess.CompletedProcess[bytes]:
        command = ["git", "-C", str(self.folder), *(w for each in _SETTINGS for w in ("-c", each)), *words]
        try:
            if isinstance(stdin, str):
                return subprocess.run(command, env=self.env, input=os.fsencode(stdin), capture_output=True)
            return subprocess.run(command, env=self.env, stdin=stdin, capture_output=True)
        except FileNotFoundError:
            raise Problem(422, "git_missing", "git is not on PATH; install it") from None

    def run(self, *words: str, stdin: str | IO[bytes] = "", failure: str | None = None) -> str:
        """Run git, and return its output without the last line ending. Raise Problem if it fails."""
        done = self._call(words, stdin)
        if done.returncode:
            why = done.stderr.decode(errors="replace").strip()
            raise Problem(422, "git_failed", f"{failure or f'git failed in {self.folder}:'}\n{why}".strip())
        return os.fsdecode(done.stdout).removesuffix("\n")

    def ask(self, *words: str) -> str | None:
        """Run git, and return its output, or None if its exit status is not 0."""
        done = self._call(words, "")
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")

    def items(self, *words: str, stdin: str = "") -> list[str]:
        """Run a git command that has `-z`, and return the NUL-separated items of its output."""
        return self.run(*words, stdin=stdin).split("\0")[:-1]

    def commit(self, name: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")

    def path(self, name: str) -> Path:
        """Return the path of one of git's own files. This also works in a linked worktree."""
        return (self.folder / self.run("rev-parse", "--git-path", name)).absolute()
