"""Routes for tenants and tokens. All but `identity` need an operator's token."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.pages import Page
from pinfold.protocols.api.tenants import DayUsage, Identity, NewTenant, NewToken, Tenant, Token
from pinfold.resource import Resource, W, endpoint


class Tenants(Resource[W]):
    @endpoint
    def create(self, request: Body) -> Ask[NewTenant]:
        return Ask("POST", path("tenants"), NewTenant, request)

    @endpoint
    def get(self, name: str) -> Ask[Tenant]:
        return Ask("GET", path("tenants", name), Tenant)

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Tenant]]:
        return Ask("GET", path("tenants"), Page[Tenant], query={"cursor": cursor, "limit": limit})

    @endpoint
    def usage(self, name: str | None = None, *, days: int | None = None) -> Ask[Page[DayUsage]]:
        """List a tenant's usage day by day, up to today. By default, the tenant is the caller's own."""
        return Ask("GET", path("usage"), Page[DayUsage], query={"tenant": name, "days": days})

    @endpoint
    def change(self, name: str, change: Body) -> Ask[Tenant]:
        return Ask("PATCH", path("tenants", name), Tenant, change)


class Tokens(Resource[W]):
    @endpoint
    def create(self, request: Body) -> Ask[NewToken]:
        return Ask("POST", path("tokens"), NewToken, request)

    @endpoint
    def list(
        self, *, tenant: str | None = None, cursor: str | None = None, limit: int | None = None
    ) -> Ask[Page[Token]]:
        return Ask(
            "GET", path("tokens"), Page[Token], query={"tenant": tenant, "cursor": cursor, "limit": limit}
        )

    @endpoint
    def revoke(self, token_id: str) -> Ask[Token]:
        return Ask("POST", path("tokens", token_id, "revoke"), Token)

    @endpoint
    def identity(self) -> Ask[Identity]:
        """The caller's own token and tenant."""
        return Ask("GET", path("identity"), Identity)
