"""Ed25519 keys and signed claims, as NATS writes them."""

import base64
import binascii
import hashlib
import json
from enum import IntEnum
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_SEED_PREFIX = 18 << 3


class Role(IntEnum):
    """The first byte of a public key, which makes its text begin with A, O or U."""

    ACCOUNT = 0
    OPERATOR = 14 << 3
    USER = 20 << 3


def to_base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _to_base32(data: bytes) -> str:
    return base64.b32encode(data).rstrip(b"=").decode()


def _with_checksum(data: bytes) -> str:
    return _to_base32(data + binascii.crc_hqx(data, 0).to_bytes(2, "little"))


def _compact(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":"), sort_keys=True).encode()


class Key:
    def __init__(self, role: Role, secret: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(secret)
        self.public = _with_checksum(bytes([role]) + self._key.public_key().public_bytes_raw())
        self.seed = _with_checksum(bytes([_SEED_PREFIX | role >> 5, (role & 31) << 3]) + secret)

    @classmethod
    def of_user(cls, seed: str) -> "Key":
        """Make a user's key from its seed. Raise ValueError if the seed is not valid."""
        key = cls(Role.USER, base64.b32decode(seed + "=" * (-len(seed) % 8))[2:-2])
        if key.seed != seed:
            raise ValueError("is not the seed of a NATS user")
        return key

    def sign(self, data: bytes) -> str:
        return to_base64(self._key.sign(data))

    def issue(self, subject: "Key", name: str, issued_at: int, claims: dict[str, Any]) -> str:
        """Sign a JWT about `subject`. It never expires, so it does not depend on any clock."""
        payload = {
            "iat": issued_at,
            "iss": self.public,
            "sub": subject.public,
            "name": name,
            "nats": claims | {"version": 2},
        }
        payload["jti"] = _to_base32(hashlib.sha256(_compact(payload)).digest())
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        signed = f"{to_base64(_compact(header))}.{to_base64(_compact(payload))}"
        return f"{signed}.{self.sign(signed.encode())}"
