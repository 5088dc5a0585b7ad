"""Tenants' secrets: written over the API, and read only by the work that is given them.

Work stores a secret's name, never its value. It calls `reveal` in the transaction that admits it, so that a
wrong name is refused at once, and `read` when its guest starts.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pinfold.protocols.api.secrets import MAX_SECRET_BYTES, MAX_SECRETS, Secret, command_to_set
from pinfold.protocols.problems import Problem, not_found
from pinfold.store import people, secrets
from pinfold.store.db import Db
from pinfold.store.secrets import Stored
from pinfold.store.store import Store

_NONCE_BYTES = 12


def _owner(tenant: str, name: str, person: str) -> bytes:
    """Return the associated data, so that a row copied to another tenant, name or person does not decrypt."""
    return json.dumps([tenant, name, person] if person else [tenant, name]).encode()


def encrypt(key: bytes, tenant: str, name: str, value: bytes, person: str = "") -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, value, _owner(tenant, name, person))


def decrypt(key: bytes, stored: Stored) -> bytes | None:
    """Decrypt a secret. Return None if it was encrypted under another key."""
    nonce, rest = stored.encrypted[:_NONCE_BYTES], stored.encrypted[_NONCE_BYTES:]
    try:
        return AESGCM(key).decrypt(nonce, rest, _owner(stored.tenant, stored.name, stored.person))
    except InvalidTag:
        return None


class Secrets:
    def __init__(self, store: Store, key: bytes) -> None:
        self._store = store
        self._key = key

    def _view(self, stored: Stored) -> Secret:
        usable = decrypt(self._key, stored) is not None
        return Secret(
            name=stored.name,
            person=stored.person or None,
            usable=usable,
            created_at=stored.created_at,
            updated_at=stored.updated_at,
        )

    def set(self, db: Db, tenant: str, name: str, value: bytes) -> Secret:
        if not value:
            raise Problem(
                422, "empty_secret", "The value is empty. Check the variable or file that it came from."
            )
        if len(value) > MAX_SECRET_BYTES:
            raise Problem(413, "too_large", f"A secret may hold {MAX_SECRET_BYTES} bytes. Send less.")
        person = people.limited_to(db) or ""
        stored = secrets.put(db, tenant, name, encrypt(self._key, tenant, name, value, person), person)
        if secrets.count(db, tenant, person) > MAX_SECRETS:
            whose = "person" if person else "tenant"
            detail = f"A {whose} may have {MAX_SECRETS} secrets and logins. Remove one first."
            raise Problem(409, "too_many_secrets", detail)
        return self._view(stored)

    def page(self, db: Db, tenant: str, cursor: str | None, limit: int) -> tuple[list[Secret], str | None]:
        found, following = secrets.page(db, tenant, cursor, limit)
        return [self._view(stored) for stored in found], following

    def remove(self, db: Db, tenant: str, name: str) -> Secret:
        if (stored := secrets.remove(db, tenant, name)) is None:
            raise not_found("secret", name)
        return self._view(stored)

    def find(self, db: Db, tenant: str, name: str) -> bytes | None:
        """As `reveal`, but None if there is no such secret."""
        if (stored := secrets.find(db, tenant, name)) is None:
            return None
        if (value := decrypt(self._key, stored)) is None:
            detail = (
                f"The secret {name!r} was encrypted under a key that this daemon lacks, as after a restore. "
                f"Set it again with `{command_to_set(name)}`."
            )
            raise Problem(422, "secret_unusable", detail)
        return value

    def reveal(self, db: Db, tenant: str, name: str) -> bytes:
        """The value, for a guest or a registry. It must reach no row, event, reply or log."""
        if (value := self.find(db, tenant, name)) is None:
            detail = f"There is no secret {name!r}. Set it with `{command_to_set(name)}`."
            raise Problem(422, "secret_not_found", detail)
        return value

    async def read(self, tenant: str, name: str) -> bytes:
        """As `reveal`, outside a transaction."""
        return await self._store.read(lambda db: self.reveal(db, tenant, name))

    async def variables(self, tenant: str, names: Mapping[str, str]) -> dict[str, str]:
        """The value for each variable, from the name of its secret."""
        return {variable: await self._text(tenant, name) for variable, name in names.items()}

    async def _text(self, tenant: str, name: str) -> str:
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := (await self.read(tenant, name)).decode()):
                return text
        detail = (
            f"The secret {name!r} is not UTF-8 text without NULs, so no variable can hold it. Use base64."
        )
        raise Problem(422, "secret_not_text", detail)
