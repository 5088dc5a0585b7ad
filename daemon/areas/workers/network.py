"""The NATS side of a fleet: its server, its accounts, and the link to each worker.

Only a daemon whose config has `[fleet]` imports this, and with it NATS.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import trio

from pinfold.daemon.areas.workers.accounts import NotPushed, push_accounts
from pinfold.daemon.areas.workers.server import NatsServer
from pinfold.daemon.config.fleet import FleetSettings
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.state import StateDir
from pinfold.daemon.workers.remote import RemoteWorker
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.backoff import next_pause
from pinfold.protocols.fleet.authority import Authority
from pinfold.protocols.fleet.nodes import node_files
from pinfold.protocols.worker.specs import Settings
from pinfold.store import workers
from pinfold.store.store import StorageUnavailable, Store
from pinfold.store.workers import WorkerRecord

log = logging.getLogger(__name__)

#: Every account is sent again this often, for servers that have lost their disks.
PUSH_SECONDS = 60
#: A request waits this long for a server to store a change. The daemon then goes on trying by itself.
ANSWER_SECONDS = 15


class Network:
    def __init__(
        self, settings: FleetSettings, state: StateDir, store: Store, tasks: Tasks, epoch: int
    ) -> None:
        self.servers = settings.cluster
        #: Why the last push failed.
        self.trouble: str | None = None
        self._settings = settings
        self._state = state
        self._store = store
        self._tasks = tasks
        self._epoch = epoch
        self._authority = Authority(state.fleet_key())
        self._wanted = trio.Event()
        #: This is set once the next push that begins has ended.
        self._tried = trio.Event()

    async def start(self) -> None:
        """Start the daemon's own server, if any, or raise CannotStart. The operator's servers may be down."""
        if own := self._settings.own_server:
            files = node_files(self._authority, own, self.servers, self._settings.listen)
            server = NatsServer(
                self._state.nats, files, self._settings.dialled_by_daemon[0], self.accounts_changed
            )
            self._tasks.spawn_essential("NATS server", server.run)
            await server.await_start()
        self._tasks.spawn_essential("NATS accounts", self._keep_accounts)

    def server_files(self) -> dict[str, dict[str, str]]:
        """Return the files of each server that the operator runs."""
        return {
            each: node_files(self._authority, each, self.servers) for each in self._settings.other_servers
        }

    def join_token(self, worker: WorkerRecord) -> str:
        return self._authority.join_token(worker.id, worker.name, self.servers).encode()

    def link(self, worker: WorkerRecord, settings: Settings, on_change: Callable[[], object]) -> RemoteWorker:
        login = self._authority.join_token(worker.id, worker.name, self._settings.dialled_by_daemon)
        state = self._state
        return RemoteWorker(
            worker.name,
            login,
            self._epoch,
            settings,
            blobs=state.blobs,
            images=state.images,
            on_change=on_change,
        )

    def accounts_changed(self) -> None:
        self._wanted.set()

    async def await_push(self) -> None:
        """Wait until a server has the current accounts, or `trouble` says why not."""
        self.accounts_changed()
        with trio.move_on_after(ANSWER_SECONDS):
            await self._tried.wait()

    async def _keep_accounts(self) -> NoReturn:
        """Push the accounts for ever. Only this task pushes, so an enrolment never overtakes its revocation."""
        pause = 0.0
        while True:
            tried, self._tried, self._wanted = self._tried, trio.Event(), trio.Event()
            try:
                await self._push()
                self.trouble, pause = None, 0
            except (NotPushed, StorageUnavailable) as error:
                if self.trouble is None:
                    log.warning("no NATS server has stored the workers' accounts: %s", error)
                self.trouble, pause = str(error), next_pause(pause)
            tried.set()
            with trio.move_on_after(pause or PUSH_SECONDS):
                await self._wanted.wait()

    async def _push(self) -> None:
        accounts = await self._store.read(workers.accounts)

        def push() -> None:
            jwts = [self._authority.account_jwt(id, revoked=gone) for id, gone in accounts.items()]
            push_accounts(self._authority.system_token(self._settings.dialled_by_daemon), jwts)

        await in_thread(push, abandon_on_cancel=True)
        if revoked := [id for id, gone in accounts.items() if gone]:
            await self._store.write(partial(workers.forget, ids=revoked))
