"""The `Worker` itself: the sandboxes that the daemon has leased, by the daemon's ids.

A lease runs out on the worker's own clock. Its guest is then ended, and its id is remembered as lost until the
daemon destroys it. So an id that this worker does not know has never run anything here.
"""

import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import trio
from msgspec import structs

from pinfold.isolation.files.faults import file_faults
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux.bootstrap import HostEnvironment
from pinfold.isolation.linux.rootfs import RootfsCache
from pinfold.isolation.runtimes.runtime import find_runtime
from pinfold.isolation.sharing.locks import QuickLock
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.cache import FolderCache
from pinfold.isolation.worker.container import Containers
from pinfold.isolation.worker.files import Storage
from pinfold.isolation.worker.images import Images
from pinfold.isolation.worker.logs import LogBuffer
from pinfold.isolation.worker.pool import Pool
from pinfold.isolation.worker.records import read_records
from pinfold.isolation.worker.sandbox import LiveSandbox, RecoveredSandbox
from pinfold.protocols.endings import Ending
from pinfold.protocols.ids import new_id
from pinfold.protocols.proxies import Proxy
from pinfold.protocols.worker.errors import BadImage, HostFault, HostUnavailable, SandboxLost, StartError
from pinfold.protocols.worker.facts import LogRecord, SandboxStatus, Statistics, TreeSize, WorkerInfo
from pinfold.protocols.worker.needs import Needs
from pinfold.protocols.worker.specs import CacheKey, CacheLimits, SandboxSpec, Settings, StoredBlob

log = logging.getLogger(__name__)

SWEEP_SECONDS = 30
_EXPIRED = "The lease expired: the daemon did not renew it in time."
_DIED = "The worker stopped while the run was in progress."

#: The earliest that the daemon may have made the present call, on trio's clock. A lease counts from then.
asked_at = ContextVar[float | None]("asked_at", default=None)


@dataclass(slots=True)
class _Lease:
    deadline: float
    #: None while it is being created, and once it is lost with nothing to keep.
    box: LiveSandbox | RecoveredSandbox | None = None
    creating: QuickLock = field(default_factory=QuickLock)
    lost: str | None = None
    image: str = ""
    #: Holds the blobs that its guest may yet need.
    blobs: ExitStack = field(default_factory=ExitStack)


