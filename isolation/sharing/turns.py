"""The current tenant's threads, and its turns at the event loop. It waits only behind its own work."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar, TypeVarTuple

import trio

from pinfold.isolation.sharing import slices
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.sharing import SLICE_SECONDS, Pace, current_tenant

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

#: The threads of each tenant. Bulk work has separate ones, so that it never stands between a guest and its input.
THREADS = 8
BULK_THREADS = 2
#: A turn that lasts longer is waiting for something, and the tenant's next begins beside it.
TURN_SECONDS = 0.25
#: A smaller piece of a transfer is not bulk work.
BULK_PIECE_BYTES = 32 * 1024


class _Line:
    """A tenant's tasks that want a turn."""

    def __init__(self) -> None:
        self.head = trio.Lock()
        self.turn: trio.Event | None = None


_threads = ByKey[str, trio.CapacityLimiter](partial(trio.CapacityLimiter, THREADS))
_bulk_threads = ByKey[str, trio.CapacityLimiter](partial(trio.CapacityLimiter, BULK_THREADS))
_lines = ByKey[str, _Line](_Line)
_pace = Pace()


async def in_thread(
    work: Callable[[*Arguments], T], *arguments: *Arguments, abandon_on_cancel: bool = False
) -> T:
    """Run a call in one of the tenant's threads. Use this if it blocks briefly, or a guest waits for it."""
    limiter = _threads[current_tenant.get()]
    return await trio.to_thread.run_sync(
        work, *arguments, limiter=limiter, abandon_on_cancel=abandon_on_cancel
    )


async def in_bulk_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run work that grows with what a tenant sent, such as an archive. It rests wherever it calls `give_way`."""
    tenant = current_tenant.get()

    def in_slices() -> T:
        if seconds := slices.rest(tenant):
            time.sleep(seconds)
        with slices.sliced(tenant):
            return work(*arguments)

    return await trio.to_thread.run_sync(in_slices, limiter=_bulk_threads[tenant])


@asynccontextmanager
async def turn() -> AsyncIterator[None]:
    """Take a turn for one short step of bulk work on the event loop, with the read or write that it makes.

    A tenant takes one step at a time, and rests between steps while another tenant is active.
    """
    tenant = current_tenant.get()
    line = _lines[tenant]
    async with line.head:
        if line.turn is not None and not line.turn.is_set():
            with trio.move_on_after(TURN_SECONDS):
                await line.turn.wait()
        if seconds := _pace.rest(tenant, time.monotonic()):
            await trio.sleep(seconds)
        over = line.turn = trio.Event()
    began = time.monotonic()
    try:
        yield
    finally:
        now = time.monotonic()
        _pace.charge(tenant, min(now - began, TURN_SECONDS), now)
        over.set()


class Transfer:
    """Bulk work that moves bytes between two peers. It takes no turns, since each step may wait for either of them.

    It is charged for the event loop's CPU time between its pieces, which takes in the HTTP library's work on them.
    """

    def __init__(self) -> None:
        self._cpu_before = time.thread_time()

    async def moved(self, size: int) -> None:
        """Call this after each piece. It rests while another tenant is active."""
        if size >= BULK_PIECE_BYTES:
            tenant, now = current_tenant.get(), time.monotonic()
            _pace.charge(tenant, min(time.thread_time() - self._cpu_before, SLICE_SECONDS), now)
            if seconds := _pace.rest(tenant, now):
                await trio.sleep(seconds)
            self._cpu_before = time.thread_time()
