"""A daemon's start: it takes over the leases that the last one held, and reads what was waiting."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import trio
from msgspec.structs import replace

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.backlog import Backlog, read_backlog, read_placements
from pinfold.daemon.engine.checkpoints import Checkpoints
from pinfold.daemon.engine.executor import Executor, Work
from pinfold.daemon.engine.queue import ticket_of
from pinfold.daemon.engine.renewals import PATIENCE_SECONDS, Renewals
from pinfold.daemon.workers.registry import Registry
from pinfold.protocols import lifecycle
from pinfold.scheduler.leases import Lease
from pinfold.scheduler.machine import Scheduler
from pinfold.store import leases, runs
from pinfold.store.store import Store


class Recovered(NamedTuple):
    backlog: Backlog
    #: What each attempt has still to do. None of it has begun.
    work: dict[Attempt, Work]
    #: The tenant, run and attempt of each lease whose worker has been removed.
    without_worker: list[tuple[str, str, str]]


class Recovery:
    def __init__(
        self,
        store: Store,
        workers: Registry,
        scheduler: Scheduler,
        renewals: Renewals,
        checkpoints: Checkpoints,
        executor: Executor,
    ) -> None:
        self._store = store
        self._workers = workers
        self._scheduler = scheduler
        self._renewals = renewals
        self._checkpoints = checkpoints
        self._executor = executor

    async def take_over(self, new_attempt: Callable[[str, Lease], Attempt]) -> Recovered:
        """Count every stored lease in the scheduler, and make its attempt with `new_attempt`, given its id."""
        held = await self._store.read(lambda db: leases.held(db, None))
        by_worker = defaultdict(list)
        for row in held:
            by_worker[row["worker"]].append(row["attempt"])
        # Do this first, since each lease has been running since the last daemon's last renewal.
        listings = {
            w.name: self._renewals.take_over(w, by_worker[w.name])
            for w in self._workers
            if w.name in by_worker
        }
        # Read before any attempt can end, and so add its run to the queue.
        found = Recovered(await self._store.read(read_backlog), {}, [])
        if any(not worker.is_local for worker in self._workers):
            for placement in await self._store.read(read_placements):
                self._scheduler.remember(*placement)

        async def adopt(row: sqlite3.Row) -> None:
            run = await self._store.read(lambda db: runs.get(db, row["tenant"], row["run"]))
            run = replace(run, state=lifecycle.after(run.state, lifecycle.Change.ATTACH))
            checkpoint = await self._checkpoints.load(run)
            lease = self._scheduler.adopt(ticket_of(run), row["pool"], trio.current_time(), row["worker"])
            attempt, listing = new_attempt(row["attempt"], lease), listings[row["worker"]]
            found.work[attempt] = self._executor.take_over(
                attempt, run, checkpoint, listing, row["worker_process"]
            )

        async with trio.open_nursery() as nursery:
            for row in held:
                if row["worker"] in listings:
                    nursery.start_soon(adopt, row)
                else:
                    found.without_worker.append((row["tenant"], row["run"], row["attempt"]))
        return found


async def until_resumed(attempts: Iterable[Attempt]) -> None:
    """Wait until these attempts can answer for their runs. One on a worker that is away goes on when that is back."""
    patience = trio.current_time() + PATIENCE_SECONDS
    for attempt in attempts:
        with trio.move_on_at(math.inf if attempt.worker.is_local else patience):
            await attempt.resumed.wait()
