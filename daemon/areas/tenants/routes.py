"""Routes for tenants, tokens and the audit trail."""

from datetime import UTC, datetime, timedelta

from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import ANYONE, OPERATOR, Routes
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.api.tenants import (
    AuditEntry,
    DayUsage,
    Identity,
    NewTenant,
    NewToken,
    Scope,
    Tenant,
    TenantChange,
    TenantRequest,
    Token,
    TokenQuery,
    TokenRequest,
    UsageQuery,
)
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import invalid, not_found
from pinfold.store import audit, tokens
from pinfold.store import tenants as tenant_rows
from pinfold.store.db import Db


def routes(tenants: Tenants) -> Routes:
    api = Routes("Tenants")

    @api.post("/v1/tenants", scopes=OPERATOR, secret="token")
    async def create_tenant(call: Call, body: TenantRequest) -> NewTenant:
        """Create a tenant, with a token that reads and writes."""

        def create(db: Db) -> NewTenant:
            tenant = tenant_rows.create(db, body.name, body.model_dump(exclude={"name"}))
            tenants.changed(db, tenant)
            return NewTenant(
                **dict(tenant), token=tokens.issue(db, body.name, "first", [Scope.READ, Scope.WRITE]).token
            )

        return await call.commit(create)

    @api.get("/v1/tenants", scopes=OPERATOR)
    async def list_tenants(call: Call, query: PageQuery) -> Page[Tenant]:
        """List tenants, with their usage."""
        items, following = await call.read(lambda db: tenant_rows.page(db, query.cursor, query.limit))
        return Page(items=items, next_cursor=following)

    @api.get("/v1/tenants/<name>", scopes=OPERATOR)
    async def get_tenant(call: Call, name: str) -> Tenant:
        """Get a tenant, with its usage."""
        return await call.read(lambda db: tenant_rows.get(db, name))

    @api.patch("/v1/tenants/<name>", scopes=OPERATOR)
    async def change_tenant(call: Call, name: str, body: TenantChange) -> Tenant:
        """Change a tenant's weight or quotas, or disable it.

        A disabled tenant's tokens are refused. Its data stays, and work that it had queued still runs.
        """

        def change(db: Db) -> Tenant:
            tenant = tenant_rows.change(db, name, body.model_dump(exclude_unset=True))
            tenants.changed(db, tenant)
            return tenant

        return await call.commit(change)

    @api.post("/v1/tokens", scopes=OPERATOR, secret="token")
    async def create_token(call: Call, body: TokenRequest) -> NewToken:
        """Create a token."""
        if Scope.SUBMIT in body.scopes:
            raise invalid(
                "scopes", "a submit token belongs to a contract; add a participant to that contract"
            )
        if body.own_only and Scope.OPERATOR in body.scopes:
            raise invalid("own_only", "an operator can make itself any token; give the scopes read and write")
        lifetime = body.expires_in_seconds
        expires_at = timestamp(datetime.now(UTC) + timedelta(seconds=lifetime)) if lifetime else None

        def create(db: Db) -> NewToken:
            tenant = tenant_rows.get(db, body.tenant or call.tenant)
            return tokens.issue(
                db,
                tenant.name,
                body.name,
                body.scopes,
                expires_at=expires_at,
                person=body.person,
                own_only=body.own_only,
            )

        return await call.commit(create)

    @api.get("/v1/tokens", scopes=OPERATOR)
    async def list_tokens(call: Call, query: TokenQuery) -> Page[Token]:
        """List a tenant's tokens. Their secrets are not stored."""

        def page(db: Db) -> tuple[list[Token], str | None]:
            return tokens.page(
                db, tenant_rows.get(db, query.tenant or call.tenant).name, query.cursor, query.limit
            )

        items, following = await call.read(page)
        return Page(items=items, next_cursor=following)

    @api.post("/v1/tokens/<token_id>/revoke", status=200, scopes=OPERATOR)
    async def revoke_token(call: Call, token_id: str) -> Token:
        """Revoke any tenant's token, by its id or by the SHA-256 of its text, in hex.
        Streams that it opened end too.
        """
        return await call.commit(lambda db: tenants.revoke(db, *tokens.locate(db, token_id)))

    @api.get("/v1/identity", scopes=ANYONE - {Scope.SUBMIT})
    async def get_identity(call: Call) -> Identity:
        """Describe the caller's token and tenant, with the tenant's usage."""
        return Identity(token=call.token, tenant=await call.read(lambda db: tenant_rows.get(db, call.tenant)))

    @api.get("/v1/usage")
    async def get_usage(call: Call, query: UsageQuery) -> Page[DayUsage]:
        """List a tenant's usage day by day, up to today. A sealed stage's time and memory are never counted."""
        name, today = query.tenant or call.tenant, datetime.now(UTC).date()
        if name != call.tenant and not call.operator:
            raise not_found("tenant", name)
        return Page(
            items=await call.read(
                lambda db: tenant_rows.usage_by_day(db, tenant_rows.get(db, name).name, today, query.days)
            )
        )

    @api.get("/v1/audit", scopes=OPERATOR)
    async def list_audit(call: Call, query: PageQuery) -> Page[AuditEntry]:
        """List what operators did, newest first."""
        items, following = await call.read(lambda db: audit.page(db, query.cursor, query.limit))
        return Page(items=items, next_cursor=following)

    return api
