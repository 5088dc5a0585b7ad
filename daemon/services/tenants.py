"""Who is calling, and whether they may: tokens, quotas and the request rate."""

import time
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

import trio

from pinfold.daemon.services.rates import Bucket
from pinfold.daemon.state import write_secret
from pinfold.protocols.api.tenants import DEFAULT_TENANT, Scope, Tenant, Token, hashed
from pinfold.protocols.limits import MB
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.scheduler.policy import Share
from pinfold.store import audit, tenants, tokens
from pinfold.store.db import Db

if TYPE_CHECKING:
    from pinfold.daemon.core import Core


def _unauthorized(code: str, detail: str) -> Problem:
    return Problem(401, code, detail)


class Tenants:
    """Keeps tenants and the tokens in use in memory. Every change to either goes through here."""

    def __init__(self, core: "Core") -> None:
        self._core = core
        self._tenants: dict[str, Tenant] = {}
        self._tokens: dict[str, Token] = {}
        self._revoked: set[str] = set()
        self._buckets: dict[tuple[str, str | None], Bucket] = {}

    async def load(self) -> None:
        store, path = self._core.store, self._core.state.admin_token
        everyone = await store.read(tenants.everyone)
        if not everyone:
            everyone = [await store.write(lambda db: tenants.create(db, DEFAULT_TENANT, {}))]
        for tenant in everyone:
            self._note(tenant)
        # Whoever can delete this file owns the state anyway, so that is the way to a new token.
        written = path.read_text(errors="replace").strip() if path.exists() else ""
        if await store.read(lambda db: tokens.by_hash(db, hashed(written))) is None:
            secret = tokens.new_secret()
            await store.write(lambda db: _issue_admin(db, secret))
            await trio.to_thread.run_sync(write_secret, path, secret)

    def changed(self, db: Db, tenant: Tenant) -> None:
        db.on_commit(partial(self._note, tenant))
        db.on_commit(self._core.engine.reconfigure)

    def _note(self, tenant: Tenant) -> None:
        self._tenants[tenant.name] = tenant
        self._core.engine.scheduler.set_share(tenant.name, Share(tenant.weight, tenant.max_leases))

    def names(self) -> list[str]:
        return list(self._tenants)

    def revoke(self, db: Db, tenant: str, token_id: str) -> Token:
        token = tokens.revoke(db, tenant, token_id)
        db.on_commit(partial(self._revoked.add, token_id))
        return token

    async def authenticate(self, authorization: str | None) -> Token:
        scheme, _, secret = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise _unauthorized("missing_token", "Send a token in the header `Authorization: Bearer TOKEN`.")
        digest = hashed(secret.strip())
        token = self._tokens.get(digest) or await self._core.store.read(lambda db: tokens.by_hash(db, digest))
        if token is None:
            raise _unauthorized("unknown_token", "This daemon does not know that token. Check PINFOLD_TOKEN.")
        self._tokens[digest] = token
        self.check_valid(token)
        return token

    def check_valid(self, token: Token) -> None:
        if token.revoked_at or token.id in self._revoked:
            raise _unauthorized("revoked_token", "The token was revoked. Ask the operator for a new one.")
        if token.expires_at and token.expires_at <= timestamp(datetime.now(UTC)):
            raise _unauthorized(
                "expired_token", f"The token expired at {token.expires_at}. Ask for a new one."
            )
        # An operator must be able to undo it.
        if self._tenants[token.tenant].disabled and Scope.OPERATOR not in token.scopes:
            raise Problem(403, "tenant_disabled", "The token's tenant is disabled. Ask the operator.")

    def check_rate(self, token: Token) -> None:
        rate = self._tenants[token.tenant].requests_per_second or self._core.config.quotas.requests_per_second
        # Each participant has a bucket apart, so that none can lock out the contract's author.
        bucket = self._buckets.setdefault((token.tenant, token.subject), Bucket())
        if wait := bucket.take(rate, time.monotonic()):
            detail = f"The tenant is over its limit of {rate:g} requests a second. Slow down."
            raise Problem(429, "rate_limited", detail, retry_after=wait)

    def max_queued(self, tenant: str) -> int:
        return self._tenants[tenant].max_queued or self._core.config.scheduler.max_queued_per_tenant

    def storage_left(self, db: Db, tenant: str) -> int:
        most = self._tenants[tenant].max_stored_mb or self._core.config.quotas.max_stored_mb
        return most * MB - tenants.stored_bytes(db, tenant)

    def check_storage(self, db: Db, tenant: str) -> None:
        """At the end of a transaction that stores something at a user's request. Raising undoes it."""
        if self.storage_left(db, tenant) < 0:
            raise self.storage_full()

    def storage_full(self) -> Problem:
        detail = "The tenant is over its quota of stored bytes. Delete blobs or images, or ask the operator for more."
        return Problem(429, "storage_quota", detail, retry_after=self._core.config.retention.sweep_seconds)


def _issue_admin(db: Db, secret: str) -> None:
    token = tokens.issue(db, DEFAULT_TENANT, "admin", [Scope.OPERATOR], secret=secret)
    audit.record(db, "daemon", "create_token", token.id, {"name": "admin"})
