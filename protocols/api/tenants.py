"""Tenants, tokens and the audit trail."""

import hashlib
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field

from pinfold.protocols.api.pages import PageQuery
from pinfold.protocols.model import Model, Name, Number, Reply, Time, name_field
from pinfold.protocols.tolerance import Open

DEFAULT_TENANT = "default"
MAX_USAGE_DAYS = 1000
MAX_PERSON_CHARACTERS = 128
MAX_TOKEN_NAME_CHARACTERS = 200
MAX_TOKEN_SECONDS = 100 * 365 * 86400

Weight = Annotated[Number, Field(ge=0.001, le=1_000_000)]
Quota = Annotated[int, Field(ge=1, le=10**12)]
Rate = Annotated[Number, Field(ge=0.01, le=1_000_000)]
TokenLifetime = Annotated[Number, Field(gt=0, le=MAX_TOKEN_SECONDS)]
#: A login name, an email address or a token's id.
Person = Annotated[str, name_field("._@+-", MAX_PERSON_CHARACTERS)]


class Scope(StrEnum):
    #: Manages the daemon, and may read and write as its own tenant.
    OPERATOR = "operator"
    READ = "read"
    WRITE = "write"
    #: A participant: submits to one contract and sees its own submissions.
    SUBMIT = "submit"


class TenantSettings(Model):
    """A quota that is null follows the daemon's config."""

    weight: Weight = 1
    max_leases: Quota | None = None
    max_queued: Quota | None = None
    max_stored_mb: Quota | None = None
    requests_per_second: Rate | None = None


class TenantRequest(TenantSettings):
    name: Name


class TenantChange(TenantSettings):
    """A change to a tenant. Only the fields that are given change."""

    disabled: bool = False


class TenantUsage(Reply):
    runs: int
    cpu_seconds: float
    memory_mb_seconds: float = Field(
        description="The sum, over attempts, of the shape's memory times the wall time."
    )
    stored_bytes: int


class DayUsage(Reply):
    day: str = Field(description="In UTC, such as 2030-01-31. A run counts on the day that it ends.")
    runs: int = 0
    cpu_seconds: float = 0
    memory_mb_seconds: float = 0


class UsageQuery(Model):
    tenant: Name | None = Field(
        default=None, description="The tenant to report on. Only an operator may name another tenant."
    )
    days: int = Field(default=30, ge=1, le=MAX_USAGE_DAYS)


class Tenant(Reply):
    name: str
    weight: Number
    max_leases: int | None
    max_queued: int | None
    max_stored_mb: int | None
    requests_per_second: Number | None
    disabled: bool
    created_at: Time
    usage: TenantUsage


class NewTenant(Tenant):
    token: str | None = Field(description="Shown once. Null when an idempotency key replays the reply.")


class TokenRequest(Model):
    name: Annotated[str, Field(max_length=MAX_TOKEN_NAME_CHARACTERS)] = ""
    tenant: Name | None = Field(
        default=None, description="The token's tenant. By default, the operator's own."
    )
    scopes: list[Scope] = Field(default=[Scope.READ, Scope.WRITE], min_length=1, max_length=len(Scope))
    expires_in_seconds: TokenLifetime | None = None
    person: Person | None = Field(
        default=None,
        description="The person who owns the token's work. Several tokens may have the same person. By "
        "default, the token's id.",
    )
    own_only: bool = Field(default=False, description="Limit the token to its person's work.")


class Token(Reply):
    id: str
    tenant: str
    name: str
    scopes: list[Open[Scope]]
    subject: str | None = Field(description="The participant that a `submit` token stands for.")
    person: str = Field(default="", description="The person who owns the token's work.")
    own_only: bool = Field(default=False, description="True if the token is limited to its person's work.")
    created_at: Time
    expires_at: Time | None
    revoked_at: Time | None


class Opener(Reply):
    token: str = Field(description="The token's id.")
    person: str


class NewToken(Token):
    token: str | None = Field(description="Shown once. Null when an idempotency key replays the reply.")


class TokenQuery(PageQuery):
    tenant: Name | None = Field(
        default=None, description="The tenant whose tokens to list. By default, the operator's own."
    )


class Identity(Reply):
    token: Token
    tenant: Tenant


class AuditEntry(Reply):
    id: str
    at: Time
    actor: str = Field(description="A token's id, or `daemon`.")
    action: str
    target: str
    detail: dict[str, Any]


def hashed(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
