"""Whether a program printed the expected answer: the same tokens, however they are spaced."""

import codecs
import hashlib
import itertools
from collections.abc import Iterable, Iterator


def same_tokens(printed: Iterable[bytes], expected: Iterable[bytes]) -> bool:
    """Compare two streams token by token, without holding either whole. ASCII white space separates tokens."""
    return _digest(printed) == _digest(_without_mark(iter(expected)))


def _without_mark(pieces: Iterator[bytes]) -> Iterable[bytes]:
    """Remove the byte order mark of an answer that was saved on Windows, and convert UTF-16 to UTF-8."""
    first = next(pieces, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return map(str.encode, codecs.iterdecode(itertools.chain([first], pieces), "utf-16", "replace"))
    return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], pieces)


def _digest(pieces: Iterable[bytes]) -> bytes:
    """Hash the tokens, with one space before each."""
    digest, in_token = hashlib.sha256(), False
    for piece in filter(None, pieces):
        if tokens := piece.split():
            continued = in_token and not piece[:1].isspace()
            digest.update(b" ".join(tokens if continued else [b"", *tokens]))
        in_token = not piece[-1:].isspace()
    return digest.digest()
