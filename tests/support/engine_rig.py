"""The engine with no host: the fake worker, the real store in memory, and no thread, so that a mock clock may jump."""

import sqlite3
import tomllib
from contextlib import closing

import trio

from pinfold.daemon.areas.runs.driver import CommandDriver
from pinfold.daemon.config import Config
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.output import read_log
from pinfold.daemon.engine.policy import fleet_policy
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.disk import DiskSpace
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.tenants import Tenants
from pinfold.daemon.workers.registry import Registry
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.oci.images import ImageDefaults
from pinfold.protocols.placement import LOCAL
from pinfold.protocols.worker.specs import Settings
from pinfold.store import events, runs
from pinfold.store import tenants as tenant_rows
from pinfold.store.blobs import BlobFolder
from pinfold.store.db import Db
from pinfold.store.store import Store, _Connection
from tests.support.fake_link import FakeLink, Line
from tests.support.fake_worker import FakeWorker
from tests.support.guests import request

TENANT = "default"
VCPU, MEMORY_MB = 64, 1 << 20
HEADROOM_MB = 64


class FakeDisk:
    """In place of `DiskFloor`. A test says what is free above the floor."""

    mb, spare = 32, 1 << 30

    def spare_bytes(self, path):
        return self.spare


class _Threadless(_Connection):
    def send(self, work):
        self.load += 1
        self._token.run_sync_soon(lambda: self._finish(work(self._db)))


class _ReadyImages:
    """The fake worker needs no image, so each is ready under its own name."""

    async def admit(self, tenant, reference):
        return reference

    def get(self, digest):
        return ImageDefaults()

    async def restore(self, digest):
        return False

    def setback(self, digest):
        return None


class Rig:
    """The workers and the database outlast each daemon."""

    def __init__(self, nursery, folder, migrated):
        self.worker = FakeWorker(nursery, vcpu=VCPU, memory_mb=MEMORY_MB)
        self.workers = Registry()
        #: What `Registry.add` takes after each one's name.
        self._enrolled = {LOCAL: (FakeLink(self.worker), frozenset(), True)}
        self.db = sqlite3.connect(":memory:", factory=Db, isolation_level=None)
        with closing(sqlite3.connect(migrated)) as empty:
            empty.backup(self.db)
        self.db.row_factory = sqlite3.Row
        self.db.execute("PRAGMA foreign_keys = ON")
        connection = _Threadless(None, self.db)
        self.store = Store(connection, [connection])
        self.config = Config()
        self.disk = FakeDisk()
        self._nursery, self._folder = nursery, folder

    async def start(self, config=None):
        if config is not None:
            self.config = Config.model_validate(tomllib.loads(config))
        await self._configure_worker()
        await self._nursery.start(self._live)

    async def _configure_worker(self):
        for link, *_ in self._enrolled.values():
            await link.worker.configure(Settings(self.config.scheduler.lease_seconds, 0))

    def enrol(self, name, pools=("default",), trusted=False, vcpu=2, memory_mb=8192):
        """A remote worker, for this daemon and later ones. Gives its line."""
        worker = FakeWorker(self._nursery, vcpu=vcpu, memory_mb=memory_mb)
        worker.settings = self.worker.settings
        line = Line(worker, lambda: self.workers.changed(name))
        self._enrolled[name] = (line, frozenset(pools), trusted)
        self.workers.add(name, *self._enrolled[name])
        return line

    def remove(self, name):
        del self._enrolled[name]
        self.workers.remove(name)

    async def _live(self, task_status):
        def section(name):
            return lambda: getattr(self.config, name)

        store, self._dead = self.store, trio.Event()
        async with trio.open_nursery() as self._daemon:
            self.images, self.workers = _ReadyImages(), Registry()
            for name, enrolled in self._enrolled.items():
                self.workers.add(name, *enrolled)
            blobs = self.blobs = Blobs(store, BlobFolder(self._folder / "blobs"))
            disk = DiskSpace(self._folder, self.disk, HEADROOM_MB)
            self.readiness = Readiness(disk, disk)
            self._tenants = Tenants(store, section("quotas"), section("scheduler"), section("retention"))
            self._driver = CommandDriver(blobs, section("shape_table"))
            self.engine = Engine(
                store,
                EventLog(store),
                blobs,
                self._tenants,
                self.images,
                self.workers,
                self.readiness,
                Tasks(self._daemon, None),
                section("scheduler"),
                lambda: fleet_policy(self.config, self.workers),
                [self._driver],
            )
            self._tenants.change_listeners.append(self.engine.set_share)
            await self._tenants.load(self._folder / "admin.token")
            await self.engine.recover()
            task_status.started()
            await self.engine.keep_leases()
        self._dead.set()

    async def kill(self):
        """The daemon alone."""
        self._daemon.cancel_scope.cancel()
        await self._dead.wait()
        self.workers.listeners.clear()

    async def kill_worker(self):
        self.worker.crash()
        await self._configure_worker()

    async def reload(self, config):
        self.config = Config.model_validate(tomllib.loads(config))
        await self._configure_worker()
        self.engine.reconfigure()

    async def drain(self, seconds):
        self.readiness.draining = True
        await self.engine.drain(seconds)

    async def tenant(self, name, **settings):
        await self.store.write(lambda db: self._tenants.changed(db, tenant_rows.create(db, name, settings)))
        return name

    async def admit(self, body, tenant=TENANT):
        return await self.engine.admit(tenant, await self._driver.plan(tenant, body))

    async def submit(self, script, tenant=TENANT, seconds=600, **fields):
        """As `POST /v1/runs` does."""
        body = CommandRequest(**request(script, limits={"timeout_seconds": seconds}, **fields))
        admission = await self.admit(body, tenant)
        with self.engine.reserve_or_lease(admission):
            return await self.store.write(lambda db: self.engine.add(db, admission))

    async def running(self, script="sleep 500", tenant=TENANT, **fields):
        """A run whose guest has started, and has had `started` logged."""
        run = await self.submit(f"echo started; {script}", tenant, **fields)
        with trio.fail_after(1):
            while not self.log(run):
                await trio.sleep(0.01)
        return run

    async def cancel(self, run):
        await self.store.write(lambda db: self.engine.cancel(db, run.tenant, run.id))

    async def finished(self, run):
        with trio.fail_after(86400):
            finished = await self.engine.finished(run.tenant, run.id)
        assert finished == self.get(run), "what a waiter is given differs from what is stored"
        return finished

    async def endings(self, run):
        """Of each attempt, once the run has finished."""
        return [attempt.ending for attempt in (await self.finished(run)).attempts]

    def places(self, run):
        """The worker of each attempt so far."""
        return [attempt.worker for attempt in self.get(run).attempts]

    def get(self, run):
        return runs.get(self.db, run.tenant, run.id)

    def log(self, run):
        return read_log(self.db, run.tenant, run.id).decode()

    def events(self, run):
        return [event.type for event in events.after(self.db, run.tenant, run.id, 0)]
