"""Keeps the daemon connected to the worker on its host: finds it or starts it, and starts it again if it dies."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from pinfold.daemon.workers.client import WorkerClient
from pinfold.daemon.workers.connection import Connection, WorkerGone, relay_logs
from pinfold.daemon.workers.process import (
    MAX_MISSED_PINGS,
    PING_SECONDS,
    REFUSED,
    START_SECONDS,
    WorkerOptions,
    WorkerProcess,
)
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.facts import WorkerInfo
from pinfold.protocols.worker.specs import Settings

log = logging.getLogger(__name__)

#: How many workers in a row may exit before they are ready.
MAX_FAILED_STARTS = 3
RETRY_SECONDS = 0.05


class WorkerUnavailable(Exception):
    """No worker can be started. The message gives the cause, and the fix if one is known."""


class LocalWorker:
    #: What the latest worker reported about itself.
    info: WorkerInfo

    def __init__(
        self, process: WorkerProcess, options: WorkerOptions, epoch: int, settings: Settings
    ) -> None:
        self.client = WorkerClient()
        self._process = process
        self._options = options
        self._epoch = epoch
        self._settings = settings
        self._ready = trio.Event()
        self._supervising = trio.CancelScope()
        self._hung = False
        self._connection: Connection | None = None
        #: Called when a worker has died, and when the next is ready.
        self.on_change: Callable[[], object] = lambda: None
        self.last_contact: float | None = None

    @property
    def in_contact(self) -> bool:
        return self.client.connected

    def id(self) -> str | None:
        """The worker's id. It is None from one worker's death until the next is ready."""
        return self.info.id if self.client.connected else None

    def configure(self, settings: Settings) -> None:
        """Apply settings to this worker and every later one. They take effect before any later call."""
        self._settings = settings
        if self._connection and not self._connection.closed:
            self._connection.begin((), "configure", settings)

    async def stop(self) -> None:
        """End every guest, and wait for the worker to exit."""
        with trio.move_on_after(PING_SECONDS), suppress(WorkerGone):
            await self.client.info()  # Once this returns, the worker has taken every `destroy` that was sent.
        self._supervising.cancel()
        await trio.to_thread.run_sync(self._process.stop)

    async def _supervise(self) -> None:
        failed_starts = 0
        with self._supervising:
            while True:
                self._process.start(self._options)
                served = await self._use_worker()
                self.on_change()
                status = await trio.to_thread.run_sync(partial(self._process.stop, at_once=self._hung))
                self._hung, said = False, self._process.last_words()
                failed_starts = 0 if served else failed_starts + (status is not None and status >= 0)
                if status == REFUSED:
                    raise WorkerUnavailable(said)
                if failed_starts == MAX_FAILED_STARTS:
                    raise WorkerUnavailable(f"The worker does not start. {said}")
                if served:
                    fields = {"status": status, "said": said or None}
                    log.warning(
                        "the worker died, and its guests with it; starting another", extra={"fields": fields}
                    )
                await trio.sleep(RETRY_SECONDS)

    async def _use_worker(self) -> bool:
        """Use the running worker until it dies or must be replaced. Return whether it was ever put to work."""
        try:
            sock = self._process.connect()
        except OSError:
            return False
        connection, served = Connection.over(sock), False
        with sock, trio.move_on_after(START_SECONDS) as starting:
            try:
                await connection.greet(self._epoch)
            except WorkerGone:
                return False
            except WorkerError as refusal:
                log.warning("stopping the worker and its guests, to start another: %s", refusal)
                return False
            async with trio.open_nursery() as nursery:
                nursery.start_soon(connection.run)
                with suppress(WorkerGone):
                    if served := await self._adopt(connection):
                        starting.deadline = float("inf")
                        nursery.start_soon(relay_logs, connection, {})
                        await self._ping(connection)
                nursery.cancel_scope.cancel()
        if connection.fault:
            log.error("stopping the worker, which sent %s", connection.fault)
        return served

    async def _adopt(self, connection: Connection) -> bool:
        info: WorkerInfo = await connection.call((), "info")
        if info.stamp != self._options.stamp:
            if all(status.lost for status in await connection.call((), "renew", [])):
                return False
            log.warning("the worker has guests, so it keeps its code and its [sandbox] settings for now")
        self._connection = connection
        await connection.call((), "configure", self._settings)
        self.info = info
        self.client.use(connection)
        self.last_contact = trio.current_time()
        self._ready.set()
        self.on_change()
        return True

    async def _ping(self, connection: Connection) -> None:
        """Ping the worker. Return if it hangs, and raise WorkerGone if it dies."""
        while True:
            ping = connection.begin((), "info")
            for _ in range(MAX_MISSED_PINGS):
                with trio.move_on_after(PING_SECONDS):
                    await connection.ended.wait()
                if ping.answered.is_set():
                    self.last_contact = trio.current_time()
                    break
            else:
                log.error("the worker has not answered for %d seconds", PING_SECONDS * MAX_MISSED_PINGS)
                self._hung = True
                return


@asynccontextmanager
async def open_local_worker(
    process: WorkerProcess, options: WorkerOptions, epoch: int, settings: Settings
) -> AsyncIterator[LocalWorker]:
    """Connect to the local worker, which keeps running afterwards unless it is stopped.

    This raises WorkerUnavailable, at the start or later.
    """
    local = LocalWorker(process, options, epoch, settings)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(local._supervise)
        await local._ready.wait()
        yield local
        nursery.cancel_scope.cancel()
