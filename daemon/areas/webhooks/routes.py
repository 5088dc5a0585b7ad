"""Routes for webhooks, and the hooks that fill their outbox."""

import base64
import secrets
from functools import partial

from pinfold.daemon.areas.admin.retention import BATCH, cutoff
from pinfold.daemon.areas.webhooks.sender import WebhookSender
from pinfold.daemon.core import Core
from pinfold.daemon.features import Feature
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.api.webhooks import (
    SECRET_PREFIX,
    Delivery,
    NewWebhook,
    Topic,
    Webhook,
    WebhookRequest,
    endpoint_of,
)
from pinfold.protocols.problems import invalid
from pinfold.store import webhooks
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord

routes = Routes("Webhooks")


def _without_secret(webhook: NewWebhook) -> Webhook:
    return Webhook.model_validate(dict(webhook))


@routes.post("/v1/webhooks", secret="secret")
async def create_webhook(call: Call, body: WebhookRequest) -> NewWebhook:
    """Have a signed POST sent to a URL whenever the tenant's work finishes."""
    host, port = endpoint_of(body.url)
    if not AllowList(call.core.config.webhooks.allow).covers(host, port):
        raise invalid(
            "url",
            f"{host}:{port} is not allowed; ask the operator to list it in webhooks.allow",
            "address_not_allowed",
        )
    secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
    return await call.commit(lambda db: webhooks.create(db, call.tenant, body, secret))


@routes.get("/v1/webhooks")
async def list_webhooks(call: Call, query: PageQuery) -> Page[Webhook]:
    """List webhooks."""
    found, following = await call.read(lambda db: webhooks.page(db, call.tenant, query.cursor, query.limit))
    return Page(items=[_without_secret(webhook) for webhook in found], next_cursor=following)


@routes.delete("/v1/webhooks/<webhook_id>")
async def delete_webhook(call: Call, webhook_id: str) -> Webhook:
    """Delete a webhook, with whatever it has not delivered."""
    return await call.commit(lambda db: _without_secret(webhooks.delete(db, call.tenant, webhook_id)))


@routes.get("/v1/webhooks/<webhook_id>/deliveries")
async def list_deliveries(call: Call, webhook_id: str, query: PageQuery) -> Page[Delivery]:
    """List a webhook's deliveries, newest first."""
    found, following = await call.read(
        lambda db: webhooks.deliveries(db, call.tenant, webhook_id, query.cursor, query.limit)
    )
    return Page(items=found, next_cursor=following)


class Webhooks(Feature):
    routes = (routes,)

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._sender = WebhookSender(core)

    async def start(self) -> None:
        for tenant, webhook_id in await self.core.store.read(webhooks.behind):
            self._sender.wake(tenant, webhook_id)

    async def sweep(self) -> None:
        before = cutoff(self.core.config.retention.days)
        while await self.core.store.write(lambda db: webhooks.forget_settled(db, before, BATCH)) == BATCH:
            pass

    def run_finished(self, db: Db, run: RunRecord) -> None:
        if run.job is None:
            self._announce(db, run.tenant, Topic.RUN, run.id)

    def job_finished(self, db: Db, job: JobRecord) -> None:
        self._announce(db, job.tenant, Topic.JOB, job.id)

    def _announce(self, db: Db, tenant: str, topic: Topic, subject: str) -> None:
        for webhook_id in webhooks.announce(db, tenant, topic, subject):
            db.on_commit(partial(self._sender.wake, tenant, webhook_id))
