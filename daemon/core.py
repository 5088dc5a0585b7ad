"""Everything that a running daemon is made of."""

import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TypeVar, TypeVarTuple, cast

import trio

from pinfold.daemon.config import Config
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.jobs import Jobs
from pinfold.daemon.features import Feature, discover
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.tenants import Tenants
from pinfold.daemon.state import StateDir
from pinfold.isolation.linux.bootstrap import HostEnvironment
from pinfold.isolation.linux.disk import free_bytes
from pinfold.isolation.worker.worker import Host
from pinfold.protocols.limits import MB
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store.blobs import BlobFolder
from pinfold.store.store import StorageUnavailable, Store

F = TypeVar("F", bound=Feature)
Arguments = TypeVarTuple("Arguments")
log = logging.getLogger(__name__)


class Core:
    def __init__(
        self,
        config: Config,
        state: StateDir,
        ground: HostEnvironment,
        store: Store,
        host: Host,
        nursery: trio.Nursery,
    ) -> None:
        #: Replaced on SIGHUP, so read it at each use.
        self.config = config
        self.state = state
        self.ground = ground
        self.store = store
        self.host = host
        self.started_at = timestamp(datetime.now(UTC))
        self.draining = False
        self._nursery = nursery
        self.signer = state.signer()
        self.blobs = Blobs(store, BlobFolder(state.data / "blobs"), config.sandbox.min_free_mb)
        self.events = EventLog(store)
        self.tenants = Tenants(self)
        self.engine = Engine(self)
        self.jobs = Jobs(self)
        self.images = Images(self)
        self.features = {feature: feature(self) for feature in discover()}
        for feature in self.features:
            for driver in feature.drivers:
                assert driver.name not in self.engine.drivers, f"two drivers are named {driver.name}"
                self.engine.drivers[driver.name] = driver(self)
            for workflow in feature.workflows:
                assert workflow.name not in self.jobs.workflows, f"two workflows are named {workflow.name}"
                self.jobs.workflows[workflow.name] = workflow(self)

    def feature(self, kind: type[F]) -> F:
        return cast(F, self.features[kind])

    def spawn(self, task: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> None:
        """Start work that outlives its request. A fault in it is logged, and stops nothing else."""

        async def guarded() -> None:
            try:
                await task(*arguments)
            except Exception:
                log.exception(
                    "a task failed", extra={"fields": {"task": getattr(task, "__qualname__", task)}}
                )

        if not self._nursery.cancel_scope.cancel_called:
            self._nursery.start_soon(guarded)

    def check_accepting(self) -> None:
        """Refuse new work that the daemon could not see through."""
        if self.draining:
            raise Problem(503, "draining", "The daemon is stopping. Retry when it is back.", retry_after=5)
        if free_bytes(self.state.data) < (floor := self.config.sandbox.min_free_mb) * MB:
            raise StorageUnavailable(f"less than sandbox.min_free_mb, {floor} MB, is free")

    async def start(self) -> None:
        await self.tenants.load()
        for feature in self.features.values():
            await feature.start()
        await self.engine.recover()
        await self.jobs.resume()
        self.spawn(self.engine.keep_leases)
        for feature in self.features.values():
            self.spawn(feature.serve)

    def reconfigure(self, config: Config) -> None:
        self.config = config
        self.host.spares = config.scheduler.spare_sandboxes
        self.engine.reconfigure()
        for feature in self.features.values():
            feature.reconfigure()

    async def drain(self) -> None:
        self.draining = True
        for feature in self.features.values():
            self.spawn(feature.drain)
        await self.engine.drain(self.config.server.drain_seconds)
