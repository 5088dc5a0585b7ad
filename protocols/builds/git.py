"""Repository URLs, ref names, and the list of refs that a git host answers with."""

import re
from urllib.parse import urlsplit

from pinfold.protocols.problems import Problem, invalid

MAX_URL_LENGTH = 2048
MAX_REF_LENGTH = 1024
#: The longest packet that git's framing allows. A line of the older, unframed list gets the same.
MAX_LINE_BYTES = 65520

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_URL = re.compile(r"https?://(\[[0-9a-f:.]+\]|[a-z0-9_][a-z0-9_.-]*)(:[0-9]{1,5})?(/[!-~]*)?", re.I | re.A)
# git-check-ref-format's rules, and no leading dash, which a program would take for an option.
_BAD_REF = re.compile(r"^[-/]|[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|[/.]$|^@?$")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def check_url(url: str) -> str:
    if re.match(r"https?://[^/]*@", url, re.I):
        raise ValueError("must not hold a user or password; ask the operator to bind a credential to it")
    if len(url) > MAX_URL_LENGTH or not _URL.fullmatch(url):
        raise ValueError("must be an http:// or https:// URL, such as https://github.com/acme/agent")
    parts = urlsplit(url)
    if "?" in url or "#" in url or re.search(r"\\|%2f|%5c|/(\.|%2e){1,2}(/|$)", parts.path, re.I):
        raise ValueError("must be the repository's plain URL, with no query, fragment or dot segment")
    if parts.port == 0:
        raise ValueError("must not name port 0")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def endpoint(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme]


def identity(url: str) -> tuple[str, str, int, str]:
    """Return a key that is equal for all spellings of a repository: with or without `.git` or the default port."""
    parts = urlsplit(url)
    return parts.scheme, *endpoint(url), parts.path.removesuffix(".git")


def check_ref(ref: str) -> str:
    if len(ref) > MAX_REF_LENGTH or _BAD_REF.search(ref):
        raise ValueError("must be a branch, a tag, a full ref such as refs/heads/main, or a full commit id")
    return ref


def not_git() -> Problem:
    return Problem(
        422, "not_a_repository", "The URL answers, but not as a git repository. Give the URL that you clone."
    )


class Advertisement:
    """Reads `info/refs` in pieces of any size, and keeps only the lines that could be `ref`.

    A smart host frames each line with its length. A host of plain files sends bare lines.
    """

    def __init__(self, ref: str, *, framed: bool) -> None:
        self._ref, self._framed = ref, framed
        whole = ref == "HEAD" or ref.startswith("refs/")
        self._names = [ref] if whole else [f"refs/{under}{ref}" for under in ("", "heads/", "tags/")]
        self._wanted = {(name + peeled).encode() for name in self._names for peeled in ("", "^{}")}
        self._found: dict[str, str] = {}
        self._pending = b""
        self._complete = not framed

    def feed(self, data: bytes) -> None:
        data, start = self._pending + data, 0
        while (end := self._line_end(data, start)) is not None:
            self._take(data[start + 4 * self._framed : end])
            start = end
        self._pending = data[start:]
        if len(self._pending) > MAX_LINE_BYTES:
            raise not_git()

    def _line_end(self, data: bytes, start: int) -> int | None:
        if not self._framed:
            return data.find(b"\n", start) + 1 or None
        if len(header := data[start : start + 4]) < 4:
            return None
        if not re.fullmatch(rb"[0-9a-fA-F]{4}", header) or 0 < int(header, 16) < 4:
            raise not_git()
        end = start + max(int(header, 16), 4)
        return end if end <= len(data) else None

    def _take(self, line: bytes) -> None:
        # A framed list ends with an empty packet. Without it, a tag's peeled line may be what is missing.
        self._complete = not (self._framed and line)
        if not line or line.startswith((b"# service=", b"version 1", b"shallow ")):
            return
        commit, _, name = line.partition(b"\0")[0].rstrip(b"\r\n").partition(b" " if self._framed else b"\t")
        if not _COMMIT.fullmatch(commit.decode("latin-1")):
            raise not_git()
        if name in self._wanted:
            self._found[name.decode()] = commit.decode()

    def commit(self) -> str:
        """Return the commit that `ref` names. Call this once the whole list has been fed."""
        if self._pending or not self._complete:
            raise not_git()
        if _COMMIT.fullmatch(self._ref.lower()):
            return self._ref.lower()
        # An annotated tag is listed twice, and the line that ends in ^{} has its commit.
        found = {n: self._found.get(n + "^{}", self._found[n]) for n in self._names if n in self._found}
        if len(set(found.values())) > 1:
            raise invalid("ref", f"could be {' or '.join(found)}; give the full name.", "ambiguous_ref")
        if not found:
            advice = "Push it, or check its spelling. A commit id must be given in full."
            raise invalid("ref", f"the repository has no {self._ref!r}. {advice}", "ref_not_found")
        return next(iter(found.values()))
