"""The only wiring: each part of the daemon is built here, and given the parts that it uses.

A new driver, workflow, route table, sweep or listener does nothing until it is listed here.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import trio

from pinfold.daemon.areas.admin import backup
from pinfold.daemon.areas.admin import routes as admin_routes
from pinfold.daemon.areas.admin.metrics import Metrics
from pinfold.daemon.areas.agents import routes as agent_routes
from pinfold.daemon.areas.agents.bindings import pins_for_session
from pinfold.daemon.areas.builds import routes as build_routes
from pinfold.daemon.areas.builds.build_driver import BakeDriver, sweep_caches
from pinfold.daemon.areas.builds.clone_driver import CloneDriver
from pinfold.daemon.areas.builds.fetch_driver import FetchDriver
from pinfold.daemon.areas.builds.workflow import BuildWorkflow
from pinfold.daemon.areas.checks import routes as check_routes
from pinfold.daemon.areas.checks.bundle import Bundle
from pinfold.daemon.areas.checks.driver import CheckDriver
from pinfold.daemon.areas.console import routes as console_routes
from pinfold.daemon.areas.contracts import authoring, submitting
from pinfold.daemon.areas.contracts.conformance import ConformanceWorkflow
from pinfold.daemon.areas.contracts.packages import Packages
from pinfold.daemon.areas.contracts.verification import VerificationWorkflow
from pinfold.daemon.areas.e2b import commands, filesystem, interpreter, life, watching
from pinfold.daemon.areas.e2b.app import E2bApp
from pinfold.daemon.areas.e2b.inside import Inside
from pinfold.daemon.areas.e2b.keys import AccessKeys
from pinfold.daemon.areas.gates import routes as gate_routes
from pinfold.daemon.areas.gates.check import ProbeDriver, RoundDriver
from pinfold.daemon.areas.gates.dependencies import Dependencies
from pinfold.daemon.areas.gates.install import InstallDriver
from pinfold.daemon.areas.gates.workflow import GateWorkflow
from pinfold.daemon.areas.gateway import routes as gateway_routes
from pinfold.daemon.areas.harnesses import routes as harness_routes
from pinfold.daemon.areas.harnesses.conformance import ConformanceWorkflow as HarnessConformanceWorkflow
from pinfold.daemon.areas.harnesses.driver import ExerciseDriver
from pinfold.daemon.areas.images import routes as image_routes
from pinfold.daemon.areas.repositories import routes as repository_routes
from pinfold.daemon.areas.repositories.copies import Copies, drop_copy
from pinfold.daemon.areas.repositories.driver import BundleDriver
from pinfold.daemon.areas.runs import routes as run_routes
from pinfold.daemon.areas.runs.driver import CommandDriver
from pinfold.daemon.areas.runs.uploads import Uploads
from pinfold.daemon.areas.sandboxes import access
from pinfold.daemon.areas.sandboxes import routes as sandbox_routes
from pinfold.daemon.areas.sandboxes.connections import Connections
from pinfold.daemon.areas.sandboxes.drafts import Drafts
from pinfold.daemon.areas.sandboxes.driver import SandboxDriver
from pinfold.daemon.areas.sandboxes.live import LiveSandboxes
from pinfold.daemon.areas.sandboxes.service import Sandboxes, is_active
from pinfold.daemon.areas.sandboxes.snapshots import Snapshots
from pinfold.daemon.areas.secrets import routes as secret_routes
from pinfold.daemon.areas.sessions import access as session_access
from pinfold.daemon.areas.sessions import files as workspace_routes
from pinfold.daemon.areas.sessions import routes as session_routes
from pinfold.daemon.areas.sessions.drafts import Drafts as SessionDrafts
from pinfold.daemon.areas.sessions.driver import SessionDriver
from pinfold.daemon.areas.sessions.ending import record_end
from pinfold.daemon.areas.sessions.registry import LiveSessions
from pinfold.daemon.areas.sessions.transfers import Transfers
from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.areas.tenants import routes as tenant_routes
from pinfold.daemon.areas.webhooks import routes as webhook_routes
from pinfold.daemon.areas.webhooks.outbox import Outbox
from pinfold.daemon.areas.webhooks.sender import WebhookSender
from pinfold.daemon.areas.workers import routes as worker_routes
from pinfold.daemon.areas.workers.roster import Roster
from pinfold.daemon.config import Config
from pinfold.daemon.engine.drivers import Driver
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.jobs import Jobs
from pinfold.daemon.engine.policy import fleet_policy
from pinfold.daemon.http.app import HttpApp
from pinfold.daemon.http.openapi import ApiDocument
from pinfold.daemon.http.readers import Readers
from pinfold.daemon.http.routes import Route
from pinfold.daemon.http.storing import Storing
from pinfold.daemon.http.streams import EventStreams
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.buffers import Buffers
from pinfold.daemon.services.disk import DiskSpace
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.gateway.gateway import Gateway
from pinfold.daemon.services.gateway.usage import UsageRecorder
from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.images.logins import Logins
from pinfold.daemon.services.outbound import Outbound
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.retention import Retention
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.daemon.services.secrets import Secrets
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.tenants import Tenants
from pinfold.daemon.state import StateDir
from pinfold.daemon.workers.local import LocalWorker
from pinfold.daemon.workers.registry import Registry
from pinfold.isolation.files.removal import remove_all
from pinfold.isolation.files.space import DiskFloor
from pinfold.protocols.placement import LOCAL
from pinfold.protocols.worker.specs import Settings
from pinfold.store import audit
from pinfold.store.blobs import BlobFolder
from pinfold.store.store import Store

T = TypeVar("T")


def worker_settings(config: Config) -> Settings:
    scheduler, network = config.scheduler, config.network
    return Settings(
        scheduler.lease_seconds, scheduler.spare_sandboxes, network.upstream, network.guest_bundle
    )


class App:
    """Builds the parts, and keeps only what `serve.py` needs: the HTTP app, and how to start, reload and drain."""

    def __init__(
        self,
        config: Config,
        state: StateDir,
        store: Store,
        local: LocalWorker,
        epoch: int,
        tasks: Tasks,
        exits: AsyncExitStack,
        prepare_restart: Callable[[], Awaitable[Callable[[], object]]],
    ) -> None:
        #: Replaced by `reload`. Each part gets a function that reads its own section.
        self.config = config
        self._store = store
        self._tasks = tasks
        workers = Registry()
        workers.add(LOCAL, local, frozenset(), trusted=True)
        local.on_change = partial(workers.changed, LOCAL)

        def section(pick: Callable[[Config], T]) -> Callable[[], T]:
            return lambda: pick(self.config)

        budgets = section(lambda c: c.budgets)
        build_settings = section(lambda c: c.builds)
        egress = section(lambda c: c.egress)
        gate_settings = section(lambda c: c.gate)
        image_settings = section(lambda c: c.images)
        models = section(lambda c: c.models)
        policy = section(lambda c: fleet_policy(c, workers))
        quotas = section(lambda c: c.quotas)
        retention_settings = section(lambda c: c.retention)
        scheduler_settings = section(lambda c: c.scheduler)
        session_settings = section(lambda c: c.sessions)
        shape_table = section(lambda c: c.shape_table)
        tools = section(lambda c: c.tools)
        webhook_settings = section(lambda c: c.webhooks)

        # Services
        floor = DiskFloor(config.sandbox.min_free_mb)
        signer = state.signer()
        data_disk = DiskSpace(state.data, floor, config.sandbox.headroom)
        scratch_disk = DiskSpace(state.scratch, floor, config.sandbox.headroom)
        readiness = self._readiness = Readiness(data_disk, scratch_disk)
        blobs = Blobs(store, BlobFolder(state.blobs))
        events = EventLog(store)
        buffers = Buffers(state.temporary)
        tenants = Tenants(store, quotas, scheduler_settings, retention_settings)
        secrets = Secrets(store, state.secrets_key())
        outbound = Outbound(section(lambda c: c.network))
        blob_store = ImageBlobStore(state.images)
        programs = {"buildah": config.builds.buildah} if config.builds.buildah else {}
        images = Images(
            store,
            tenants,
            readiness,
            tasks,
            outbound,
            image_settings,
            blob_store,
            # The local worker checks each new image, even if it runs no guest. Other workers fetch what they run.
            local.client,
            data_disk,
            Logins(secrets),
            programs,
        )
        usage = UsageRecorder(store, outbound, models, tools, budgets)
        exits.push_async_callback(usage.aclose)
        gateway = Gateway(store, usage, retention_settings)
        schemas = SchemaValidator()
        exits.callback(schemas.close)
        retention = Retention(store, blobs, retention_settings)

        # The engine, and each kind of work
        live_sessions = LiveSessions(tasks)
        live_sandboxes = LiveSandboxes()
        builtin_checkers = Bundle(workers)
        dependencies = Dependencies(workers, gate_settings)
        drivers: list[Driver[Any]] = [
            CommandDriver(blobs, shape_table),
            CheckDriver(blobs, schemas, shape_table, builtin_checkers),
            FetchDriver(blobs, data_disk, tenants, events, outbound, build_settings, egress),
            CloneDriver(blobs, data_disk, tenants, events, outbound, build_settings, egress),
            BundleDriver(blobs, data_disk),
            BakeDriver(blobs, images, events, secrets, egress),
            ProbeDriver(),
            SandboxDriver(blobs, secrets, live_sandboxes, egress, partial(is_active, store)),
            InstallDriver(outbound, gate_settings),
            RoundDriver(blobs),
            SessionDriver(
                blobs, events, gateway, secrets, live_sessions, readiness, session_settings, egress
            ),
            ExerciseDriver(
                blobs, events, gateway, secrets, live_sessions, readiness, session_settings, egress
            ),
        ]
        engine = self._engine = Engine(
            store,
            events,
            blobs,
            tenants,
            images,
            workers,
            readiness,
            tasks,
            scheduler_settings,
            policy,
            drivers,
        )
        sandboxes = Sandboxes(store, engine, live_sandboxes, readiness, tasks, retention_settings)
        jobs = Jobs(store, events, tenants, engine, tasks)
        jobs.register(
            BuildWorkflow(store, blobs, images, readiness),
            ConformanceWorkflow(store, engine, jobs, images, shape_table),
            VerificationWorkflow(store, shape_table),
            GateWorkflow(store, engine, blobs, dependencies, gate_settings),
            HarnessConformanceWorkflow(store, events, signer, shape_table),
        )

        # Workers on other hosts
        network = None
        if config.fleet.cluster:
            from pinfold.daemon.areas.workers.network import Network

            network = Network(config.fleet, state, store, tasks, epoch)
        roster = self._roster = Roster(store, workers, engine, tasks, network, section(worker_settings))

        # Listeners
        metrics = Metrics(engine, workers)
        outbox = Outbox(
            store, WebhookSender(store, tasks, buffers, outbound, webhook_settings), retention_settings
        )
        tenants.change_listeners += [engine.set_share]
        workers.listeners += [sandboxes.worker_changed]
        engine.finish_listeners += [
            partial(record_end, events, live_sessions),
            sandboxes.run_finished,
            drop_copy,
            metrics.run_finished,
            outbox.run_finished,
        ]
        jobs.finish_listeners += [outbox.job_finished]

        # Routes
        event_streams = EventStreams(events, tenants)
        routes: list[Route] = []
        api_document = ApiDocument(routes)
        uploads = Uploads(blobs, tenants, readiness, quotas)
        packages = Packages(engine, jobs, blobs, images, tenants, schemas, shape_table)
        sessions = Sessions(store, events, engine, live_sessions)
        drafts = Drafts(blobs, images, secrets, shape_table, scheduler_settings, egress)
        pins_of_agent = partial(pins_for_session, store, models)
        session_drafts = SessionDrafts(store, blobs, secrets, pins_of_agent, shape_table)
        transfers = Transfers(state.temporary, scratch_disk)
        copies = Copies(engine, blobs, data_disk, live_sessions, transfers)
        tables = [
            admin_routes.routes(
                engine,
                tenants,
                readiness,
                tasks,
                metrics,
                api_document,
                state,
                blobs,
                lambda: local.info,
                roster.everyone,
                prepare_restart,
                signer.public_key,
                shape_table,
            ),
            gateway_routes.routes(gateway),
            agent_routes.routes(gateway, secrets, engine.scheduler, models, shape_table),
            build_routes.routes(
                engine,
                jobs,
                blobs,
                schemas,
                secrets,
                event_streams,
                outbound,
                build_settings,
                egress,
                shape_table,
            ),
            check_routes.routes(signer),
            console_routes.routes(),
            run_routes.routes(engine, blobs, images, uploads, event_streams),
            authoring.routes(jobs, images, tenants, packages),
            submitting.routes(jobs, blobs, uploads, signer, event_streams),
            gate_routes.routes(engine, jobs, blobs, images, event_streams, gate_settings),
            harness_routes.routes(jobs, images, schemas, engine.scheduler, models, shape_table),
            image_routes.routes(images, outbound, image_settings),
            session_routes.routes(engine, session_drafts, sessions, live_sessions, event_streams),
            session_access.routes(
                sessions,
                [
                    access.process_routes(session_access.reach, blobs, event_streams),
                    access.file_routes(session_access.reach, event_streams),
                    access.port_routes(session_access.reach, Connections(tasks)),
                ],
            ),
            workspace_routes.routes(engine, blobs, sessions, live_sessions, transfers),
            repository_routes.routes(engine, sessions, copies, outbound, build_settings, egress),
            sandbox_routes.routes(sandboxes, drafts, Snapshots(sandboxes, blobs, images)),
            access.process_routes(sandboxes.reach, blobs, event_streams),
            access.code_routes(sandboxes.reach),
            access.file_routes(sandboxes.reach, event_streams),
            access.port_routes(sandboxes.reach, Connections(tasks)),
            secret_routes.routes(secrets),
            tenant_routes.routes(tenants),
            webhook_routes.routes(webhook_settings),
            worker_routes.routes(roster),
        ]
        routes += [route for each in tables for route in each.table]
        storing, readers = Storing(data_disk, blobs, tasks), Readers(buffers, quotas)
        self.http = HttpApp(routes, store, storing, tenants, readers)
        access_keys, inside = AccessKeys(state.secrets_key()), Inside(sandboxes.reach, tenants)
        e2b_tables = [
            life.routes(sandboxes, drafts, access_keys, section(lambda c: c.e2b)),
            commands.routes(inside),
            filesystem.routes(inside),
            watching.routes(inside, tasks),
            interpreter.routes(inside),
        ]
        e2b_routes = [route for each in e2b_tables for route in each.table]
        self.e2b = E2bApp(e2b_routes, store, storing, tenants, readers, access_keys)

        # The life of the daemon
        sweeps: list[Callable[[], Awaitable[None]]] = [
            gateway.sweep,
            partial(sweep_caches, workers, build_settings),
            dependencies.sweep,
            builtin_checkers.sweep,
            images.collect,
            outbox.sweep,
            sandboxes.sweep,
        ]
        #: Files that the last daemon left. There may be very many, so this daemon serves while it deletes them.
        self._leftovers = [*state.temporary.iterdir(), *backup.snapshots(state)]
        #: These run in this order, before the first request.
        self._start_steps: list[Callable[[], Awaitable[object]]] = [
            partial(tenants.load, state.admin_token),
            retention.recover,
            outbox.resume,
            roster.start,
            engine.recover,
            jobs.resume,
        ]
        self._essential_tasks: dict[str, Callable[[], Awaitable[object]]] = {
            "lease renewal": engine.keep_leases,
            "image loader": images.loader.run,
            "sandbox expiry": sandboxes.expire,
            "retention": partial(retention.run, sweeps),
        }
        self._reload_hooks = [
            lambda: local.configure(worker_settings(self.config)),
            roster.reconfigure,
            engine.reconfigure,
        ]
        #: Each asks long-lived work to end. What is left after the drain time is lost.
        self._drain_hooks = [live_sessions.close_all, sandboxes.pause_all]

    async def start(self) -> None:
        for step in self._start_steps:
            await step()
        for name, task in self._essential_tasks.items():
            self._tasks.spawn_essential(name, task)
        self._tasks.spawn(remove_all, self._leftovers)

    def _use(self, config: Config) -> None:
        self.config = config
        for hook in self._reload_hooks:
            hook()

    def reload(self, config: Config, path: Path | None) -> None:
        """Apply a new config. If any part raises, all parts go back to the old one."""
        old = self.config
        try:
            self._use(config)
        except Exception:
            self._use(old)
            raise
        self._tasks.spawn(
            self._store.write, lambda db: audit.record(db, "daemon", "reload_config", str(path))
        )

    async def drain(self) -> None:
        self._readiness.draining = True
        for hook in self._drain_hooks:
            hook()
        await self._engine.drain(self.config.server.drain_seconds)
        await self._roster.farewell()

    async def hand_over(self) -> None:
        """Leave the running work for the next daemon to continue. This is called in place of `drain`."""
        await self._engine.hand_over()


@asynccontextmanager
async def open_app(
    config: Config,
    state: StateDir,
    store: Store,
    local: LocalWorker,
    epoch: int,
    on_essential_death: Callable[[], object],
    prepare_restart: Callable[[], Awaitable[Callable[[], object]]],
) -> AsyncIterator[App]:
    """Start the daemon's parts. On exit, cancel their tasks, which ends no guest, and then close them."""
    async with AsyncExitStack() as exits, trio.open_nursery() as nursery:
        app = App(
            config, state, store, local, epoch, Tasks(nursery, on_essential_death), exits, prepare_restart
        )
        await app.start()
        yield app
        nursery.cancel_scope.cancel()
