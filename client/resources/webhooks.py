"""Routes for webhooks."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.pages import Page
from pinfold.protocols.api.webhooks import Delivery, NewWebhook, Webhook
from pinfold.resource import Resource, W, endpoint


class Webhooks(Resource[W]):
    @endpoint
    def create(self, request: Body) -> Ask[NewWebhook]:
        return Ask("POST", path("webhooks"), NewWebhook, request)

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Webhook]]:
        return Ask("GET", path("webhooks"), Page[Webhook], query={"cursor": cursor, "limit": limit})

    @endpoint
    def delete(self, webhook_id: str) -> Ask[Webhook]:
        return Ask("DELETE", path("webhooks", webhook_id), Webhook)

    @endpoint
    def deliveries(
        self, webhook_id: str, *, cursor: str | None = None, limit: int | None = None
    ) -> Ask[Page[Delivery]]:
        return Ask(
            "GET",
            path("webhooks", webhook_id, "deliveries"),
            Page[Delivery],
            query={"cursor": cursor, "limit": limit},
        )
