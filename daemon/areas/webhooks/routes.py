"""Routes for webhooks."""

import base64
import secrets
from collections.abc import Callable

from pinfold.daemon.config.webhooks import WebhookSettings
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services import bulk
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.api.webhooks import (
    SECRET_PREFIX,
    Delivery,
    NewWebhook,
    Webhook,
    WebhookRequest,
    endpoint_of,
)
from pinfold.protocols.problems import invalid
from pinfold.store import webhooks


def _without_secret(webhook: NewWebhook) -> Webhook:
    return Webhook.model_validate(dict(webhook))


def routes(settings: Callable[[], WebhookSettings]) -> Routes:
    api = Routes("Webhooks")

    @api.post("/v1/webhooks", secret="secret")
    async def create_webhook(call: Call, body: WebhookRequest) -> NewWebhook:
        """Have a signed POST sent to a URL whenever the tenant's work finishes."""
        host, port = endpoint_of(body.url)
        if not AllowList(settings().allow).covers(host, port):
            raise invalid(
                "url",
                f"{host}:{port} is not allowed; ask the operator to list it in webhooks.allow",
                "address_not_allowed",
            )
        secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
        return await call.commit(lambda db: webhooks.create(db, call.tenant, body, secret))

    @api.get("/v1/webhooks")
    async def list_webhooks(call: Call, query: PageQuery) -> Page[Webhook]:
        """List webhooks."""
        found, following = await call.read(
            lambda db: webhooks.page(db, call.tenant, query.cursor, query.limit)
        )
        return Page(items=[_without_secret(webhook) for webhook in found], next_cursor=following)

    @api.delete("/v1/webhooks/<webhook_id>")
    async def delete_webhook(call: Call, webhook_id: str) -> Webhook:
        """Delete a webhook, with whatever it has not delivered."""
        await bulk.write_until_done(
            call, lambda db: webhooks.forget_deliveries(db, call.tenant, webhook_id, bulk.STEP_ROWS)
        )
        return await call.commit(lambda db: _without_secret(webhooks.delete(db, call.tenant, webhook_id)))

    @api.get("/v1/webhooks/<webhook_id>/deliveries")
    async def list_deliveries(call: Call, webhook_id: str, query: PageQuery) -> Page[Delivery]:
        """List a webhook's deliveries, newest first."""
        found, following = await call.read(
            lambda db: webhooks.deliveries(db, call.tenant, webhook_id, query.cursor, query.limit)
        )
        return Page(items=found, next_cursor=following)

    return api
