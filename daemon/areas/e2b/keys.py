"""The access token that an SDK gets for one sandbox.

It is stored nowhere. It names the Pinfold token that asked for it, under a signature, and stands for that token
in that sandbox alone. So it has the same scopes and limits, and ends with it.
"""

import hmac
from typing import Literal

from pinfold.protocols.problems import Problem

#: The SDKs send only E2B's traffic token to the routes for code contexts, and ours opens nothing else.
Purpose = Literal["access", "contexts"]


class AccessKeys:
    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"e2b access tokens", "sha256")

    def issue(self, purpose: Purpose, token_id: str, sandbox_id: str) -> str:
        signed = repr((purpose, token_id, sandbox_id)).encode()
        return f"{token_id}.{hmac.digest(self._key, signed, 'sha256').hex()}"

    def token_id(self, purpose: Purpose, key: str, sandbox_id: str) -> str:
        token_id = key.partition(".")[0]
        if not (key.isascii() and hmac.compare_digest(key, self.issue(purpose, token_id, sandbox_id))):
            detail = "The access token is missing, or is not this sandbox's. Get one with Sandbox.connect."
            raise Problem(401, "unknown_token", detail)
        return token_id
