"""Pauses that hold tenants' runs back while a host has trouble.

A fault pauses only the tenant that met it, so no tenant's runs can stop another's, and a worker's fault pauses
that tenant only on that worker.
"""

import logging
from collections.abc import Callable

import trio

from pinfold.daemon.services.tasks import Tasks
from pinfold.protocols import backoff
from pinfold.scheduler.leases import Wait
from pinfold.scheduler.machine import Scheduler

log = logging.getLogger(__name__)

#: The code of every such wait.
HOST = "host"
#: The pause between checks of something that is cheap to check, such as the disk's free space.
LOOK_SECONDS = 1.0

#: Gives the reason to wait, for as long as there is one.
Look = Callable[[], str | None]


class Pauses:
    def __init__(self, scheduler: Scheduler, tasks: Tasks, on_end: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._tasks = tasks
        self._on_end = on_end
        #: By tenant and worker. None stands for all of either.
        self._paused: set[tuple[str | None, str | None]] = set()
        self._last_seconds: dict[tuple[str, str | None], float] = {}

    def after_fault(self, tenant: str, worker: str | None, reason: str) -> None:
        """Pause a tenant after a fault. Each pause is longer than the last, until one of its guests has run there."""
        if (key := (tenant, worker)) not in self._paused:
            seconds = self._last_seconds[key] = backoff.next_pause(self._last_seconds.get(key, 0))
            self._begin(tenant, worker, reason, seconds, lambda: None)

    def guest_ran(self, tenant: str, worker: str) -> None:
        self._last_seconds.pop((tenant, worker), None)
        self._last_seconds.pop((tenant, None), None)

    def during(self, tenant: str | None, look: Look, worker: str | None = None) -> None:
        if (tenant, worker) not in self._paused and (reason := look()):
            self._begin(tenant, worker, reason, LOOK_SECONDS, look)

    def _begin(self, tenant: str | None, worker: str | None, reason: str, seconds: float, look: Look) -> None:
        async def end() -> None:
            await trio.sleep(seconds)
            while look():
                await trio.sleep(seconds)
            self._paused.remove((tenant, worker))
            self._scheduler.pause(tenant, None, worker)
            self._on_end()

        fields = {"tenant": tenant, "worker": worker, "cause": reason}
        log.warning("runs wait for the host", extra={"fields": fields})
        self._paused.add((tenant, worker))
        self._scheduler.pause(tenant, Wait(HOST, reason), worker)
        self._tasks.spawn(end)
