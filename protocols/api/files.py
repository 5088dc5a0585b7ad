"""A file in a request: given as text, as base64, or as a blob that was uploaded before."""

import base64
import binascii
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from pinfold.protocols.model import Digest, Filename, Model, Reply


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
    blob: Digest | None = Field(default=None, description="From `POST /v1/blobs`.")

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


class File(Content):
    filename: Filename


class StoredBlob(Reply):
    blob: Digest
    size_bytes: int
