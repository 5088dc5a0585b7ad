"""One runner for each runtime digest: its provisioning, and its end. Nothing here knows of tenants.

    registered -> provisioning -> available
                       `-> provisioning_failed -> registered, when named anew or re-enqueued

`available` means that every blob is in the data folder and was once unpacked. The cache may be gone since,
and is then filled again on first use. Files go only while `lock` is held, and never while a row or a pin
names them.
"""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import trio

from pinfold.daemon.config.images import ImagesConfig
from pinfold.daemon.services.disk import DiskSpace
from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.daemon.services.images.provisioner import Origin, Progress, Provisioner, as_problems, may_pass
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols import backoff
from pinfold.protocols.api.images import ImageState
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.images import ImageDefaults
from pinfold.protocols.oci.manifests import Manifest
from pinfold.protocols.oci.references import parse_reference
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.interface import Worker
from pinfold.store import images
from pinfold.store.db import Db
from pinfold.store.store import Store

log = logging.getLogger(__name__)

#: A slower registry gives way to another tenant's, so that nobody can hold an image back by trickling it.
SLOW_BYTES_PER_SECOND = MB


def _failed(reason: str) -> Problem:
    return Problem(422, "provisioning_failed", reason)


@dataclass(slots=True)
class _Work:
    progress: Progress = field(default_factory=Progress)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    outcome: ImageDefaults | str = "The image was removed."
    #: The references that failed.
    tried: dict[str, Problem] = field(default_factory=dict)
    #: How many turns each tenant's references have had, and the tenant whose reference is in use.
    turns: Counter[str] = field(default_factory=Counter)
    tenant: str | None = None
    pause_seconds: float = 0

    def untried(self, db: Db, digest: str) -> dict[str, str]:
        return {source: who for source, who in images.sources(db, digest).items() if source not in self.tried}


