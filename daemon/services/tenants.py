"""Who is calling, and whether they may: tokens, quotas and the request rate."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from pinfold.daemon.config.host import QuotaSettings, RetentionSettings, SchedulerSettings
from pinfold.daemon.services.rates import Bucket
from pinfold.daemon.state import write_secret
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.tenants import DEFAULT_TENANT, Scope, Tenant, Token, hashed
from pinfold.protocols.limits import MB
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store import audit, tenants, tokens
from pinfold.store.db import Db
from pinfold.store.store import Store


def _unauthorized(code: str, detail: str) -> Problem:
    return Problem(401, code, detail)


class Tenants:
    """Keeps tenants and the tokens in use in memory. Every change to either goes through here."""

    def __init__(
        self,
        store: Store,
        quotas: Callable[[], QuotaSettings],
        scheduler_settings: Callable[[], SchedulerSettings],
        retention: Callable[[], RetentionSettings],
    ) -> None:
        self._store = store
        self._quotas = quotas
        self._scheduler_settings = scheduler_settings
        self._retention = retention
        #: Each is told of every tenant at the start, and of each change once it is committed.
        self.change_listeners: list[Callable[[Tenant], object]] = []
        self._tenants: dict[str, Tenant] = {}
        self._tokens: dict[str, Token] = {}
        self._by_id: dict[str, Token] = {}
        self._revoked: set[str] = set()
        self._buckets: dict[tuple[str, str | None], Bucket] = {}

    async def load(self, admin_token: Path) -> None:
        store = self._store
        everyone = await store.read(tenants.everyone)
        if not everyone:
            everyone = [await store.write(lambda db: tenants.create(db, DEFAULT_TENANT, {}))]
        for tenant in everyone:
            self._note(tenant)
        # Whoever can delete this file owns the state anyway, so that is the way to a new token.
        written = admin_token.read_text(errors="replace").strip() if admin_token.exists() else ""
        if await store.read(lambda db: tokens.by_hash(db, hashed(written))) is None:
            secret = tokens.new_secret()
            await store.write(lambda db: _issue_admin(db, secret))
            await in_thread(write_secret, admin_token, secret)

    def changed(self, db: Db, tenant: Tenant) -> None:
        db.on_commit(partial(self._note, tenant))

    def _note(self, tenant: Tenant) -> None:
        self._tenants[tenant.name] = tenant
        for listener in self.change_listeners:
            listener(tenant)

    def names(self) -> list[str]:
        return list(self._tenants)

    def revoke(self, db: Db, tenant: str, token_id: str) -> Token:
        token = tokens.revoke(db, tenant, token_id)
        db.on_commit(partial(self._revoked.add, token_id))
        return token

    async def authenticate(self, authorization: str | None, variable: str = "PINFOLD_TOKEN") -> Token:
        scheme, _, secret = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise _unauthorized("missing_token", "Send a token in the header `Authorization: Bearer TOKEN`.")
        digest = hashed(secret.strip())
        token = self._tokens.get(digest) or await self._store.read(lambda db: tokens.by_hash(db, digest))
        if token is None:
            raise _unauthorized("unknown_token", f"This daemon does not know that token. Check {variable}.")
        self._tokens[digest] = token
        self.check_valid(token)
        return token

    async def valid_token(self, token_id: str) -> Token:
        """Get a valid token by id, for a caller that has proved in another way that it acts for that token."""
        if (token := self._by_id.get(token_id)) is None:
            token = await self._store.read(lambda db: tokens.get(db, *tokens.locate(db, token_id)))
            self._by_id[token_id] = token
        self.check_valid(token)
        return token

    def check_valid(self, token: Token) -> None:
        if token.revoked_at or token.id in self._revoked:
            raise _unauthorized("revoked_token", "The token was revoked. Ask the operator for a new one.")
        if token.expires_at and token.expires_at <= timestamp(datetime.now(UTC)):
            raise _unauthorized(
                "expired_token", f"The token expired at {token.expires_at}. Ask for a new one."
            )
        # An operator's token still works, so that it can enable the tenant again.
        if self._tenants[token.tenant].disabled and Scope.OPERATOR not in token.scopes:
            raise Problem(403, "tenant_disabled", "The token's tenant is disabled. Ask the operator.")

    def check_rate(self, token: Token) -> None:
        rate = self._tenants[token.tenant].requests_per_second or self._quotas().requests_per_second
        # Each participant has a separate bucket, so that none can lock out the contract's author.
        bucket = self._buckets.setdefault((token.tenant, token.subject), Bucket())
        if wait := bucket.take(rate, time.monotonic()):
            detail = f"The tenant is over its limit of {rate:g} requests a second. Slow down."
            raise Problem(429, "rate_limited", detail, retry_after=wait)

    def max_queued(self, tenant: str) -> int:
        return self._tenants[tenant].max_queued or self._scheduler_settings().max_queued_per_tenant

    def storage_left(self, db: Db, tenant: str) -> int:
        most = self._tenants[tenant].max_stored_mb or self._quotas().max_stored_mb
        return most * MB - tenants.stored_bytes(db, tenant)

    async def read_storage_left(self, tenant: str) -> int:
        return await self._store.read(lambda db: self.storage_left(db, tenant))

    def check_storage(self, db: Db, tenant: str) -> None:
        """Raise if the tenant is over its quota. Call this last in a transaction that stores a user's data."""
        if self.storage_left(db, tenant) < 0:
            raise self.storage_full()

    def storage_full(self) -> Problem:
        detail = "The tenant is over its quota of stored bytes. Delete blobs or images, or ask the operator for more."
        return Problem(429, "storage_quota", detail, retry_after=self._retention().sweep_seconds)


def _issue_admin(db: Db, secret: str) -> None:
    token = tokens.issue(db, DEFAULT_TENANT, "admin", [Scope.OPERATOR], secret=secret)
    audit.record(db, "daemon", "create_token", token.id, {"name": "admin"})
