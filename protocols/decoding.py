"""The one way from a user's bytes to text. Guests use it too, so it needs only the standard library."""

import json


class Unreadable(ValueError):
    """The input is not text, or not JSON. The message is worded to follow the input's name."""


def decode_text(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise Unreadable(f"is not valid {name} on line {line}; save it as UTF-8") from None


def decode_names(data: bytes) -> str:
    """Decode a list of file names. Bytes that are not text become surrogate escapes, as in names from `os`."""
    try:
        return decode_text(data)
    except Unreadable:
        return data.decode("utf-8-sig", "surrogateescape")