class ImageLoader:
    def __init__(
        self,
        outbound: Outbound,
        config: Callable[[], ImagesConfig],
        store: Store,
        blob_store: ImageBlobStore,
        worker: Worker,
        disk: DiskSpace,
        on_failure: Callable[[], object],
    ) -> None:
        self._config = config
        self._on_failure = on_failure
        self._store = store
        self._blob_store = blob_store
        self._worker = worker
        self.provisioner = Provisioner(outbound, config, store, blob_store, worker, disk)
        self.lock = trio.Lock()
        self.loaded: dict[str, ImageDefaults] = {}
        self._work: dict[str, _Work] = {}
        self._pins: Counter[str] = Counter()
        self._orphans = blob_store.orphans()
        self._started, self._to_start = trio.open_memory_channel[tuple[str, _Work]](math.inf)

    @contextlib.asynccontextmanager
    async def pinned(self, digests: Iterable[str]) -> AsyncIterator[None]:
        """Keep these files, whether or not a row names them yet."""
        pins = Counter(digests)
        async with self.lock:
            self._pins += pins
        try:
            yield
        finally:
            self._pins -= pins

    def progress(self, digest: str) -> Progress | None:
        return work.progress if (work := self._work.get(digest)) else None

    def start(self, digest: str) -> None:
        if digest not in self.loaded and digest not in self._work:
            self._work[digest] = work = _Work()
            self._started.send_nowait((digest, work))

    async def idle(self, digest: str) -> None:
        while work := self._work.get(digest):
            await work.done.wait()

    async def ready(self, digest: str) -> ImageDefaults:
        if image := self.loaded.get(digest):
            return image
        self.start(digest)
        work = self._work[digest]
        await work.done.wait()
        if isinstance(work.outcome, str):
            raise _failed(work.outcome)
        return work.outcome

    async def fetched(self, digest: str) -> None:
        """Wait only for the packed layers. The image may still fail as they are unpacked."""
        self.start(digest)
        if work := self._work.get(digest):
            await work.progress.fetched.wait()
            if work.done.is_set() and isinstance(work.outcome, str):
                raise _failed(work.outcome)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._delete, self._orphans)
            for digest in await self._store.read(images.unsettled):
                self.start(digest)
            async for digest, work in self._to_start:
                nursery.start_soon(self._attend, digest, work)

    def _finish(self, digest: str, work: _Work, outcome: ImageDefaults | str) -> None:
        """Record the outcome. Call this as the last state is committed, so that the next change starts new work."""
        if self._work.get(digest) is work:
            del self._work[digest]
            if isinstance(outcome, ImageDefaults):
                self.loaded[digest] = outcome
            work.outcome = outcome
            work.done.set()
            work.progress.fetched.set()

    async def _attend(self, digest: str, work: _Work) -> None:
        with work.scope:
            try:
                await self._settle(digest, work)
            except Exception as error:
                reason = (
                    error.detail if isinstance(error, Problem) else "The daemon failed; its log says why."
                )
                log.exception("could not provision %s", digest)

                def fail(db: Db) -> None:
                    images.fail(db, digest, reason, transient=True)
                    db.on_commit(lambda: self._finish(digest, work, reason))

                await self._store.write_with_retry(fail)

    async def _settle(self, digest: str, work: _Work) -> None:
        tried = work.tried

        def next_source(db: Db) -> str | None:
            """Pick the next reference to try.

            Each gets a turn, since anyone may name a digest at a registry that lacks it.
            """
            row = images.state(db, digest)
            if row and row["state"] == ImageState.AVAILABLE:
                return ""
            if row and row["state"] != ImageState.PROVISIONING_FAILED:
                images.begin(db, digest)
                if untried := work.untried(db, digest):
                    source, work.tenant = min(untried.items(), key=lambda item: work.turns[item[1]])
                    work.turns[work.tenant] += 1
                    return source
                # Several tenants may read the reason, so with several references it names none.
                reasons = [problem.detail for problem in tried.values()]
                reason = reasons[0] if len(set(reasons)) == 1 else "No registry gave a usable copy of it."
                images.fail(db, digest, reason, transient=any(p.status >= 500 for p in tried.values()))
                db.on_commit(self._on_failure)
            else:
                reason = row["state_reason"] if row else "The image was removed."
            db.on_commit(lambda: self._finish(digest, work, reason))
            return None

        while (source := await self._store.write_with_retry(next_source)) is not None:
            began = trio.current_time()
            try:
                with as_problems():
                    manifest = await in_thread(self._blob_store.manifest, digest)
            except Problem as problem:
                if await self._wait_out(digest, problem, work, began):
                    continue
                raise
            async with self.pinned([digest, *manifest.blobs]):
                if await self._try(digest, manifest, source, work):
                    return
            if source in tried and await self._wait_out(digest, tried[source], work, began):
                del tried[source]
            elif not source:  # Only the cache could not be filled. The next use tries again.
                return self._finish(digest, work, tried[source].detail)

    async def _wait_out(self, digest: str, problem: Problem, work: _Work, began: float) -> bool:
        """Wait out a fault of the host, which must not fail the runs that need the image.

        Return whether to try again.
        """
        if not may_pass(problem):
            return False
        work.progress.setback = problem.detail
        work.pause_seconds = backoff.next_pause(work.pause_seconds, trio.current_time() - began)
        # The run that named the image may not be committed yet.
        await trio.sleep(backoff.FIRST_SECONDS)
        if awaited := await self._store.read(lambda db: images.has_runs(db, digest)):
            await trio.sleep(work.pause_seconds - backoff.FIRST_SECONDS)
        return awaited

    async def _give_way(self, digest: str, work: _Work, turn: trio.CancelScope) -> None:
        """End a slow turn if other tenants have references to try. Turns double, so a slow registry still finishes."""
        assert work.tenant is not None
        seconds = self._config().stall_seconds * 2 ** (work.turns[work.tenant] - 1)
        while True:
            before = work.progress.view().downloaded_bytes
            await trio.sleep(seconds)
            rivals = set((await self._store.read(lambda db: work.untried(db, digest))).values()) - {
                work.tenant
            }
            slow = work.progress.view().downloaded_bytes - before < SLOW_BYTES_PER_SECOND * seconds
            if rivals and slow and not work.progress.fetched.is_set():
                turn.cancel()

    async def _try(self, digest: str, manifest: Manifest, source: str, work: _Work) -> bool:
        origin, done = Origin(parse_reference(source)) if source else None, None
        async with trio.open_nursery() as turn:
            if source:
                turn.start_soon(self._give_way, digest, work, turn.cancel_scope)
            try:
                done = await self.provisioner.provision(
                    digest, manifest, origin, work.progress, new=bool(source)
                )
            except Problem as problem:
                work.tried[source] = problem
            turn.cancel_scope.cancel()
        if done is None:
            return False
        if source:
            await self._store.write_with_retry(lambda db: images.succeed(db, digest, done.sizes))
        self._finish(digest, work, done.image)
        return True

    async def _delete(self, paths: list[Path]) -> None:
        for path in paths:
            try:
                await in_thread(path.unlink, True, abandon_on_cancel=True)
            except OSError as error:
                log.warning("could not delete %s: %s", path, error)

    async def collect(self) -> None:
        """Delete what nothing needs."""
        async with self.lock:
            with trio.CancelScope(shield=True):
                for digest in (removed := await self._store.write(images.collect)):
                    if work := self._work.get(digest):
                        work.scope.cancel()
                        self._finish(digest, work, work.outcome)
                    self.loaded.pop(digest, None)
            # Read the pins first: during the read below, an arriving image may commit its rows unseen and drop its
            # pins.
            wanted = set(self._pins)
            wanted |= await self._store.read(images.files)
            await self._worker.prune_images(list(removed), list(wanted))
            hidden = await in_thread(self._blob_store.move_to_trash, wanted)
        with trio.CancelScope(shield=True):
            await self._delete(hidden)
