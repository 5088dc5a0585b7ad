"""A file in a request: given as text, as base64, or as a blob that was uploaded before."""

import base64
import binascii
from collections import Counter
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from pinfold.protocols.model import Digest, Filename, Model, RelativePath, Reply

MAX_FILES = 1000


def _decode(text: str) -> bytes:
    # The `base64` program wraps its lines.
    return base64.b64decode("".join(text.split()), validate=True)


def _check_base64(text: str) -> str:
    try:
        _decode(text)
    except (binascii.Error, ValueError):
        raise ValueError("is not base64; use the standard alphabet, with padding") from None
    return text


class Content(Model):
    text: str | None = None
    base64: Annotated[str, AfterValidator(_check_base64)] | None = None
    blob: Digest | None = Field(default=None, description="A digest from `POST /v1/blobs`.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if [self.text, self.base64, self.blob].count(None) != 2:
            raise ValueError("needs exactly one of text, base64 and blob")
        return self

    def inline(self) -> bytes | None:
        """The bytes, unless they are in a blob."""
        if self.text is not None:
            return self.text.encode()
        return None if self.base64 is None else _decode(self.base64)


class NamedFile(Content):
    filename: Filename


class File(Content):
    filename: Filename | None = None
    path: RelativePath | None = Field(
        default=None, description="A relative path, which may include folders. Use it in place of `filename`."
    )

    @model_validator(mode="after")
    def _one_name(self) -> Self:
        if (self.filename is None) == (self.path is None):
            raise ValueError("needs exactly one of path and filename")
        return self

    @property
    def place(self) -> str:
        return self.path or self.filename or ""


def _check_places(files: list[File]) -> list[File]:
    places = Counter(file.place for file in files)
    for place, count in places.items():
        if count > 1:
            raise ValueError(f"has the filename {place!r} twice; give each its own")
        names = place.split("/")
        for folder in ("/".join(names[:depth]) for depth in range(1, len(names))):
            if folder in places:
                raise ValueError(f"has {folder!r} both as a file and as the folder of {place!r}; rename one")
    return files


Files = Annotated[list[File], Field(max_length=MAX_FILES), AfterValidator(_check_places)]


class StoredBlob(Reply):
    blob: Digest
    size_bytes: int
