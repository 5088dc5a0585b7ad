"""Every container of the worker's, spares included. Each has one task here, which creates and removes it.

A sandbox is a spare until `take` hands it out, and is never handed out twice. A spare has run nothing but the
init, and was made from the very spec that it is given for.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.linux.image import Image
from pinfold.isolation.worker.container import Container, Containers
from pinfold.isolation.worker.files import Storage
from pinfold.isolation.worker.sandbox import LiveSandbox
from pinfold.protocols.endings import Ending
from pinfold.protocols.ids import new_id
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import Shape
from pinfold.protocols.sharing import HOST, current_tenant
from pinfold.protocols.worker.errors import HostDiskFull, HostFault, HostUnavailable, StartError
from pinfold.protocols.worker.facts import Statistics
from pinfold.protocols.worker.specs import (
    DEV_MOUNTS,
    CacheMount,
    SandboxSpec,
    Scratch,
    SecurityProfile,
    Settings,
    StoredBlob,
)

log = logging.getLogger(__name__)

#: The most spares for all tenants together. A spare holds two small processes and about 2 MB of kernel memory.
MAX_SPARES = 32
SPARE_IDLE_SECONDS = 60
#: Removal and replacement wait this long after a discard, so that the run's reply goes first.
REPLY_SECONDS = 0.005
#: Removal mostly waits for the disk. Each tenant has threads for it alone, so that it never holds up a start.
REMOVAL_THREADS = 16
#: With this many of a tenant's sandboxes still to be removed, its new ones wait. Or a slow disk would fill up.
MAX_UNREMOVED = 256
UNREMOVED_PAUSE_SECONDS = 0.05
_SMALL = Shape("plain", vcpu=1, memory_mb=64, disk_mb=1)


@dataclass(eq=False, slots=True)
class _SandboxEntry:
    container: Container
    #: Set when the creation has given a sandbox or an error.
    made: trio.Event = field(default_factory=trio.Event)
    box: LiveSandbox | None = None
    error: StartError | HostFault | None = None
    handed_out: bool = False
    discarded: trio.Event = field(default_factory=trio.Event)
    gone: trio.Event = field(default_factory=trio.Event)

    @property
    def spec(self) -> SandboxSpec:
        return self.container.spec


class Pool:
    def __init__(
        self,
        containers: Containers,
        storage: Storage,
        nursery: trio.Nursery,
        settings: Callable[[], Settings],
    ) -> None:
        self._settings = settings
        self._containers = containers
        self._storage = storage
        self._nursery = nursery
        self._spares_each = 0
        #: By the container's name.
        self._entries: dict[str, _SandboxEntry] = {}
        #: Oldest first, and some may still be in the making.
        self._spares: list[_SandboxEntry] = []
        #: The specs that deserve spares, and when each last came.
        self._busy: dict[SandboxSpec, float] = {}
        self._removers = ByKey[str, trio.CapacityLimiter](partial(trio.CapacityLimiter, REMOVAL_THREADS))

    def keep_spares(self, count: int) -> None:
        """Set how many spares to keep for each spec that is in demand."""
        if count < self._spares_each:
            self._busy.clear()
            self._drop(self._spares)
        self._spares_each = count

    async def take(self, spec: SandboxSpec, image: Image) -> LiveSandbox:
        """A sandbox that has run nothing. Always `discard` it.

        Raises StartError if the spec or the image is at fault, and HostUnavailable if the host is.
        """
        if (floor := self._storage.floor).reached(self._storage.scratch_dir):
            raise HostDiskFull(f"less than sandbox.min_free_mb, {floor.mb} MB, is free")
        saved = self._storage.blobs.size(StoredBlob(spec.saved_root)) if spec.saved_root else 0
        if saved and floor.spare_bytes(self._storage.scratch_dir) < saved:
            raise HostDiskFull(f"less than sandbox.min_free_mb, {floor.mb} MB, would be free")
        self._drop([e for e in self._spares if e.spec.image == spec.image and e.container.image != image])
        spare = next((entry for entry in self._spares if entry.spec == spec), None)
        if spare:
            self._spares.remove(spare)
        try:
            box = await self._hand_out(spare or self._begin(spec, image))
        except (StartError, HostUnavailable):
            try:
                box = await self._try_again(spec, image)
            except HostUnavailable:
                if not self._spares:
                    raise
                # Spares count against the account's processes, namespaces and descriptors. Real work comes first.
                for dropped in self._drop(self._spares):
                    await dropped.gone.wait()
                box = await self._try_again(spec, image)
        # A spare would take a writable cache away from the sandbox that is using it, and a saved root is used once.
        is_unique = spec.saved_root or any(isinstance(m, CacheMount) and m.writable for m in spec.mounts)
        if self._spares_each and not is_unique:
            self._busy[spec] = trio.current_time()
        return box

    async def _check_host(self, profile: SecurityProfile) -> None:
        """Make a sandbox that has nothing of any tenant's. If that fails too, the fault is the host's."""
        mounts = DEV_MOUNTS if profile is SecurityProfile.DEV else (Scratch("/tmp"),)
        plain = self._begin(SandboxSpec("", "", _SMALL, mounts, profile), Image("", ()))
        try:
            await self._hand_out(plain)
        except StartError as error:
            # What the runtime said may name the host's paths, so only the operator reads it.
            log.warning("no sandbox can be made: %s", error)
            raise HostUnavailable("it can make no sandbox; the daemon's log has the cause") from error
        finally:
            plain.discarded.set()
        await plain.gone.wait()

    async def _try_again(self, spec: SandboxSpec, image: Image) -> LiveSandbox:
        """Retry a failed creation.

        A runtime names no culprit, so blame the spec only if the host works before and after.
        """
        await self._check_host(spec.profile)
        try:
            return await self._hand_out(self._begin(spec, image))
        except StartError:
            if not image.is_whole():
                raise HostUnavailable("an image's layers were deleted") from None
            await self._check_host(spec.profile)
            raise

    def discard(self, box: LiveSandbox) -> None:
        """Kill what runs in it, and remove it in the background."""
        if box.guest.busy:
            box.stop(Ending.CANCELLED, None)
        if entry := self._entries.get(box.name):
            entry.discarded.set()

    async def forget(self, image: str) -> None:
        """Drop the spares and mounts of an image, so that its layers can go."""
        self._busy = {spec: when for spec, when in self._busy.items() if spec.image != image}
        self._drop([entry for entry in self._spares if entry.spec.image == image])
        for entry in list(self._entries.values()):
            if entry.spec.image == image and entry.discarded.is_set():
                await entry.gone.wait()
        await trio.to_thread.run_sync(self._containers.roots.drop, lambda key: key.image.digest == image)

    def drop_idle_spares(self) -> None:
        recently = trio.current_time() - SPARE_IDLE_SECONDS
        self._busy = {spec: when for spec, when in self._busy.items() if when > recently}
        self._drop([entry for entry in self._spares if entry.spec not in self._busy])

    async def sweep(self, recovered: Collection[str]) -> list[str]:
        """Remove the cgroups and folders that belong to no sandbox, and return their names."""
        known = {*self._entries, *recovered}
        found = await trio.to_thread.run_sync(self._list_traces)
        strays = sorted(found - known - self._entries.keys())
        for name in strays:
            await self.remove_traces(name)
        return strays

    async def remove_traces(self, name: str) -> None:
        await trio.to_thread.run_sync(self._remove_traces, name, limiter=self._removers[HOST])

    def statistics(self) -> Statistics:
        in_use = sum(entry.handed_out and not entry.discarded.is_set() for entry in self._entries.values())
        spares = sum(entry.made.is_set() for entry in self._spares)
        return Statistics(in_use, spares, len(self._entries) - in_use - spares)

    def _begin(self, spec: SandboxSpec, image: Image) -> _SandboxEntry:
        entry = _SandboxEntry(Container(new_id("box"), spec, image, self._containers))
        self._entries[entry.container.name] = entry
        self._nursery.start_soon(self._run, entry)
        return entry

    async def _hand_out(self, entry: _SandboxEntry) -> LiveSandbox:
        try:
            if not entry.made.is_set():
                await entry.made.wait()
        except BaseException:
            entry.discarded.set()
            raise
        if entry.box is None:
            raise entry.error or StartError(
                "The worker failed to prepare the sandbox; the log has the cause."
            )
        entry.handed_out = True
        return entry.box

    async def _run(self, entry: _SandboxEntry) -> None:
        container, removers = entry.container, self._removers[entry.spec.tenant]
        current_tenant.set(entry.spec.tenant)
        try:
            while removers.statistics().tasks_waiting >= MAX_UNREMOVED:
                await trio.sleep(UNREMOVED_PAUSE_SECONDS)
            await container.create()
            await self._serve(entry)
        except (StartError, HostFault) as error:
            entry.error = error
        except Exception:
            log.exception("sandbox %s failed in the worker", container.name)
        finally:
            entry.made.set()
            if entry in self._spares:
                self._spares.remove(entry)
            with trio.CancelScope(shield=True):
                try:
                    if entry.box:
                        await entry.box.close()
                    await container.remove(removers, keep_files=bool(entry.box and entry.box.record))
                except OSError as error:
                    log.warning("could not remove %s, so the sweep will try again: %s", container.name, error)
            del self._entries[container.name]
            entry.gone.set()

    async def _serve(self, entry: _SandboxEntry) -> None:
        refill = partial(self._refill, entry.spec, entry.container.image)

        async def follow(box: LiveSandbox) -> None:
            await box.guest.follow()
            if entry in self._spares:
                self._drop([entry])

        async with trio.open_nursery() as nursery:
            box = LiveSandbox(
                entry.container, self._storage, self._containers.cache, nursery, refill, self._settings
            )
            await box.count_files()
            entry.box = box
            entry.made.set()
            nursery.start_soon(follow, entry.box)
            await entry.discarded.wait()
            entry.box.refuse_calls()
            if entry.handed_out:
                await trio.sleep(REPLY_SECONDS)
                refill()
            nursery.cancel_scope.cancel()

    def _refill(self, spec: SandboxSpec, image: Image) -> None:
        if spec not in self._busy:
            return
        wanted = min(self._spares_each, MAX_SPARES)
        for _ in range(wanted - sum(entry.spec == spec for entry in self._spares)):
            if len(self._spares) >= MAX_SPARES:
                # Only to even out the tenants. Specs that evicted each other in turn would never find a spare.
                held = Counter(entry.spec.tenant for entry in self._spares)
                [(richest, most)] = held.most_common(1)
                if most <= held[spec.tenant] + 1:
                    return
                theirs = [entry for entry in self._spares if entry.spec.tenant == richest]
                self._drop([min(theirs, key=lambda entry: self._busy.get(entry.spec, -math.inf))])
            self._spares.append(self._begin(spec, image))

    def _drop(self, spares: list[_SandboxEntry]) -> list[_SandboxEntry]:
        dropped = list(spares)
        for entry in dropped:
            self._spares.remove(entry)
            entry.discarded.set()
        return dropped

    def _list_traces(self) -> set[str]:
        host = self._containers.host
        return host.cgroup.children() | {path.stem for path in host.sandboxes.iterdir()}

    def _remove_traces(self, name: str) -> None:
        host = self._containers.host
        host.cgroup.child(name).remove()
        (host.sandboxes / f"{name}.json").unlink(missing_ok=True)
        for folder in host.sandboxes.glob(f"{name}.*"):
            safe_paths.remove(folder, self._containers.patience.check)
