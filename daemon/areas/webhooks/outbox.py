"""Deliveries are stored in the transaction that finishes their subject, so none is lost."""

from collections.abc import Callable
from functools import partial

from pinfold.daemon.areas.webhooks.sender import WebhookSender
from pinfold.daemon.config.host import RetentionSettings
from pinfold.daemon.services import bulk
from pinfold.daemon.services.retention import cutoff
from pinfold.protocols.api.webhooks import Topic
from pinfold.store import webhooks
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord
from pinfold.store.store import Store


class Outbox:
    def __init__(
        self, store: Store, sender: WebhookSender, retention: Callable[[], RetentionSettings]
    ) -> None:
        self._store = store
        self._sender = sender
        self._retention = retention

    async def resume(self) -> None:
        """Send what the last daemon left undelivered."""
        for tenant, webhook_id in await self._store.read(webhooks.behind):
            self._sender.wake(tenant, webhook_id)

    async def sweep(self) -> None:
        before = cutoff(self._retention().days)
        await bulk.write_until_done(
            self._store, lambda db: webhooks.forget_settled(db, before, bulk.STEP_ROWS)
        )

    def run_finished(self, db: Db, run: RunRecord) -> None:
        if run.job is None:
            self._announce(db, run.tenant, Topic.RUN, run.id)

    def job_finished(self, db: Db, job: JobRecord) -> None:
        self._announce(db, job.tenant, Topic.JOB, job.id)

    def _announce(self, db: Db, tenant: str, topic: Topic, subject: str) -> None:
        for webhook_id in webhooks.announce(db, tenant, topic, subject):
            db.on_commit(partial(self._sender.wake, tenant, webhook_id))
