"""Patches in git's format, which `git apply` takes, binary files and links included."""

import base64
import bisect
import hashlib
import os
import re
import string
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

CONTEXT_LINES = 3
#: A longer file is written as binary, since a list of short lines takes many times their size.
MAX_TEXT_LINES = 200_000

FILE, EXECUTABLE, LINK = "100644", "100755", "120000"
_LENGTH_LETTERS = string.ascii_letters.swapcase().encode()

#: The lines `[old_start:old_end]` become `[new_start:new_end]`.
_Change = tuple[int, int, int, int]


@dataclass(frozen=True, slots=True)
class Version:
    mode: str
    #: A link's content is its target.
    content: bytes


def _anchors(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The longest run, in order, of lines that each side has once: patience diff.

    difflib is cubic at worst, and a guest chooses the input. This is n log n always.
    """
    in_old, in_new = Counter(old), Counter(new)
    place = {line: j for j, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(i, place[line]) for i, line in enumerate(old) if line in place]
    tails: list[int] = []
    before: list[int] = []
    for index, (_, j) in enumerate(pairs):
        pile = bisect.bisect_left(tails, j, key=lambda top: pairs[top][1])
        before.append(tails[pile - 1] if pile else -1)
        tails[pile : pile + 1] = [index]
    run, index = [], tails[-1] if tails else -1
    while index >= 0:
        run.append(pairs[index])
        index = before[index]
    return run[::-1]


def _changes(old: list[bytes], new: list[bytes]) -> Iterator[_Change]:
    i = j = 0
    for anchor_i, anchor_j in [*_anchors(old, new), (len(old), len(new))]:
        end_i, end_j = anchor_i, anchor_j
        while i < end_i and j < end_j and old[i] == new[j]:
            i, j = i + 1, j + 1
        while i < end_i and j < end_j and old[end_i - 1] == new[end_j - 1]:
            end_i, end_j = end_i - 1, end_j - 1
        if i < end_i or j < end_j:
            yield i, end_i, j, end_j
        i, j = anchor_i + 1, anchor_j + 1


def _lines(content: bytes) -> list[bytes]:
    *whole, last = content.split(b"\n")
    return [line + b"\n" for line in whole] + ([last + b"\n\\ No newline at end of file\n"] if last else [])


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    groups: list[list[_Change]] = []
    for change in _changes(old, new):
        if groups and change[0] - groups[-1][-1][1] <= 2 * CONTEXT_LINES:
            groups[-1].append(change)
        else:
            groups.append([change])
    for group in groups:
        lead, trail = min(CONTEXT_LINES, group[0][0]), min(CONTEXT_LINES, len(old) - group[-1][1])
        i, j = group[0][0] - lead, group[0][2] - lead
        old_count, new_count = group[-1][1] + trail - i, group[-1][3] + trail - j
        yield b"@@ -%d,%d +%d,%d @@\n" % (i + bool(old_count), old_count, j + bool(new_count), new_count)
        for old_start, old_end, new_start, new_end in group:
            yield from (b" " + line for line in old[i:old_start])
            yield from (b"-" + line for line in old[old_start:old_end])
            yield from (b"+" + line for line in new[new_start:new_end])
            i = old_end
        yield from (b" " + line for line in old[i : i + trail])


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"GIT binary patch\nliteral %d\n" % len(content)
    packed = zlib.compress(content)
    for start in range(0, len(packed), len(_LENGTH_LETTERS)):
        piece = packed[start : start + len(_LENGTH_LETTERS)]
        yield b"%c%s\n" % (_LENGTH_LETTERS[len(piece) - 1], base64.b85encode(piece, pad=True))
    yield b"\n"


def _object_id(version: Version | None) -> bytes:
    if version is None:
        return b"0" * 40
    blob = b"blob %d\0%s" % (len(version.content), version.content)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest().encode()


def _quoted(side: str, path: str) -> bytes:
    raw = os.fsencode(f"{side}/{path}")
    safe = b"".join(b"%c" % c if 0x20 <= c < 0x7F and c not in b'"\\' else b"\\%03o" % c for c in raw)
    return raw if safe == raw and b" " not in raw else b'"%s"' % safe


def diff(path: str, old: Version | None, new: Version | None) -> Iterator[bytes]:
    """The part of a patch for one path. None is a side where it does not exist."""
    if old == new:
        return
    if old and new and (old.mode == LINK) != (new.mode == LINK):
        yield from diff(path, old, None)
        yield from diff(path, None, new)
        return
    a, b = _quoted("a", path), _quoted("b", path)
    yield b"diff --git %s %s\n" % (a, b)
    if old and new and old.mode != new.mode:
        yield f"old mode {old.mode}\nnew mode {new.mode}\n".encode()
    elif new and not old:
        yield f"new file mode {new.mode}\n".encode()
    elif old and not new:
        yield f"deleted file mode {old.mode}\n".encode()
    before, after = old.content if old else b"", new.content if new else b""
    if before == after:
        return
    kept_mode = f" {old.mode}" if old and new and old.mode == new.mode else ""
    yield b"index %s..%s%s\n" % (_object_id(old), _object_id(new), kept_mode.encode())
    if any(b"\0" in side or side.count(b"\n") > MAX_TEXT_LINES for side in (before, after)):
        yield from _literal(after)
    else:
        yield b"--- %s\n+++ %s\n" % (a if old else b"/dev/null", b if new else b"/dev/null")
        yield from _hunks(_lines(before), _lines(after))


def parts(patch: bytes) -> list[bytes]:
    """Split a patch into one part for each file. No line of content can be mistaken for a part's header."""
    return re.split(rb"(?m)^(?=diff --git )", patch)[1:]


def makes_link(part: bytes) -> bool:
    return bool(re.search(rb"(?m)^(new file mode|index \S+) %s$" % LINK.encode(), part))
