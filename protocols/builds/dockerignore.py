"""`.dockerignore` rules, as Docker reads them. The fetch's guest uses this, so it needs only the standard library.

Unlike git's, each pattern starts at the top, and a later `!` brings a file back from inside an ignored folder.
A pattern can take long to match, so the daemon itself never applies one.
"""

import posixpath
import re
import warnings
from dataclasses import dataclass

from pinfold.protocols.decoding import Unreadable, decode_names

MAX_FILE_BYTES = 1024 * 1024

_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.")


def _translate(match: re.Match[str]) -> str:
    token, following = match[0], match.string[match.end() :]
    if token.startswith("**"):
        # Docker reads `**.log` as any name that ends so.
        ending = token == "**" and match.start() == 0 and not re.search(r"[*?[\\]", following)
        return ".*" if ending or not following else "(?:.*/)?"
    if token in ("[", "\\"):
        raise re.error(f"a lone {token}")
    if token.startswith("["):
        return token
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token[-1])


def _compile(pattern: str) -> re.Pattern[str]:
    """Compile a pattern into a regular expression that matches a path and everything beneath it."""
    with warnings.catch_warnings(action="ignore"):  # Python warns of classes whose meaning may change.
        return re.compile(_TOKEN.sub(_translate, pattern) + r"(?:/|\Z)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class _Rule:
    pattern: str
    expression: re.Pattern[str]
    negated: bool

    def reaches_into(self, folder: str) -> bool:
        names, steps = folder.split("/"), self.pattern.split("/")
        for name, step in zip(names, steps, strict=False):
            if "**" in step or "[" in step or "\\" in step:
                return True
            if not _compile(step).match(name):
                return False
        return len(steps) > len(names)


def _rule(number: int, line: str) -> _Rule | None:
    # PowerShell's `>>` appends UTF-16 to a file of any encoding.
    if "\0" in line:
        raise Unreadable(f"changes its encoding on line {number}; save it as UTF-8")
    if line.startswith("#") or not (line := line.strip()):
        return None
    if re.search("[\udc80-\udcff]", line):
        raise Unreadable(f"is not valid UTF-8 on line {number}; save it as UTF-8")
    pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    try:
        return _Rule(pattern, _compile(pattern), line.startswith("!"))
    except re.error:
        advice = "close each [, or write \\ before it"
        raise Unreadable(f"has {line[:100]!r} on line {number}, which is no pattern; {advice}") from None


class Rules:
    """A parsed `.dockerignore`, for paths relative to the context. It raises Unreadable rather than skip a rule."""

    def __init__(self, data: bytes = b"") -> None:
        if len(data) > MAX_FILE_BYTES:
            raise Unreadable(f"is over {MAX_FILE_BYTES} bytes; name folders in place of their files")
        lines = enumerate(re.split(r"\r\n?|\n", decode_names(data)), 1)
        self._latest_first = [rule for number, line in lines if (rule := _rule(number, line))][::-1]

    def ignores(self, path: str) -> bool:
        return next((not rule.negated for rule in self._latest_first if rule.expression.match(path)), False)

    def may_keep_some_of(self, folder: str) -> bool:
        """False if the folder need not even be listed."""
        for rule in self._latest_first:
            if rule.expression.match(folder):
                return rule.negated
            if rule.negated and rule.reaches_into(folder):
                return True
        return True
