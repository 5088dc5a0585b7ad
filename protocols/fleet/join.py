"""The join token: all that one party needs to connect to a fleet's servers, in one account."""

import base64
from dataclasses import dataclass, field

import msgspec

from pinfold.protocols.fleet.nkeys import Key, to_base64

PREFIX = "pinfold-join-1."
#: Every server's certificate has this name, so a server may be dialled at any address. It is never looked up.
SERVER_NAME = "fleet.pinfold.invalid"


class BadJoinToken(ValueError):
    """The message gives the cause and the fix, and nothing of the token."""


@dataclass(frozen=True, slots=True)
class JoinToken:
    #: The worker's name.
    name: str
    #: The NATS servers, each as `host:port`.
    servers: tuple[str, ...]
    #: The only certificate to trust, in PEM.
    authority: str
    jwt: str
    seed: str = field(repr=False)

    def encode(self) -> str:
        return PREFIX + to_base64(msgspec.json.encode(self))

    @classmethod
    def decode(cls, text: str) -> "JoinToken":
        text = "".join(text.split())  # A terminal or a mail program may have wrapped it.
        if not text.startswith(PREFIX):
            raise BadJoinToken(f"A join token begins with {PREFIX!r}. `pinfold worker add NAME` gives one.")
        try:
            token = msgspec.json.decode(base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "=="), type=cls)
            Key.of_user(token.seed)
        except (ValueError, msgspec.DecodeError):
            raise BadJoinToken(
                "The join token is damaged or cut short. Copy it again, or remove the worker and add it anew."
            ) from None
        return token

    def sign(self, nonce: str) -> bytes:
        """The answer to a server's challenge."""
        return Key.of_user(self.seed).sign(nonce.encode()).encode()
