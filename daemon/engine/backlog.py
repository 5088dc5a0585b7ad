"""What an earlier daemon left in the store for the scheduler: the runs that wait, and where the latest ones ran."""

from typing import NamedTuple

from pinfold.daemon.engine.drivers import UnreadableRun
from pinfold.protocols.endings import Ending, Exit
from pinfold.scheduler.leases import Ticket
from pinfold.store import leases, runs
from pinfold.store.db import Db
from pinfold.store.runs import UNREADABLE_SHAPE

#: A new daemon learns from this many of the latest runs which worker has which images and caches.
REMEMBERED_RUNS = 2000
_DAMAGED = Exit(Ending.FAILED_TO_START, detail=UnreadableRun("its kind or shape is damaged").detail)


class Backlog(NamedTuple):
    #: Oldest first.
    tickets: list[Ticket]
    #: The tenant, id and ending of each queued run that is not to start.
    endings: list[tuple[str, str, Exit]]


def read_backlog(db: Db) -> Backlog:
    backlog = Backlog([], [])
    for run_id, tenant, stored_kind, runner, stored_shape, cancelled, *rest in runs.queued(db):
        kind, shape = runs.parse_kind_and_shape(stored_kind, stored_shape)
        if cancelled or shape is UNREADABLE_SHAPE:
            backlog.endings.append((tenant, run_id, Exit(Ending.CANCELLED) if cancelled else _DAMAGED))
        else:
            backlog.tickets.append(Ticket(run_id, tenant, kind, runner, shape, *rest))
    return backlog


def read_placements(db: Db) -> list[tuple[Ticket, str]]:
    """Return the latest attempts' tickets, each with its worker."""
    placements = []
    for row in leases.latest_placements(db, REMEMBERED_RUNS):
        kind, shape = runs.parse_kind_and_shape(row["kind"], row["shape"])
        placements.append((Ticket(row["id"], row["tenant"], kind, row["runner"], shape), row["worker"]))
    return placements
