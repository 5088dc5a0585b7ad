"""Routes for secrets."""

import base64

from pinfold.asks import Ask, path
from pinfold.protocols.api.pages import Page
from pinfold.protocols.api.secrets import Secret
from pinfold.resource import Resource, W, endpoint


class Secrets(Resource[W]):
    @endpoint
    def set(self, name: str, value: str | bytes) -> Ask[Secret]:
        body = {"text": value} if isinstance(value, str) else {"base64": base64.b64encode(value).decode()}
        return Ask("PUT", path("secrets", name), Secret, body)

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Secret]]:
        return Ask("GET", path("secrets"), Page[Secret], query={"cursor": cursor, "limit": limit})

    @endpoint
    def remove(self, name: str) -> Ask[Secret]:
        return Ask("DELETE", path("secrets", name), Secret)
