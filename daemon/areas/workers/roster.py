"""The enrolled workers. Each has a row, a link while the daemon lives, and a place in the engine's registry."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import trio
from msgspec import structs

from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.workers.registry import Registry
from pinfold.protocols.api.workers import Contact, Fleet, NewWorker, Use, Worker, WorkerRequest, WorkerState
from pinfold.protocols.model import timestamp
from pinfold.protocols.placement import LOCAL, Availability
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.sharing import HOST
from pinfold.protocols.worker.specs import Settings
from pinfold.scheduler.statistics import WorkerLoad
from pinfold.store import workers
from pinfold.store.db import Db
from pinfold.store.store import StorageUnavailable, Store
from pinfold.store.workers import WorkerRecord

if TYPE_CHECKING:
    from pinfold.daemon.areas.workers.network import Network
    from pinfold.daemon.workers.remote import RemoteWorker

#: Contacts are stored this often, and when a worker comes or goes, but at most once a second.
NOTE_SECONDS, NOTE_PAUSE_SECONDS = 60, 1
#: How long a stopping daemon waits for the workers to take its last calls.
FAREWELL_SECONDS = 2
NO_FLEET = "The daemon has no fleet. Set `listen` under [fleet] in its config, and run `pinfold restart`."


@dataclass(frozen=True, slots=True)
class _Linked:
    link: "RemoteWorker"
    trusted: bool
    running: trio.CancelScope = field(default_factory=trio.CancelScope)

    async def run(self) -> None:
        with self.running:
            await self.link.run()

    def contact(self) -> Contact | None:
        link = self.link
        if link.info is None or link.last_contact is None:
            return None
        return Contact(
            at=timestamp(datetime.now(UTC) - timedelta(seconds=trio.current_time() - link.last_contact)),
            version=link.release or "",
            architecture=link.architecture or "",
            vcpu=link.info.vcpu,
            memory_mb=link.info.memory_mb,
        )


class Roster:
    def __init__(
        self,
        store: Store,
        registry: Registry,
        engine: Engine,
        tasks: Tasks,
        network: "Network | None",
        settings: Callable[[], Settings],
    ) -> None:
        self._store = store
        self._registry = registry
        self._tasks = tasks
        self._network = network
        self._settings = settings
        self._engine = engine
        #: By the worker's id.
        self._linked: dict[str, _Linked] = {}
        self._changed = trio.Event()

    @property
    def network(self) -> "Network":
        if self._network is None:
            raise Problem(409, "no_fleet", NO_FLEET)
        return self._network

    async def start(self) -> None:
        if self._network:
            await self._network.start()
            for record in await self._store.read(workers.enrolled):
                self._link(record)
            self._tasks.spawn_essential("workers' contacts", self._keep_contacts)

    def reconfigure(self) -> None:
        for linked in self._linked.values():
            linked.link.configure(self._settings_for(linked.trusted))

    def _settings_for(self, trusted: bool) -> Settings:
        """The proxy's login is a secret, so only a trusted worker gets it."""
        settings = self._settings()
        if trusted or settings.proxy is None:
            return settings
        return structs.replace(settings, proxy=structs.replace(settings.proxy, login=None))

    async def farewell(self) -> None:
        """Wait until each worker has taken every `destroy` that was sent, since the server stops with the daemon."""
        if self._linked:
            await self._registry.ask_each(lambda worker: worker.info(), FAREWELL_SECONDS)

    # Changes. Each runs in the request's transaction, and takes effect once that is durable.

    def check(self, request: WorkerRequest) -> None:
        if request.name == LOCAL:
            raise invalid("name", f"{LOCAL!r} stands for the daemon's own host; choose another")
        if fault := self._unknown_pool(request.pools):
            raise invalid("pools", fault)

    def _unknown_pool(self, names: Sequence[str]) -> str | None:
        pools = sorted(pool.name for pool in self._engine.policy.pools)
        unknown = [name for name in names if name not in pools]
        return f"The config has no pool {unknown[0]!r}, only {', '.join(pools)}." if unknown else None

    def add(self, db: Db, request: WorkerRequest) -> NewWorker:
        network = self.network
        record = workers.add(db, request.name, request.pools, request.trusted)
        db.on_commit(partial(self._link, record))
        db.on_commit(network.accounts_changed)
        return NewWorker(**dict(_as_stored(record)), join=network.join_token(record))

    def set_draining(self, db: Db, name: str, draining: bool) -> Worker:
        record = workers.set_draining(db, name, draining)
        if self._network:
            db.on_commit(partial(self._registry.drain, name, draining))
        return _as_stored(record)

    def remove(self, db: Db, name: str) -> Worker:
        record = workers.remove(db, name)
        if self._network:
            db.on_commit(partial(self._unlink, record))
            db.on_commit(self._network.accounts_changed)
        return _as_stored(record)

    async def await_servers(self) -> None:
        """Wait for the servers to store a change, so that a join token works, or has stopped working, by the reply."""
        if self._network:
            await self._network.await_push()

    def _link(self, record: WorkerRecord) -> None:
        def on_change() -> None:
            self._registry.changed(record.name)
            self._changed.set()

        link = self.network.link(record, self._settings_for(record.trusted), on_change)
        linked = self._linked[record.id] = _Linked(link, record.trusted)
        self._registry.add(record.name, linked.link, frozenset(record.pools), record.trusted, record.draining)
        self._tasks.spawn(linked.run, tenant=HOST)

    def _unlink(self, record: WorkerRecord) -> None:
        self._registry.remove(record.name)
        self._linked.pop(record.id).running.cancel()

    async def _keep_contacts(self) -> NoReturn:
        while True:
            with trio.move_on_after(NOTE_SECONDS):
                await self._changed.wait()
            self._changed = trio.Event()
            if heard := {id: contact for id, each in self._linked.items() if (contact := each.contact())}:
                with suppress(StorageUnavailable):
                    await self._store.write(partial(workers.note_contacts, by_id=heard))
            await trio.sleep(NOTE_PAUSE_SECONDS)

    # Views

    def fleet(self) -> Fleet:
        network = self._network
        return Fleet(servers=list(network.servers), trouble=network.trouble) if network else Fleet(servers=[])

    async def everyone(self) -> list[Worker]:
        """List every enrolled worker, in name order."""
        return self.views(await self._store.read(workers.enrolled))

    def views(self, records: Sequence[WorkerRecord]) -> list[Worker]:
        loads = self._engine.scheduler.statistics().workers if records else {}
        attempts = self._engine.attempts.values() if records else ()
        awaited = Counter(
            each.worker.name for each in attempts if each.files_wait and not each.worker.answers
        )
        return [self._view(record, loads.get(record.name), awaited[record.name]) for record in records]

    def _view(self, record: WorkerRecord, load: WorkerLoad | None, awaited: int) -> Worker:
        stored, linked = _as_stored(record), self._linked.get(record.id)
        member = self._registry.get(record.name)
        if linked is None or member is None:
            return stored if self._network else stored.model_copy(update={"trouble": NO_FLEET})
        files = f"Sessions or sandboxes that wait for their files on it: {awaited}." if awaited else None
        now = {
            "state": WorkerState.READY if member.availability is Availability.READY else stored.state,
            "trouble": linked.link.trouble or files or member.set_aside or self._unknown_pool(record.pools),
            "contact": linked.contact() or record.contact,
            "used": Use.model_validate(load.used, from_attributes=True) if load else Use(),
        }
        return stored.model_copy(update=now)


def _as_stored(record: WorkerRecord) -> Worker:
    return Worker(
        name=record.name,
        state=WorkerState.DRAINING if record.draining else WorkerState.AWAY,
        pools=record.pools,
        trusted=record.trusted,
        created_at=record.created_at,
        contact=record.contact,
        used=Use(),
    )
