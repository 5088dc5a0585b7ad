"""The periodic sweep: old work, blobs that nothing names, and sandboxes that have no lease."""

import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

import trio

from pinfold.daemon.core import Core
from pinfold.protocols.model import timestamp
from pinfold.store import blobs, retention
from pinfold.store.db import Db
from pinfold.store.store import StorageUnavailable

log = logging.getLogger(__name__)

#: Things deleted in one transaction, which every other write waits behind.
BATCH = 50
IDEMPOTENCY_DAYS = 1


async def sweep_for_ever(core: Core) -> None:
    steps: list[Callable[[], Awaitable[None]]] = [partial(_unleased, core), partial(_old, core)]
    steps += [feature.sweep for feature in core.features.values()]
    # A private daemon, which serves one command, never lives to see the end of a pause.
    await _try(partial(_old, core))
    while True:
        await trio.sleep(core.config.retention.sweep_seconds)
        for step in steps:
            await _try(step)


async def _try(step: Callable[[], Awaitable[None]]) -> None:
    try:
        await step()
    except StorageUnavailable as trouble:
        log.warning("a sweep must wait for the disk", extra={"fields": {"cause": trouble.detail}})
    except Exception:
        log.exception("a sweep failed")


def cutoff(days: float) -> str:
    return timestamp(datetime.now(UTC) - timedelta(days=days))


async def _unleased(core: Core) -> None:
    if found := await core.host.sweep(core.engine.boxes):
        log.warning("removed sandboxes that had no lease", extra={"fields": {"sandboxes": " ".join(found)}})


async def _old(core: Core) -> None:
    days, folder = core.config.retention.days, core.blobs.folder
    steps: list[Callable[[Db], int]] = [
        partial(retention.old_jobs, before=cutoff(days), limit=BATCH),
        partial(retention.old_runs, before=cutoff(days), limit=BATCH),
        partial(retention.old_uploads, before=cutoff(days), limit=BATCH),
        partial(retention.old_keys, before=cutoff(min(days, IDEMPOTENCY_DAYS)), limit=BATCH),
        partial(retention.loose_blobs, folder=folder, limit=BATCH),
    ]
    for step in steps:
        while await core.store.write(step) == BATCH:
            await trio.lowlevel.checkpoint()
    named = await core.store.read(blobs.file_digests)
    await trio.to_thread.run_sync(folder.collect, named.__contains__)
