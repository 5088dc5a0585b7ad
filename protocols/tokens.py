"""Whether a program printed the expected answer: the same tokens, however they are spaced."""

import codecs
import hashlib
import itertools
from collections.abc import Iterable, Iterator


def same_tokens(printed: Iterable[bytes], expected: Iterable[bytes]) -> bool:
    """Each comes in pieces, and is never held whole. Any run of ASCII white space parts two tokens."""
    return _digest(printed) == _digest(_without_mark(iter(expected)))


def _without_mark(pieces: Iterator[bytes]) -> Iterable[bytes]:
    """An answer that was saved on Windows may begin with a byte order mark, and then may be UTF-16."""
    first = next(pieces, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return map(str.encode, codecs.iterdecode(itertools.chain([first], pieces), "utf-16", "replace"))
    return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], pieces)


def _digest(pieces: Iterable[bytes]) -> bytes:
    """Of the tokens, with one space before each."""
    digest, in_token = hashlib.sha256(), False
    for piece in filter(None, pieces):
        if tokens := piece.split():
            continued = in_token and not piece[:1].isspace()
            digest.update(b" ".join(tokens if continued else [b"", *tokens]))
        in_token = not piece[-1:].isspace()
    return digest.digest()
