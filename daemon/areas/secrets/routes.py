"""Routes for secrets."""

from pydantic import TypeAdapter, ValidationError

from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services.secrets import Secrets
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.api.secrets import Secret, SecretRequest
from pinfold.protocols.model import Name
from pinfold.protocols.problems import invalid
from pinfold.protocols.text import field_errors

_NAME = TypeAdapter[str](Name)


def routes(secrets: Secrets) -> Routes:
    api = Routes("Secrets")

    # Not a POST, whose idempotency record would hold a hash of the value for a backup's reader to guess at.
    @api.put("/v1/secrets/<name>")
    async def set_secret(call: Call, name: str, body: SecretRequest) -> Secret:
        """Set a secret, or replace its value. No route gives the value back."""
        try:
            _NAME.validate_python(name)
        except ValidationError as error:
            raise invalid("name", field_errors(error)[0].message) from None
        value = body.inline() or b""
        return await call.commit(lambda db: secrets.set(db, call.tenant, name, value))

    @api.get("/v1/secrets")
    async def list_secrets(call: Call, query: PageQuery) -> Page[Secret]:
        """List the names of secrets and registry logins, in order."""
        found, following = await call.read(
            lambda db: secrets.page(db, call.tenant, query.cursor, query.limit)
        )
        return Page(items=found, next_cursor=following)

    @api.delete("/v1/secrets/<name>")
    async def remove_secret(call: Call, name: str) -> Secret:
        """Remove a secret. Guests that have been given it keep it."""
        return await call.commit(lambda db: secrets.remove(db, call.tenant, name))

    return api
