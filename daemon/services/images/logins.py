"""A tenant's own logins at registries. Each is one of its secrets."""

import json

from pinfold.daemon.services.images.repository import Login
from pinfold.daemon.services.secrets import Secrets
from pinfold.protocols.api.images import RegistryLogin
from pinfold.protocols.api.secrets import LOGIN_PREFIX
from pinfold.protocols.problems import not_found
from pinfold.store import secrets as secret_rows
from pinfold.store.db import Db


class Logins:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def set(self, db: Db, tenant: str, registry: str, login: Login) -> RegistryLogin:
        secret = self._secrets.set(db, tenant, LOGIN_PREFIX + registry, json.dumps(login).encode())
        return RegistryLogin(registry=registry, secret=secret.name)

    def find(self, db: Db, tenant: str, registry: str) -> Login | None:
        if (value := self._secrets.find(db, tenant, LOGIN_PREFIX + registry)) is None:
            return None
        username, password = json.loads(value)
        return username, password

    def remove(self, db: Db, tenant: str, registry: str) -> RegistryLogin:
        if (removed := secret_rows.remove(db, tenant, LOGIN_PREFIX + registry)) is None:
            raise not_found("login at", registry)
        return RegistryLogin(registry=registry, secret=removed.name)
