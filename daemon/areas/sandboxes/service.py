"""The life of kept sandboxes: made, used, paused, resumed and ended.

An active sandbox has one unfinished run. To stop it, the reason is stored and that run is cancelled, so a stop that
was acknowledged outlasts a restart. The transaction that finishes the run settles the sandbox's state.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import trio

from pinfold.daemon.areas.sandboxes import reasons
from pinfold.daemon.areas.sandboxes.driver import SAVED, SandboxDriver
from pinfold.daemon.areas.sandboxes.live import LiveSandbox, LiveSandboxes
from pinfold.daemon.areas.sandboxes.reasons import Reason
from pinfold.daemon.areas.sandboxes.specs import KeptSpec, StretchSpec
from pinfold.daemon.config.host import RetentionSettings
from pinfold.daemon.engine.admission import Admission
from pinfold.daemon.engine.drivers import NewRun
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.retention import cutoff
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.workers.registry import Member
from pinfold.protocols.api.runs import Failure, Resources
from pinfold.protocols.api.sandboxes import Action, Sandbox, SandboxChange, SandboxState
from pinfold.protocols.ids import new_id
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import timestamp
from pinfold.protocols.people import is_limited
from pinfold.protocols.problems import Problem
from pinfold.store import blobs, holds, runs, sandboxes
from pinfold.store.blobs import Blob
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord
from pinfold.store.sandboxes import SandboxRecord, State
from pinfold.store.store import Store

#: A call waits this long for a sandbox that is queued, or is being paused from idleness.
START_SECONDS = 120
#: With less, a sandbox could pause before the call that resumed it, and the watch on a busy one would spin.
MIN_IDLE_SECONDS = 1
#: A sandbox that has been idle this long leaves a worker that is draining.
MOVE_SECONDS = 5
SWEEP_BATCH = 20

#: Makes a request's write: `Call.commit`, or the store's own `write`.
Commit = Callable[[Callable[[Db], Sandbox]], Awaitable[Sandbox]]


class Draft(NamedTuple):
    """A sandbox that may be stored."""

    spec: KeptSpec
    labels: dict[str, str]
    idle_seconds: float
    timeout_seconds: float | None
    inputs: Sequence[Blob]


def _after(seconds: float | None) -> str | None:
    return None if seconds is None else timestamp(datetime.now(UTC) + timedelta(seconds=seconds))


def spec_of(record: SandboxRecord) -> KeptSpec:
    return KeptSpec.model_validate_json(record.spec)


async def is_active(store: Store, sandbox_id: str) -> bool:
    return await store.read(lambda db: sandboxes.is_active(db, sandbox_id))


class Sandboxes:
    def __init__(
        self,
        store: Store,
        engine: Engine,
        live: LiveSandboxes,
        readiness: Readiness,
        tasks: Tasks,
        retention: Callable[[], RetentionSettings],
    ) -> None:
        self._store = store
        self._engine = engine
        self._live = live.by_id
        self._changes = live.changes
        self._readiness = readiness
        self._tasks = tasks
        self._retention = retention
        self._until_expiry = trio.CancelScope()
        self._resuming = ByKey[str, trio.Lock](trio.Lock)
        live.listeners.append(
            lambda started: tasks.spawn(self._watch_idleness, started, tenant=started.tenant)
        )

    # Reading

    async def record(self, tenant: str, sandbox_id: str) -> SandboxRecord:
        return await self._store.read(lambda db: sandboxes.get(db, tenant, sandbox_id))

    def view(self, record: SandboxRecord) -> Sandbox:
        spec, active = spec_of(record), record.state is State.ACTIVE
        wait = self._engine.waiting_for_files(record.run) if active else None
        running = SandboxState.RUNNING if record.id in self._live and not wait else SandboxState.QUEUED
        shape = spec.shape
        return Sandbox(
            id=record.id,
            state=running if active else SandboxState(record.state),
            reason=None if active else Failure(code=record.reason or "", detail=record.detail or ""),
            waiting_for=wait,
            image=spec.image,
            runtime_digest=spec.runner,
            resources=Resources(
                vcpu=shape.vcpu, memory_mb=shape.memory_mb, disk_mb=shape.disk_mb, pids=shape.pids
            ),
            user=spec.user,
            labels=record.labels,
            opened_by=record.opened_by,
            secrets=spec.secrets,
            idle_seconds=record.idle_seconds,
            on_idle=spec.on_idle,
            on_timeout=spec.on_timeout,
            run=record.run,
            saved_bytes=record.saved_bytes,
            created_at=record.created_at,
            expires_at=record.expires_at,
        )

    async def show(self, tenant: str, sandbox_id: str, wait: float = 0) -> Sandbox:
        """Get a sandbox. Wait up to `wait` seconds while it is queued, or is being stopped."""
        deadline = trio.current_time() + wait
        while True:
            with self._changes.on(sandbox_id) as change:
                record = await self.record(tenant, sandbox_id)
                is_running = sandbox_id in self._live and not self._is_stopping(record)
                settled = record.state is not State.ACTIVE or is_running
                if settled or trio.current_time() >= deadline:
                    break
                await change.wait(deadline - trio.current_time())
        if (view := self.view(record)).state is not SandboxState.QUEUED:
            return view
        run = await self._store.read(lambda db: runs.get(db, tenant, record.run, spec=False))
        return view.model_copy(update={"waiting_for": self._engine.waiting_for(run)})

    def _is_stopping(self, record: SandboxRecord) -> bool:
        """Whether a sandbox is being stopped. Either its row or the running sandbox may be the first to know."""
        live = self._live.get(record.id)
        return record.state is State.ACTIVE and bool(record.reason or (live and live.stopping))

    async def reach(self, tenant: str, sandbox_id: str) -> LiveSandbox:
        """Return a running sandbox, resuming one that paused by itself. Enter `in_use` before the next checkpoint."""
        deadline = trio.current_time() + START_SECONDS
        if is_limited():
            await self.record(tenant, sandbox_id)
        for is_last in (False, True):
            if live := self._ready(tenant, sandbox_id):
                return live
            view = await self.show(tenant, sandbox_id, deadline - trio.current_time())
            if (
                not is_last
                and view.reason
                and view.state is SandboxState.PAUSED
                and view.reason.code in reasons.UNASKED
            ):
                await self.resume(tenant, sandbox_id, self._store.write, asked=False)
        if live := self._ready(tenant, sandbox_id):
            return live
        raise reasons.not_running(view)

    def _ready(self, tenant: str, sandbox_id: str) -> LiveSandbox | None:
        live = self._live.get(sandbox_id)
        if live is None or live.tenant != tenant or live.stopping:
            return None
        live.used_at = trio.current_time()
        return live

    # Starting

    async def create(self, tenant: str, draft: Draft, commit: Commit) -> Sandbox:
        sandbox_id = new_id("sbx")
        admission = await self._admit(tenant, StretchSpec(sandbox=sandbox_id, kept=draft.spec), draft.labels)
        spec = draft.spec.model_copy(update={"runner": admission.run.runner})

        def add(db: Db) -> Sandbox:
            for blob in draft.inputs:
                blobs.refer(db, tenant, blob, sandbox_id)
            holds.hold(db, tenant, sandbox_id, spec.runner)
            record = SandboxRecord(
                *(sandbox_id, tenant, admission.run.id, spec.model_dump_json()),
                *(draft.labels, draft.idle_seconds, db.now, db.now),
                expires_at=_after(draft.timeout_seconds),
            )
            record = sandboxes.add(db, record)
            self._engine.add(db, admission)
            db.on_commit(self._look_at_expiry)
            return self.view(record)

        with self._engine.reserve_or_lease(admission):
            return await commit(add)

    async def _admit(self, tenant: str, stretch: StretchSpec, labels: dict[str, str]) -> Admission:
        kept = stretch.kept
        new = NewRun(SandboxDriver, stretch, kept.image, kept.shape, pool=kept.pool, labels=labels)
        return await self._engine.admit(
            tenant, replace(new, step=stretch.sandbox, runner=kept.runner or None)
        )

    async def resume(self, tenant: str, sandbox_id: str, commit: Commit, *, asked: bool = True) -> Sandbox:
        """Resume a sandbox. An active one stays as it is, once any pause that has begun is over.

        If `asked` is false, this undoes only a pause that nobody asked for.
        """
        async with self._resuming[sandbox_id]:
            record = await self.record(tenant, sandbox_id)
            if record.state is State.ACTIVE and self._engine.waiting_for_files(record.run):
                raise reasons.not_running(self.view(record))
            if self._is_stopping(record):
                await self.show(tenant, sandbox_id, math.inf)
                record = await self.record(tenant, sandbox_id)
            if record.state is State.ACTIVE:
                return self.view(record)
            if record.state is State.ENDED:
                raise reasons.not_running(self.view(record))
            stretch = StretchSpec(sandbox=sandbox_id, kept=spec_of(record), saved=record.saved)
            admission = await self._admit(tenant, stretch, record.labels)

            def start(db: Db) -> Sandbox:
                now = sandboxes.get(db, tenant, sandbox_id)
                if now.state is not State.PAUSED or not (asked or now.reason in reasons.UNASKED):
                    raise reasons.not_running(self.view(now))
                run = self._engine.add(db, admission)
                return self.view(
                    sandboxes.change(db, now, state=State.ACTIVE, run=run.id, reason=None, detail=None)
                )

            with self._engine.reserve_or_lease(admission):
                return await commit(start)

    # Changing and stopping. These are inside the caller's transaction.

    def change(self, db: Db, tenant: str, sandbox_id: str, wanted: SandboxChange) -> Sandbox:
        if (record := sandboxes.get(db, tenant, sandbox_id)).state is State.ENDED:
            raise reasons.not_running(self.view(record))
        columns: dict[str, object] = {
            "idle_seconds": wanted.idle_seconds,
            "expires_at": _after(wanted.timeout_seconds),
        }
        given = {name.replace("timeout_seconds", "expires_at") for name in wanted.model_fields_set}
        db.on_commit(self._look_at_expiry)
        db.on_commit(lambda: (live := self._live.get(sandbox_id)) and live.resting.cancel())
        return self.view(sandboxes.change(db, record, **{name: columns[name] for name in given}))

    def stop(self, db: Db, tenant: str, sandbox_id: str, action: Action, reason: Reason) -> Sandbox:
        """Pause or remove a sandbox.

        Pausing a paused one changes only the reason, and removing an ended one, nothing.
        """
        record = sandboxes.get(db, tenant, sandbox_id)
        if record.state is State.ENDED:
            if action == "pause":
                raise reasons.not_running(self.view(record))
            return self.view(record)
        if record.state is State.ACTIVE:
            db.on_commit(partial(self._stop_calls, sandbox_id))
            stop_run = self._engine.discard if action == "remove" else self._engine.cancel
            stop_run(db, tenant, record.run)
        if action == "remove":
            return self.view(self._end(db, record, reason))
        return self.view(sandboxes.change(db, record, reason=reason.code, detail=reason.detail))

    def _stop_calls(self, sandbox_id: str) -> None:
        if live := self._live.get(sandbox_id):
            live.stop_calls()

    def _end(self, db: Db, record: SandboxRecord, reason: Reason) -> SandboxRecord:
        blobs.drop(db, record.tenant, record.id)
        holds.let_go(db, record.tenant, record.id)
        db.on_commit(partial(self._changes.wake, record.id, None))
        gone = {"saved": None, "saved_bytes": 0, "expires_at": None}
        return sandboxes.change(
            db, record, state=State.ENDED, reason=reason.code, detail=reason.detail, **gone
        )

    def run_finished(self, db: Db, run: RunRecord) -> None:
        if run.kind is not Kind.SANDBOX or run.step is None:
            return
        assert run.report is not None
        record, digest = sandboxes.get(db, run.tenant, run.step), (run.report.data or {}).get(SAVED)
        saved = blobs.find(db, run.tenant, digest) if digest else None
        if record.state is State.ACTIVE:
            asked = Reason(record.reason, record.detail or "") if record.reason else None
            reason = reasons.after(run.report.exit, asked, saved=bool(saved), served=record.id in self._live)
            if saved:
                blobs.drop(db, run.tenant, record.id)
                blobs.refer(db, run.tenant, saved, record.id)
                record = sandboxes.change(db, record, saved=saved.digest, saved_bytes=saved.size)
            if record.saved or reason is asked:
                sandboxes.change(db, record, state=State.PAUSED, reason=reason.code, detail=reason.detail)
                if reason == reasons.MOVED:
                    db.on_commit(
                        partial(self._tasks.spawn, self._move, run.tenant, record.id, tenant=run.tenant)
                    )
            else:
                self._end(db, record, reason)
        blobs.drop(db, run.tenant, run.id)
        db.on_commit(partial(self._live.pop, record.id, None))
        db.on_commit(partial(self._changes.wake, record.id, None))

    # By the clock

    async def _watch_idleness(self, live: LiveSandbox) -> None:
        while not live.stopping:
            with trio.CancelScope() as live.resting:
                if self._readiness.draining:
                    return self._stop_by_itself(live, "pause", reasons.STOPPED)
                record = await self.record(live.tenant, live.id)
                seconds, attempt = (
                    max(record.idle_seconds, MIN_IDLE_SECONDS),
                    self._engine.attempts.get(record.run),
                )
                moves = attempt is not None and attempt.worker.draining and seconds > MOVE_SECONDS
                while (left := (MOVE_SECONDS if moves else seconds) - live.idle_seconds) > 0:
                    await trio.sleep(left)
                if moves:
                    return self._stop_by_itself(live, "pause", reasons.MOVED)
                return self._stop_by_itself(live, spec_of(record).on_idle, reasons.IDLE)

    def worker_changed(self, worker: Member) -> None:
        """Look at idle sandboxes again, since the worker may have begun or stopped draining."""
        for attempt in self._engine.attempts.values():
            if attempt.worker is worker and attempt.lease.ticket.kind is Kind.SANDBOX:
                return self._look_at_idleness()

    async def _move(self, tenant: str, sandbox_id: str) -> None:
        # Its owner may have stopped it meanwhile. If the daemon takes no work now, the next call resumes it.
        with suppress(Problem):
            await self.resume(tenant, sandbox_id, self._store.write, asked=False)

    def _stop_by_itself(self, live: LiveSandbox, action: Action, reason: Reason) -> None:
        def stop(db: Db) -> None:
            record = sandboxes.get(db, live.tenant, live.id)
            if record.state is State.ACTIVE and record.reason is None:
                self.stop(db, live.tenant, live.id, action, reason)

        live.stop_calls()
        self._tasks.spawn(self._store.write_with_retry, stop)

    def pause_all(self) -> None:
        """Have every sandbox pause, because the daemon is stopping."""
        self._look_at_idleness()

    def _look_at_idleness(self) -> None:
        for live in self._live.values():
            live.resting.cancel()

    def _look_at_expiry(self) -> None:
        self._until_expiry.cancel()

    async def expire(self) -> None:
        """Stop each sandbox when it expires. This runs until cancelled."""

        def stop(db: Db) -> None:
            record = sandboxes.next_to_expire(db)
            if record and record.expires_at and record.expires_at <= timestamp(datetime.now(UTC)):
                sandboxes.change(db, record, expires_at=None)
                self.stop(db, record.tenant, record.id, spec_of(record).on_timeout, reasons.EXPIRED)

        while True:
            with trio.CancelScope() as self._until_expiry:
                record = await self._store.read(sandboxes.next_to_expire)
                if record is None or record.expires_at is None:
                    await trio.sleep_forever()
                elif (
                    left := (datetime.fromisoformat(record.expires_at) - datetime.now(UTC)).total_seconds()
                ) > 0:
                    await trio.sleep(left)
            if not self._until_expiry.cancel_called:
                await self._store.write_with_retry(stop)

    async def sweep(self) -> None:
        before = cutoff(self._retention().days)

        def some(db: Db) -> bool:
            paused = sandboxes.unchanged_since(db, State.PAUSED, before, SWEEP_BATCH)
            ended = sandboxes.unchanged_since(db, State.ENDED, before, SWEEP_BATCH)
            for record in paused:
                self._end(db, record, reasons.RETENTION)
            for record in ended:
                sandboxes.delete(db, record)
            return SWEEP_BATCH in (len(paused), len(ended))

        while await self._store.write(some):
            pass
