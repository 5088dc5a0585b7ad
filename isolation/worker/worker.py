"""All of a daemon's sandboxes. Each has one task here, which creates, attends and removes it.

A sandbox is a spare until `prepare` hands it out, and is never handed out twice. A spare has run nothing but
the init, and was made for the very tenant, image, shape and layout that it is given to.
"""

import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.linux.bootstrap import HostEnvironment
from pinfold.isolation.linux.disk import free_bytes
from pinfold.isolation.linux.errors import ResourcesExhausted, StartError
from pinfold.isolation.linux.image import Image
from pinfold.isolation.linux.layout import Layout
from pinfold.isolation.linux.rootfs import RootfsCache
from pinfold.isolation.runtimes.runtime import Runtime
from pinfold.isolation.worker.container import Container, Order
from pinfold.isolation.worker.sandbox import Sandbox
from pinfold.protocols.endings import Ending
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB, Shape

__all__ = ["Host", "StartError", "Statistics", "open_host"]

log = logging.getLogger(__name__)

#: Over all tenants. A spare holds two small processes and about 2 MB of kernel memory.
MAX_SPARES = 32
SPARE_IDLE_SECONDS = 60
SWEEP_SECONDS = 30
#: Removal and replacement wait this long after a discard, so that the run's commit and reply go first.
REPLY_SECONDS = 0.005
#: Removal mostly waits for the disk. It has threads of its own, so that it never holds up a start.
REMOVAL_THREADS = 16
#: With this many sandboxes still to be removed, new ones wait. Otherwise a slow disk would fill without end.
MAX_UNREMOVED = 256
UNREMOVED_PAUSE_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Statistics:
    #: Handed out and not yet discarded.
    in_use: int
    #: Ready to be handed out.
    spares: int
    #: Being created or removed.
    changing: int
    mounts: int
    #: Calls of `prepare` so far that found a spare ready, and that did not.
    hits: int
    misses: int


@dataclass(eq=False, slots=True)
class _Life:
    box: Sandbox
    #: Set when the creation has succeeded or failed.
    made: trio.Event = field(default_factory=trio.Event)
    error: StartError | None = None
    handed_out: bool = False
    discarded: trio.Event = field(default_factory=trio.Event)
    gone: trio.Event = field(default_factory=trio.Event)


