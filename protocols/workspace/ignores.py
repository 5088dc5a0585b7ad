"""`.gitignore` rules.

A guest writes these files and the daemon reads them. Libraries turn a pattern into one regular expression
that can backtrack for hours with the interpreter locked. Here each name is matched alone, in bounded time.
"""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass

from pinfold.protocols.decoding import decode_names

MAX_FILE_BYTES = 1024 * 1024
#: The most rules from all the files that apply to one folder. Later rules are dropped.
MAX_RULES = 5000
MAX_PATTERN_CHARACTERS = 512

#: Not the CRs of `Icon\r\r\n` and `Icon[\r]`, the usual rules for a file that macOS makes.
_CR_LINE_END = re.compile(r"(?<!\r)\r++(?![\n\]])")

_Step = Callable[[str], object] | None  # None is `**`


@dataclass(frozen=True, slots=True)
class _Rule:
    #: How many folders deep its file is.
    depth: int
    steps: tuple[_Step, ...]
    anchored: bool
    negated: bool
    folders_only: bool

    def matches(self, names: list[str]) -> bool:
        names = names[self.depth :] if self.anchored else names[-1:]
        reached = {0}
        for step in self.steps:
            if step is None:
                reached = set(range(min(reached), len(names) + 1))
            elif not (reached := {at + 1 for at in reached if at < len(names) and step(names[at])}):
                return False
        return len(names) in reached


def _step(pattern: str) -> _Step:
    if pattern == "**":
        return None
    # fnmatch has no backslash, and spells a negated class only with `!`.
    pattern = re.sub(
        r"\\(.)|\[\^", lambda m: "[!" if m[1] is None else re.sub(r"[*?[]", r"[\g<0>]", m[1]), pattern
    )
    return re.compile(fnmatch.translate(pattern)).match


def _rule(line: str, depth: int) -> _Rule | None:
    bare = line.rstrip(" ")
    line = bare + " " if bare.endswith("\\") and bare != line else bare
    negated, folders_only = line.startswith("!"), line.endswith("/")
    pattern = line.removeprefix("!").removesuffix("/")
    if line.startswith("#") or not pattern.strip("/") or len(pattern) > MAX_PATTERN_CHARACTERS:
        return None
    names = pattern.removeprefix("/").split("/")
    if names[-1] == "**":
        names[-1:] = ["*", "**"]
    return _Rule(depth, tuple(map(_step, names)), "/" in pattern, negated, folders_only)


def text_of(data: bytes) -> str:
    """Unlike git, read UTF-16 and CR line ends too. To ignore nothing would upload the user's private files."""
    # PowerShell's `>>` appends UTF-16 to a file of any encoding. No name holds a NUL.
    text = decode_names(data[:MAX_FILE_BYTES]).replace("\0", "")
    return _CR_LINE_END.sub("\n", text)


class Ignores:
    """Decides what is ignored, for a walk that does not enter ignored folders. `read` returns a file's text, or ""."""

    def __init__(self, read: Callable[[str], str]) -> None:
        self._read = read
        self._trail: list[tuple[str, tuple[_Rule, ...]]] = []

    def _rules(self, folders: list[str]) -> tuple[_Rule, ...]:
        rules: tuple[_Rule, ...] = ()
        for depth, name in enumerate(["", *folders]):
            if depth >= len(self._trail) or self._trail[depth][0] != name:
                lines = self._read("/".join([*folders[:depth], ".gitignore"])).split("\n")
                found = (_rule(line.removesuffix("\r"), depth) for line in lines[: MAX_RULES - len(rules)])
                self._trail[depth:] = [(name, (*rules, *filter(None, found)))]
            rules = self._trail[depth][1]
        return rules

    def __call__(self, path: str, is_folder: bool) -> bool:
        names = path.split("/")
        for rule in reversed(self._rules(names[:-1])):
            if (is_folder or not rule.folders_only) and rule.matches(names):
                return not rule.negated
        return False
