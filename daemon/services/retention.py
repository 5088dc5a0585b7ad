"""The periodic sweep: old work, blobs that nothing names, and whatever else `app.py` lists."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

import trio

from pinfold.daemon.config.host import RetentionSettings
from pinfold.daemon.services import bulk
from pinfold.daemon.services.blobs import Blobs
from pinfold.protocols.model import timestamp
from pinfold.store import leftovers, retention
from pinfold.store.db import Db
from pinfold.store.store import StorageUnavailable, Store

log = logging.getLogger(__name__)

#: Runs deleted in one transaction. Each has several rows.
BATCH = 50
IDEMPOTENCY_DAYS = 1

Sweep = Callable[[], Awaitable[None]]


async def _try(step: Sweep) -> None:
    try:
        await step()
    except StorageUnavailable as trouble:
        log.warning("a sweep must wait for the disk", extra={"fields": {"cause": trouble.detail}})
    except Exception:
        log.exception("a sweep failed")


def cutoff(days: float) -> str:
    return timestamp(datetime.now(UTC) - timedelta(days=days))


class Retention:
    def __init__(self, store: Store, blobs: Blobs, settings: Callable[[], RetentionSettings]) -> None:
        self._store = store
        self._blobs = blobs
        self._settings = settings

    async def recover(self) -> None:
        """Give up the inputs that the last daemon was storing, whose runs will never come. Call this before serving."""
        await self._store.write(leftovers.give_up)

    async def run(self, sweeps: Sequence[Sweep]) -> None:
        """Sweep periodically until cancelled. A sweep that fails is logged, and the others still run."""
        # Sweep once now, since a private daemon serves one command and never lives until the next sweep.
        await _try(self._delete_old)
        while True:
            await trio.sleep(self._settings().sweep_seconds)
            for sweep in (self._delete_old, *sweeps):
                await _try(sweep)

    async def _delete_old(self) -> None:
        days = self._settings().days
        steps: list[Callable[[Db], int]] = [
            partial(retention.old_jobs, before=cutoff(days), limit=BATCH),
            partial(retention.old_runs, before=cutoff(days), limit=BATCH),
            partial(leftovers.delete_some, limit=bulk.STEP_ROWS),
            partial(retention.old_uploads, before=cutoff(days), limit=BATCH),
            partial(retention.old_keys, before=cutoff(min(days, IDEMPOTENCY_DAYS)), limit=BATCH),
        ]
        for step in steps:
            await bulk.write_until_done(self._store, step)
        await self._blobs.sweep()
