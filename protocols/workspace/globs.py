"""Patterns that choose files by their paths.

Within a name, `*`, `?` and `[…]` are as in the shell, but they also match a leading dot. `**` stands for any
number of folders. A pattern that matches a folder chooses all that is beneath it.
"""

from fnmatch import fnmatchcase

_ANY = "**"


class Glob:
    def __init__(self, pattern: str) -> None:
        self._parts = [*(part for part in pattern.split("/") if part not in ("", ".")), _ANY]

    def matches(self, path: str) -> bool:
        return len(self._parts) in self._positions(path)

    def may_match_beneath(self, folder: str) -> bool:
        return bool(self._positions(folder))

    def _positions(self, path: str) -> set[int]:
        """Return each position in the pattern that `path` can reach. Nothing is tried twice, so no pattern is slow."""
        parts, reached = self._parts, self._with_skips({0})
        for name in path.split("/"):
            fitting = (
                at
                for at in reached
                if at < len(parts) and (name == parts[at] or fnmatchcase(name, parts[at]))
            )
            reached = self._with_skips({at if parts[at] == _ANY else at + 1 for at in fitting})
        return reached

    def _with_skips(self, reached: set[int]) -> set[int]:
        for at, part in enumerate(self._parts):
            if at in reached and part == _ANY:
                reached.add(at + 1)
        return reached
