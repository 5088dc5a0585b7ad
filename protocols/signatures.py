"""Ed25519 envelopes that anyone can check offline.

The signed bytes are the type, a newline, and the payload as JSON with sorted keys, no spaces, non-ASCII
characters escaped, and whole numbers written without a fraction. So a reformatted file still verifies.
"""

import base64
import json
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from pinfold.protocols.api.host import Signed


class Forged(ValueError):
    """The envelope does not prove its payload. The message says why."""


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _message(type: str, payload: dict[str, Any]) -> bytes:
    return f"{type}\n{json.dumps(_plain(payload), sort_keys=True, separators=(',', ':'))}".encode()


class Signer:
    def __init__(self, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.public_key = base64.b64encode(self._key.public_key().public_bytes_raw()).decode()

    def sign(self, type: str, payload: dict[str, Any]) -> Signed:
        signature = base64.b64encode(self._key.sign(_message(type, payload))).decode()
        return Signed(type=type, payload=payload, public_key=self.public_key, signature=signature)


def is_public_key(text: str) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(base64.b64decode(text, validate=True))
    except ValueError:
        return False
    return True


def verify(signed: Signed, type: str, public_key: str) -> dict[str, Any]:
    """The payload, if `public_key` signed it. The envelope's own key proves nothing about who did."""
    if signed.type != type:
        raise Forged(f"it is of type {signed.type!r}, not {type!r}")
    if signed.public_key != public_key:
        raise Forged("it was signed with another key")
    try:
        key = Ed25519PublicKey.from_public_bytes(base64.b64decode(public_key, validate=True))
        key.verify(base64.b64decode(signed.signature, validate=True), _message(type, signed.payload))
    except (InvalidSignature, ValueError):
        raise Forged("the signature does not match; it was changed after signing") from None
    return signed.payload
