"""Attempts that a host failed before their guests ran: which are forgiven, and which workers are set aside.

A failure counts against a worker only once the same run's guest has run on another. So a run that fails
everywhere sets no worker aside, and neither does a fault of the daemon's.
"""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import trio

from pinfold.daemon.engine.attempt import Attempt, Recalled
from pinfold.daemon.engine.queue import ticket_of
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.workers.registry import Member, Registry
from pinfold.protocols import backoff
from pinfold.protocols.endings import Ending
from pinfold.protocols.worker.errors import SandboxLost
from pinfold.scheduler.leases import Ticket
from pinfold.scheduler.machine import Scheduler
from pinfold.store.runs import RunRecord
from pinfold.store.store import StorageUnavailable

log = logging.getLogger(__name__)

#: A run that has seen this many workers die before its launch may be what kills them.
FREE_DEATHS = 3
#: A run that this many workers could not start is itself at fault.
MAX_REFUSALS = 3
#: This many failures in a row set a worker aside. After that, one is enough until a guest has run there.
MAX_STRIKES = 3
FIRST_ASIDE_SECONDS, LONGEST_ASIDE_SECONDS = 30, 600
#: A run keeps off a worker that failed it for so long. The others may be full for hours.
AVOID_SECONDS = 30


@dataclass(slots=True)
class _OfRun:
    pause_seconds: float = 0
    deaths: int = 0
    refused_by: set[str] = field(default_factory=set)
    avoid: frozenset[str] = frozenset()
    #: When and why each worker failed it, until another has done better.
    failures: dict[Member, tuple[float, str]] = field(default_factory=dict)
    #: The attempt that was seen launched at the last look.
    launched: str | None = None


@dataclass(slots=True)
class _OfWorker:
    #: Failures before this are forgiven.
    since: float = -math.inf
    strikes: list[float] = field(default_factory=list)
    aside_seconds: float = 0


def blames_worker(setback: BaseException) -> bool:
    return not isinstance(setback, StorageUnavailable | Recalled)


class Setbacks:
    def __init__(self, workers: Registry, scheduler: Scheduler, tasks: Tasks) -> None:
        self._workers = workers
        self._scheduler = scheduler
        self._tasks = tasks
        #: The history of unfinished runs, by id.
        self._runs: dict[str, _OfRun] = {}
        self._records: WeakKeyDictionary[Member, _OfWorker] = WeakKeyDictionary()

    def forget(self, run_id: str) -> None:
        self._runs.pop(run_id, None)

    def ticket(self, run: RunRecord) -> Ticket:
        ticket = ticket_of(run)
        return replace(ticket, avoid=self._runs[run.id].avoid) if run.id in self._runs else ticket

    def pause_seconds(self, run_id: str) -> float:
        """Return how long to wait before retrying a run whose attempt was excused."""
        return self._runs[run_id].pause_seconds

    def turn_away(self, attempt: Attempt) -> bool:
        """Keep the run off this worker, if another is ready that has not failed it. Return whether there is one."""
        its = self._runs.setdefault(attempt.run.id, _OfRun())
        avoid = its.avoid | {attempt.worker.name}
        if not self._scheduler.could_take(replace(attempt.lease.ticket, avoid=avoid)) - avoid:
            return False
        its.avoid, run_id = avoid, attempt.run.id

        async def forgive() -> None:
            await trio.sleep(AVOID_SECONDS)
            if its.avoid is avoid:
                its.avoid = frozenset()
                self._scheduler.forgive(run_id)  # The next round of renewals dispatches it.

        self._tasks.spawn(forgive)
        return True

    def excuses(self, attempt: Attempt) -> bool:
        """Whether the attempt, which has ended, is to be forgotten. If so, it has a `setback`."""
        if (error := attempt.setback or attempt.refusal) is None:
            if attempt.launched and not (attempt.stopped and attempt.stopped.ending is Ending.LOST):
                self._guest_ran(attempt)
            return False
        its, now = self._runs.setdefault(attempt.run.id, _OfRun()), trio.current_time()
        if isinstance(error, Recalled):
            its.pause_seconds = 0
            its.deaths += attempt.worker.link.id() is None
            return its.deaths <= FREE_DEATHS
        if blames_worker(error):
            its.failures[attempt.worker] = now, str(error)
        moves = blames_worker(error) and self.turn_away(attempt)
        its.pause_seconds = 0 if moves else backoff.next_pause(its.pause_seconds, now - attempt.leased_at)
        if attempt.setback is None:
            its.refused_by.add(attempt.worker.name)
            untried = self._scheduler.could_take(
                replace(attempt.lease.ticket, avoid=frozenset(its.refused_by))
            )
            if not untried - its.refused_by or len(its.refused_by) >= MAX_REFUSALS:
                return False
            attempt.setback = error
        its.deaths += isinstance(error, SandboxLost)
        return its.deaths <= FREE_DEATHS

    # Workers

    def _record(self, worker: Member) -> _OfWorker:
        return self._records.setdefault(worker, _OfWorker())

    def look_at(self, attempts: Iterable[Attempt]) -> None:
        """Notice guests that are still running. A launch may yet fail, so one counts only when it is seen twice."""
        for attempt in attempts if self._runs else ():
            its = self._runs.get(attempt.lease.ticket.run_id)
            if its and its.failures and attempt.launched and attempt.setback is None:
                if its.launched == attempt.id:
                    self._guest_ran(attempt)
                its.launched = attempt.id

    def _guest_ran(self, attempt: Attempt) -> None:
        if (record := self._record(attempt.worker)).since <= attempt.leased_at:
            record.since, record.aside_seconds = attempt.leased_at, 0
            record.strikes = [when for when in record.strikes if when > record.since]
        its = self._runs.get(attempt.lease.ticket.run_id)
        while its and its.failures:
            worker, (when, cause) = its.failures.popitem()
            if worker is not attempt.worker and not (worker.removed or worker.set_aside):
                self._strike(worker, when, cause)

    def _strike(self, worker: Member, when: float, cause: str) -> None:
        if when < (record := self._record(worker)).since:
            return
        record.strikes.append(when)
        if len(record.strikes) < (1 if record.aside_seconds else MAX_STRIKES):
            return
        seconds = min(max(2 * record.aside_seconds, FIRST_ASIDE_SECONDS), LONGEST_ASIDE_SECONDS)
        self._records[worker] = _OfWorker(trio.current_time() + seconds, [], seconds)

        async def bring_back() -> None:
            await trio.sleep(seconds)
            worker.set_aside = None
            self._workers.changed(worker.name)

        fields = {"worker": worker.name, "cause": cause, "seconds": seconds}
        log.warning("a worker keeps failing to start sandboxes, and is set aside", extra={"fields": fields})
        worker.set_aside = f"It keeps failing to start sandboxes ({cause.rstrip('.')})."
        self._tasks.spawn(bring_back)
        self._workers.changed(worker.name)