class Host:
    def __init__(
        self, ground: HostEnvironment, runtime: Runtime, spares: int, min_free_mb: int, nursery: trio.Nursery
    ) -> None:
        self.ground = ground
        self.min_free_mb = min_free_mb
        self._runtime = runtime
        self._spares_each = spares
        self._nursery = nursery
        self._roots = RootfsCache(ground.mount_dir)
        self._lives: dict[str, _Life] = {}
        #: Oldest first, and some may still be in the making.
        self._spares: list[_Life] = []
        #: The orders that deserve spares, and when each last came.
        self._busy: dict[Order, float] = {}
        self._hits = self._misses = 0
        self._removers = trio.CapacityLimiter(REMOVAL_THREADS)

    @property
    def spares(self) -> int:
        """How many to keep for each busy tenant, image, shape and layout."""
        return self._spares_each

    @spares.setter
    def spares(self, count: int) -> None:
        if count < self._spares_each:
            self.drop_spares()
        self._spares_each = count

    async def prepare(self, tenant: str, image: Image, shape: Shape, layout: Layout) -> Sandbox:
        """A sandbox that has run nothing, with empty folders. Raises StartError. Always `discard` it."""
        if free_bytes(self.ground.scratch_dir) < self.min_free_mb * MB:
            raise StartError(f"The host has less than {self.min_free_mb} MB of disk free for sandboxes.")
        order = Order(tenant, image, shape, layout)
        life = next((life for life in self._spares if life.box.order == order and life.box.alive), None)
        if life and life.made.is_set():
            self._hits += 1
        else:
            self._misses += 1
        if life:
            self._spares.remove(life)
        try:
            box = await self._hand_out(life or self._begin(order))
        except ResourcesExhausted:
            if not life and not self._spares:
                raise
            # Spares count against the account's processes, namespaces and descriptors. Real work comes first.
            for spare in self._drop(self._spares):
                await spare.gone.wait()
            box = await self._hand_out(self._begin(order))
        if self._spares_each and not layout.binds:
            self._busy[order] = trio.current_time()
        return box

    def discard(self, box: Sandbox) -> None:
        """Kill it if it is alive, and remove it in the background."""
        box.stop(Ending.CANCELLED)
        if life := self._lives.get(box.id):
            life.discarded.set()

    def drop_spares(self) -> None:
        self._busy.clear()
        self._drop(self._spares)

    async def forget(self, digest: str) -> None:
        """Drop the spares and mounts of an image, so that its layers can go."""
        self._busy = {order: when for order, when in self._busy.items() if order.image.digest != digest}
        self._drop([life for life in self._spares if life.box.order.image.digest == digest])
        for life in list(self._lives.values()):
            if life.box.order.image.digest == digest and life.discarded.is_set():
                await life.gone.wait()
        await trio.to_thread.run_sync(self._roots.drop, lambda key: key.image.digest == digest)

    async def sweep(self, leased: Collection[str] | None = None) -> list[str]:
        """Remove every sandbox that is not a spare and whose id is not in `leased`, and name them.

        Without `leased`, remove only cgroups and folders that belong to no sandbox that the host knows.
        """
        unleased = [
            name
            for name, life in self._lives.items()
            if leased is not None and name not in leased and life.handed_out and not life.discarded.is_set()
        ]
        for name in unleased:
            self._lives[name].box.stop(Ending.LOST, "The sandbox had no lease.")
            self._lives[name].discarded.set()
        known = set(self._lives)
        found = await trio.to_thread.run_sync(self._list_traces)
        strays = sorted(found - known - self._lives.keys())
        for name in strays:
            await trio.to_thread.run_sync(self._remove_traces, name)
        return [*unleased, *strays]

    def statistics(self) -> Statistics:
        in_use = sum(life.handed_out and not life.discarded.is_set() for life in self._lives.values())
        spares = sum(life.made.is_set() for life in self._spares)
        changing = len(self._lives) - in_use - spares
        return Statistics(in_use, spares, changing, len(self._roots), self._hits, self._misses)

    def _begin(self, order: Order) -> _Life:
        container = Container(new_id("box"), order, self.ground, self._roots)
        life = _Life(Sandbox(container, self.ground, self.min_free_mb))
        self._lives[life.box.id] = life
        self._nursery.start_soon(self._live, life)
        return life

    async def _hand_out(self, life: _Life) -> Sandbox:
        try:
            if not life.made.is_set():
                await life.made.wait()
        except BaseException:
            self.discard(life.box)
            raise
        if life.error:
            raise life.error
        life.handed_out = True
        return life.box

    async def _live(self, life: _Life) -> None:
        box = life.box
        try:
            while self._removers.statistics().tasks_waiting >= MAX_UNREMOVED:
                await trio.sleep(UNREMOVED_PAUSE_SECONDS)
            await box.create(self._runtime)
            if life.discarded.is_set():
                return
            life.made.set()
            await box.attend(partial(self._refill, box.order))
            if life not in self._spares:
                await life.discarded.wait()
                await trio.sleep(REPLY_SECONDS)
                if life.handed_out:
                    self._refill(box.order)
        except StartError as error:
            life.error = error
        finally:
            life.made.set()
            if life in self._spares:
                self._spares.remove(life)
            with trio.CancelScope(shield=True):
                await box.remove(self._removers)
            del self._lives[box.id]
            life.gone.set()

    def _refill(self, order: Order) -> None:
        if order not in self._busy:
            return
        wanted = min(self._spares_each, MAX_SPARES)
        for _ in range(wanted - sum(life.box.order == order for life in self._spares)):
            if len(self._spares) >= MAX_SPARES:
                # Only to even out the tenants. Orders that evicted each other in turn would never find a spare.
                held = Counter(life.box.order.tenant for life in self._spares)
                [(richest, most)] = held.most_common(1)
                if most <= held[order.tenant] + 1:
                    return
                theirs = [life for life in self._spares if life.box.order.tenant == richest]
                self._drop([min(theirs, key=lambda life: self._busy.get(life.box.order, -math.inf))])
            self._spares.append(self._begin(order))

    def _drop(self, spares: list[_Life]) -> list[_Life]:
        dropped = list(spares)
        for life in dropped:
            self._spares.remove(life)
            self.discard(life.box)
        return dropped

    def _list_traces(self) -> set[str]:
        return self.ground.cgroup.children() | {path.stem for path in self.ground.sandboxes.iterdir()}

    def _remove_traces(self, name: str) -> None:
        self.ground.cgroup.child(name).remove()
        for folder in self.ground.sandboxes.iterdir():
            if folder.stem == name:
                safe_paths.remove(folder)

    async def _tidy(self) -> None:
        while True:
            await trio.sleep(SWEEP_SECONDS)
            recently = trio.current_time() - SPARE_IDLE_SECONDS
            self._busy = {order: when for order, when in self._busy.items() if when > recently}
            self._drop([life for life in self._spares if life.box.order not in self._busy])
            try:
                if strays := await self.sweep():
                    log.warning("removed what was left of sandboxes %s", ", ".join(strays))
            except OSError as error:
                log.warning("the sweep for stray sandboxes failed: %s", error)


@asynccontextmanager
async def open_host(
    ground: HostEnvironment, runtime: str = "crun", spares: int = 2, min_free_mb: int = 512
) -> AsyncIterator[Host]:
    """Raises UnsupportedHost. On the way out, every guest is killed and no cgroup, mount or folder is left."""
    program = Runtime(runtime)
    host = None
    try:
        ground.cgroup.create()
        async with trio.open_nursery() as nursery:
            host = Host(ground, program, spares, min_free_mb, nursery)
            nursery.start_soon(host._tidy)
            yield host
            nursery.cancel_scope.cancel()
    finally:
        program.close()
        with trio.CancelScope(shield=True):
            if host:
                await trio.to_thread.run_sync(host._roots.drop, lambda key: True)
            await trio.to_thread.run_sync(ground.cgroup.remove)
