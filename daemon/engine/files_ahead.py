"""Runs' many files, stored in short transactions ahead of the one that admits or finishes the runs."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from pinfold.daemon.services import bulk
from pinfold.daemon.services.tenants import Tenants
from pinfold.isolation.sharing.turns import turn
from pinfold.store import blobs, leftovers
from pinfold.store.blobs import Blob
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord
from pinfold.store.store import StorageUnavailable, Store

#: How long to spend deleting the inputs of runs that were refused. The next sweep does the rest.
UNDO_SECONDS = 2


class FilesAhead:
    def __init__(self, store: Store, tenants: Tenants) -> None:
        self._store = store
        self._tenants = tenants

    @asynccontextmanager
    async def inputs(self, tenant: str, inputs: Sequence[bulk.Owned]) -> AsyncIterator[bool]:
        """Store inputs ahead of the write that stores their runs.

        Yield False, and do nothing, if they all fit in it.
        """

        def write(db: Db, step: list[bulk.Owned]) -> None:
            for owner in {owner for owner, _ in step}:
                leftovers.expect(db, tenant, owner)
            for owner, blob in step:
                blobs.refer(db, tenant, blob, owner)
            self._tenants.check_storage(db, tenant)

        if len(steps := list(bulk.in_steps(inputs))) <= 1:
            yield False
            return
        try:
            for step in steps:
                async with turn():
                    await self._store.write(partial(write, step=step))
            yield True
        except BaseException:
            with trio.move_on_after(UNDO_SECONDS, shield=True), suppress(StorageUnavailable):
                await self._store.write(partial(leftovers.give_up, owners=list(dict(inputs))))
                await bulk.write_until_done(
                    self._store, partial(leftovers.delete_some, limit=bulk.STEP_BLOBS)
                )
            raise

    async def outputs(self, run: RunRecord, kept: Sequence[Blob]) -> list[Blob]:
        """Store a run's outputs, except the last few. Return those, to be stored with the outcome."""

        def write(db: Db, step: list[bulk.Owned]) -> None:
            for owner, blob in step:
                blobs.refer(db, run.tenant, blob, owner, run.seal)

        *steps, last = bulk.in_steps((run.id, blob) for blob in kept)
        for step in steps:
            async with turn():
                await self._store.write_with_retry(partial(write, step=step))
        return [blob for _, blob in last]
