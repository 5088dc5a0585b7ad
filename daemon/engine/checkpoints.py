"""An attempt's events, stored together with what the next daemon needs in order to go on after them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pinfold.daemon.services.events import EventLog
from pinfold.store import leases
from pinfold.store.db import Db
from pinfold.store.events import NewEvent
from pinfold.store.runs import RunRecord
from pinfold.store.store import Store

#: Something to be done inside another's transaction.
Write = Callable[[Db], object]


class Checkpoints:
    def __init__(self, store: Store, events: EventLog) -> None:
        self._store = store
        self._events = events

    async def save(
        self,
        run: RunRecord,
        batch: Sequence[NewEvent],
        changes: Mapping[str, Any],
        also: Sequence[Write] = (),
        *,
        wait_for_disk: bool,
    ) -> None:
        """Store events and checkpoint changes in one commit.

        A change is a JSON value, a dataclass, or None to delete.
        """
        texts = {
            key: None if value is None else json.dumps(value, default=asdict)
            for key, value in changes.items()
        }

        def write(db: Db) -> None:
            if batch:
                self._events.append(db, run.tenant, run.id, batch)
            leases.save_checkpoint(db, run.id, texts)
            for other in also:
                other(db)

        await (self._store.write_with_retry if wait_for_disk else self._store.write)(write)

    async def load(self, run: RunRecord) -> dict[str, Any]:
        texts = await self._store.read(lambda db: leases.checkpoint(db, run.id))
        return {key: json.loads(text) for key, text in texts.items()}
