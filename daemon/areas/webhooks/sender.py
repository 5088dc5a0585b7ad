"""Delivery, at least once. Each webhook has its own task, so a slow receiver delays only itself."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import httpx
import trio

from pinfold.daemon.areas.runs.views import show
from pinfold.daemon.config.webhooks import WebhookSettings
from pinfold.daemon.services import bulk
from pinfold.daemon.services.buffers import Buffers, Held
from pinfold.daemon.services.outbound import Outbound, failure_reason
from pinfold.daemon.services.tasks import Tasks
from pinfold.isolation.net.dialer import PrivateAddress
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.api.webhooks import Delivery, NewWebhook, Topic, endpoint_of, sign
from pinfold.protocols.endings import duration
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store import jobs, runs, webhooks
from pinfold.store.db import Db
from pinfold.store.store import RETRY_SECONDS, StorageUnavailable, Store

#: How many deliveries each webhook may have in flight.
AT_ONCE = 8
#: After this many failures in a row a webhook is down. It then gets one delivery at a time, until one succeeds.
DOWN_AFTER = 8
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 60


class _Health:
    def __init__(self) -> None:
        self.error = ""
        self.next_try = 0.0
        self._failures = 0
        self._pause = FIRST_PAUSE_SECONDS

    @property
    def down(self) -> bool:
        return self._failures >= DOWN_AFTER

    def note(self, error: str | None, now: float) -> None:
        if error is None:
            self._failures, self._pause = 0, FIRST_PAUSE_SECONDS
            return
        self.error, self._failures = error, self._failures + 1
        # Tries that were under way together count as one.
        if self.down and now >= self.next_try:
            self.next_try, self._pause = now + self._pause, min(2 * self._pause, LONGEST_PAUSE_SECONDS)


def _body(db: Db, tenant: str, delivery: Delivery) -> bytes:
    if delivery.topic is Topic.RUN:
        data = show(runs.get(db, tenant, delivery.subject, spec=False)).model_dump(mode="json")
    else:
        job = jobs.get(db, tenant, delivery.subject)
        data = {"id": job.id, "kind": job.workflow, "error": job.error and job.error.code}
    return json.dumps({"type": delivery.topic, "timestamp": delivery.created_at, "data": data}).encode()


class WebhookSender:
    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        buffers: Buffers,
        outbound: Outbound,
        settings: Callable[[], WebhookSettings],
    ) -> None:
        self._store = store
        self._tasks = tasks
        self._buffers = buffers
        self._outbound = outbound
        self._settings = settings
        #: By the id of each webhook that has a task.
        self._news: dict[str, trio.Event] = {}

    def wake(self, tenant: str, webhook_id: str) -> None:
        if webhook_id not in self._news:
            self._news[webhook_id] = trio.Event()
            self._tasks.spawn(self._serve, tenant, webhook_id, tenant=tenant)
        self._news[webhook_id].set()

    async def _serve(self, tenant: str, webhook_id: str) -> None:
        health = _Health()
        try:
            while True:
                if health.down:
                    await self._back_off(webhook_id, health)
                news = self._news[webhook_id] = trio.Event()
                most = 1 if health.down else AT_ONCE
                waiting = await self._store.read(partial(webhooks.soonest, webhook_id=webhook_id, limit=most))
                now = datetime.now(UTC)
                pauses = [(datetime.fromisoformat(d.due_at or "") - now).total_seconds() for d in waiting]
                if not waiting and not news.is_set():
                    return
                if waiting and pauses[0] > 0:
                    with trio.move_on_after(pauses[0]):
                        await news.wait()
                async with trio.open_nursery() as nursery:
                    for delivery, pause in zip(waiting, pauses, strict=True):
                        if pause <= 0:
                            nursery.start_soon(self._try, tenant, webhook_id, delivery, health)
        finally:
            del self._news[webhook_id]

    async def _back_off(self, webhook_id: str, health: _Health) -> None:
        """Wait for a down webhook's next try. Then give up the deliveries whose last try would have passed."""
        await trio.sleep_until(health.next_try)
        before = timestamp(datetime.now(UTC) - timedelta(seconds=sum(self._settings().retry_seconds)))
        with suppress(StorageUnavailable):
            await bulk.write_until_done(
                self._store, lambda db: webhooks.give_up(db, webhook_id, before, health.error, bulk.STEP_ROWS)
            )

    async def _try(self, tenant: str, webhook_id: str, delivery: Delivery, health: _Health) -> None:
        store, pauses = self._store, self._settings().retry_seconds
        due_at = None
        with ExitStack() as until_sent:
            try:
                webhook, body = await store.read(
                    lambda db: (webhooks.get(db, tenant, webhook_id), _body(db, tenant, delivery))
                )
                headers = sign(webhook.secret or "", delivery.id, int(time.time()), body)
                held = await self._buffers.hold(("webhooks", tenant), body, until_sent)
                del body
            except StorageUnavailable:
                return await trio.sleep(RETRY_SECONDS)  # The delivery stays due.
            except Problem as problem:
                error: str | None = problem.detail
            else:
                health.note(error := await self._post(webhook, headers, held), trio.current_time())
                if error and delivery.tries < len(pauses):
                    due_at = timestamp(datetime.now(UTC) + timedelta(seconds=pauses[delivery.tries]))
        await store.write_with_retry(
            partial(webhooks.record_try, delivery_id=delivery.id, error=error, due_at=due_at)
        )

    async def _post(self, webhook: NewWebhook, signature: dict[str, str], body: Held) -> str | None:
        """Send a delivery, and return why if it failed. The reply's body is never read, and no redirect is followed."""
        settings = self._settings()
        allowed = AllowList(settings.allow)
        if not allowed.covers(*endpoint_of(webhook.url)):
            return "The operator no longer allows that address."
        headers = signature | {"Content-Type": "application/json", "Content-Length": str(body.size)}
        try:
            with trio.fail_after(settings.timeout_seconds):
                async with (
                    httpx.AsyncClient(
                        transport=await self._outbound.transport(allowed), timeout=None, trust_env=False
                    ) as client,
                    client.stream("POST", webhook.url, content=body.pieces(), headers=headers) as response,
                ):
                    return None if response.is_success else f"The receiver answered {response.status_code}."
        except trio.TooSlowError:
            return f"The receiver did not answer within {duration(settings.timeout_seconds)}."
        except PrivateAddress as refusal:
            return f"{refusal}."
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            return f"The receiver could not be reached ({failure_reason(error) or type(error).__name__})."
