"""Bearer tokens. Only their hashes are stored."""

import secrets
import sqlite3
from collections.abc import Iterable

from pinfold.protocols.api.tenants import NewToken, Scope, Token, hashed
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import not_found
from pinfold.store.db import Db


def new_secret() -> str:
    return f"pf_{secrets.token_urlsafe(32)}"


def _token(row: sqlite3.Row) -> Token:
    return Token.model_validate({**dict(row), "scopes": row["scopes"].split()})


def issue(
    db: Db,
    tenant: str,
    name: str,
    scopes: Iterable[Scope],
    *,
    subject: str | None = None,
    expires_at: str | None = None,
    secret: str | None = None,
    person: str | None = None,
    own_only: bool = False,
) -> NewToken:
    token_id, secret = new_id("tok"), secret or new_secret()
    db.insert(
        "tokens",
        id=token_id,
        tenant=tenant,
        hash=hashed(secret),
        name=name,
        scopes=" ".join(sorted(set(scopes))),
        subject=subject,
        person=person or token_id,
        own_only=own_only,
        created_at=db.now,
        expires_at=expires_at,
    )
    return NewToken(**dict(get(db, tenant, token_id)), token=secret)


def get(db: Db, tenant: str, token_id: str) -> Token:
    if (row := db.one("SELECT * FROM tokens WHERE id = ? AND tenant = ?", token_id, tenant)) is None:
        raise not_found("token", token_id)
    return _token(row)


def by_hash(db: Db, digest: str) -> Token | None:
    row = db.one("SELECT * FROM tokens WHERE hash = ?", digest)
    return None if row is None else _token(row)


def page(db: Db, tenant: str, cursor: str | None, limit: int) -> tuple[list[Token], str | None]:
    rows, following = db.page("SELECT * FROM tokens", cursor, limit, tenant=tenant)
    return [_token(row) for row in rows], following


def revoke(db: Db, tenant: str, token_id: str) -> Token:
    sql = "UPDATE tokens SET revoked_at = ? WHERE id = ? AND tenant = ? AND revoked_at IS NULL"
    db.run(sql, db.now, token_id, tenant)
    return get(db, tenant, token_id)


def locate(db: Db, id_or_hash: str) -> tuple[str, str]:
    """Return a token's tenant and id. This is for an operator, who may name any tenant's token."""
    if (row := db.one("SELECT tenant, id FROM tokens WHERE ? IN (id, hash)", id_or_hash)) is None:
        raise not_found("token", id_or_hash)
    return row["tenant"], row["id"]