class Worker:
    def __init__(
        self,
        containers: Containers,
        storage: Storage,
        logs: LogBuffer,
        stamp: str,
        nursery: trio.Nursery,
        max_layer_bytes: int | None,
        own_proxy: Proxy | None,
    ) -> None:
        host = containers.host
        self._info = WorkerInfo(
            new_id("wrk"), stamp, host.vcpu, host.memory_mb, host.rootless, host.cgroup_version
        )
        self._cache = containers.cache
        self._blobs = storage.blobs
        self._logs = logs
        self._nursery = nursery
        #: This host's own outbound proxy, which takes the place of the daemon's.
        self._own_proxy = own_proxy
        self.settings = Settings()
        self._pool = Pool(containers, storage, nursery, lambda: self.settings)
        self._images = Images(host.cache_dir / "layers", storage.blobs, storage.floor, nursery)
        self._leases = {
            record.sandbox_id: _Lease(0, RecoveredSandbox(record, storage), lost=_DIED)
            for record in read_records(host.sandboxes)
        }
        self._until_expiry = trio.CancelScope()
        nursery.start_soon(self._expire_leases)
        nursery.start_soon(self._tidy)
        if max_layer_bytes is not None:
            nursery.start_soon(self._bound_layers, max_layer_bytes)

    @property
    def has_guests(self) -> bool:
        """Whether anything would be lost if the worker stopped now."""
        return any(lease.lost is None for lease in self._leases.values())

    async def info(self) -> WorkerInfo:
        return self._info

    async def statistics(self) -> Statistics:
        return self._pool.statistics()

    async def configure(self, settings: Settings) -> None:
        self.settings = structs.replace(settings, proxy=self._own_proxy or settings.proxy)
        self._pool.keep_spares(settings.spares)

    async def logs(self) -> list[LogRecord]:
        return await self._logs.take()

    # Sandboxes

    async def create(self, sandbox_id: str, spec: SandboxSpec) -> LiveSandbox | RecoveredSandbox:
        # The daemon may have given up, and destroyed it, before this call began.
        await trio.lowlevel.checkpoint_if_cancelled()
        lease = self._leases.setdefault(sandbox_id, _Lease(math.inf, image=spec.image))
        if lease.deadline == math.inf:
            self._extend(lease)
        try:
            async with lease.creating:
                if lease.box is None and lease.lost is None:
                    box = await self._take(spec)
                    if self._leases.get(sandbox_id) is lease and lease.lost is None:
                        box.id, lease.box = sandbox_id, box
                    else:
                        self._pool.discard(box)
        finally:
            # A repeat of this call may be at work on it.
            is_unmade = lease.box is None and lease.lost is None and not lease.creating.locked()
            if is_unmade and self._leases.get(sandbox_id) is lease:
                del self._leases[sandbox_id]
        if lease.box is None:
            raise SandboxLost(lease.lost or "The sandbox was destroyed.")
        return lease.box

    async def _take(self, spec: SandboxSpec) -> LiveSandbox:
        try:
            image = await self._images.load(spec.image)
        except HostUnavailable:
            raise
        except (BadImage, HostFault) as error:
            raise StartError(f"The image could not be prepared: {error}.") from error
        saved = [StoredBlob(spec.saved_root)] if spec.saved_root else []
        with self._blobs.holding(saved):
            await self._blobs.fetch(saved)
            return await self._pool.take(spec, image)

    @asynccontextmanager
    async def fetched(self, sandbox_id: str, needs: Needs) -> AsyncIterator[None]:
        """The blobs of a call on a sandbox can be opened within the block, and after it if they are lasting."""
        self.find(sandbox_id)
        if needs.lasting:
            self._leases[sandbox_id].blobs.enter_context(self._blobs.holding(needs.blobs))
        with self._blobs.holding(needs.blobs):
            await self._blobs.fetch(needs.blobs)
            yield

    def find(self, sandbox_id: str) -> LiveSandbox | RecoveredSandbox:
        lease = self._leases.get(sandbox_id)
        if lease is None or lease.box is None:
            raise SandboxLost((lease and lease.lost) or "The sandbox has been removed.")
        return lease.box

    async def attach(self, sandbox_id: str) -> LiveSandbox | RecoveredSandbox | None:
        return lease.box if (lease := self._leases.get(sandbox_id)) else None

    def forget_daemon(self) -> None:
        """Drop what only the daemon that has gone could have used."""
        for lease in self._leases.values():
            if lease.box:
                lease.box.discard_uploads()

    def _extend(self, lease: _Lease) -> None:
        since = asked_at.get()
        lease.deadline = (trio.current_time() if since is None else since) + self.settings.lease_seconds
        self._until_expiry.deadline = min(self._until_expiry.deadline, lease.deadline)

    async def renew(self, sandbox_ids: Sequence[str]) -> list[SandboxStatus]:
        self._expire()
        for sandbox_id in sandbox_ids:
            if lease := self._leases.get(sandbox_id):
                self._extend(lease)
        return [SandboxStatus(sandbox_id, lease.lost) for sandbox_id, lease in self._leases.items()]

    def _expire(self) -> None:
        for lease in self._leases.values():
            if lease.lost is None and lease.deadline <= trio.current_time():
                lease.lost = _EXPIRED
                if isinstance(box := lease.box, LiveSandbox):
                    box.stop(Ending.LOST, _EXPIRED)
                    if not box.record:
                        self._pool.discard(box)
                        lease.box = None

    async def _expire_leases(self) -> None:
        while True:
            deadlines = (lease.deadline for lease in self._leases.values() if lease.lost is None)
            with trio.CancelScope(deadline=min(deadlines, default=math.inf)) as self._until_expiry:
                await trio.sleep_forever()
            self._expire()

    def destroy(self, sandbox_id: str) -> None:
        if (lease := self._leases.pop(sandbox_id, None)) is None:
            return
        lease.blobs.close()
        if (box := lease.box) is None:
            return
        if box.record:
            box.record.unlink(missing_ok=True)
        if isinstance(box, LiveSandbox):
            box.record = None
            self._pool.discard(box)
        else:
            self._nursery.start_soon(self._remove_recovered, box)

    async def _remove_recovered(self, box: RecoveredSandbox) -> None:
        try:
            with trio.CancelScope(shield=True):
                await box.close()
                await self._pool.remove_traces(box.name)
        except OSError as error:
            log.warning("could not remove %s, so the sweep will try again: %s", box.name, error)

    async def _tidy(self) -> None:
        """The first sweep removes what an earlier worker left, while this one is serving already."""
        expected = True
        while True:
            self._pool.drop_idle_spares()
            boxes = [lease.box for lease in self._leases.values()]
            try:
                strays = await self._pool.sweep([box.name for box in boxes if box])
                if strays and not expected:
                    log.warning("removed what was left of sandboxes %s", ", ".join(strays))
                await trio.to_thread.run_sync(self._cache.remove_orphans, abandon_on_cancel=True)
                await self._images.sync()
            except OSError as error:
                log.warning("a sweep failed: %s", error)
            expected = False
            await trio.sleep(SWEEP_SECONDS)

    # Images

    async def unpack_layer(self, digest: str, limit: TreeSize) -> TreeSize:
        return await self._images.unpack(digest, limit)

    async def unpack_progress(self, digest: str) -> int:
        return self._images.progress(digest)

    async def load_image(self, digest: str) -> None:
        await self._images.load(digest)

    async def prune_images(self, removed: Sequence[str], wanted_blobs: Sequence[str]) -> None:
        for digest in removed:
            await self._pool.forget(digest)
        await self._images.prune(set(wanted_blobs))

    async def _bound_layers(self, max_bytes: int) -> None:
        """Keep the layers within `max_bytes`. The daemon does not tell a worker on another host what to keep."""
        while True:
            try:
                await self._images.trim(
                    max_bytes, lambda: {lease.image for lease in self._leases.values()}, self._pool.forget
                )
            except (OSError, HostFault) as error:
                log.warning("the layers could not be trimmed: %s", error)
            with trio.move_on_after(SWEEP_SECONDS):
                await self._images.grown.wait()

    # The cache

    async def has_cache(self, key: CacheKey) -> bool:
        with file_faults():
            return self._cache.has(key)

    async def fill_cache(self, key: CacheKey, archive: bytes) -> None:
        with file_faults():
            await trio.to_thread.run_sync(self._cache.fill, key, archive)

    async def trim_cache(self, group: str, limits: CacheLimits) -> None:
        with file_faults():
            await trio.to_thread.run_sync(self._cache.trim, group, limits)


@asynccontextmanager
async def open_worker(
    host: HostEnvironment,
    runtime: str,
    blobs: LocalBlobs,
    floor: DiskFloor,
    stamp: str = "",
    *,
    max_layer_bytes: int | None = None,
    own_proxy: Proxy | None = None,
) -> AsyncIterator[Worker]:
    """Start a worker, or raise UnsupportedHost. On exit every guest is killed, and its files go unless too many."""
    cache = FolderCache(host.cache_dir / "folders")
    cache.adopt_released(host.cache_dir)
    containers = Containers(host, find_runtime(runtime), RootfsCache(host.mount_dir), cache, blobs)
    try:
        host.cgroup.create()
        with LogBuffer().collecting() as logs:
            async with trio.open_nursery() as nursery:
                try:
                    storage = Storage(blobs, host.scratch_dir, floor)
                    yield Worker(containers, storage, logs, stamp, nursery, max_layer_bytes, own_proxy)
                finally:
                    containers.patience.run_out()
                nursery.cancel_scope.cancel()
    finally:
        containers.runtime.close()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(containers.roots.drop, lambda key: True)
            await trio.to_thread.run_sync(host.cgroup.remove)
