"""The rules by which tenants share a process: whose work this is, whose turn is next, and when bulk work rests."""

from collections import deque
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")

#: The tenant name for work that belongs to no tenant, such as a sweep.
HOST = ""
#: Whom the running task or thread works for. A task or thread that it starts inherits this.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default=HOST)

#: Work up to this long is not bulk, and never rests.
SLICE_SECONDS = 0.002
#: While another tenant is active, bulk work rests this many times as long as it has worked.
REST_FACTOR = 3
MAX_REST_SECONDS = 1.0
#: A tenant counts as active for this long after it has asked for something.
ACTIVE_SECONDS = 0.25
#: The most of a large file that is written between two syncs.
SYNC_BYTES = 4 * 1024 * 1024


class FairQueue(Generic[T]):
    """A queue that takes tenants in turn, and each tenant's items oldest first."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def push(self, tenant: str, item: T) -> None:
        self._queues.setdefault(tenant, deque()).append(item)

    def pop(self) -> T:
        tenant = next(iter(self._queues))
        queue = self._queues.pop(tenant)
        if len(queue) > 1:
            self._queues[tenant] = queue
        return queue.popleft()


class Activity:
    """Tracks the last two active tenants, which is enough to tell any tenant whether another was active lately."""

    def __init__(self) -> None:
        self._latest = self._before = (HOST, -ACTIVE_SECONDS)

    def note(self, tenant: str, now: float) -> None:
        if tenant != HOST:
            if tenant != self._latest[0]:
                self._before = self._latest
            self._latest = tenant, now

    def besides(self, tenant: str, now: float) -> bool:
        latest = self._latest
        return now - (self._before if latest[0] == tenant else latest)[1] < ACTIVE_SECONDS


#: The whole process shares this, as it shares the interpreter. Its times are those of `time.monotonic`.
activity = Activity()


class Pace:
    """Holds each tenant's bulk work of one kind to a share of the clock, however many tasks do it."""

    def __init__(self, others: Activity = activity) -> None:
        self._others = others
        self._free_at: dict[str, float] = {}

    def charge(self, tenant: str, seconds: float, now: float) -> None:
        """Charge for work that has just ended. It is free if no other tenant was active."""
        if self._others.besides(tenant, now):
            began = max(self._free_at.get(tenant, 0), now - seconds)
            self._free_at[tenant] = min(began + seconds * (1 + REST_FACTOR), now + MAX_REST_SECONDS)

    def rest(self, tenant: str, now: float) -> float:
        """Return how many seconds the tenant must wait before more bulk work."""
        owed = self._free_at.get(tenant, 0) - now
        return owed if owed > SLICE_SECONDS else 0


class SyncSteps:
    """Says when to sync a growing file. If gigabytes went at once, every commit would wait behind them."""

    def __init__(self) -> None:
        self._unsynced = 0

    def due_after(self, size: int) -> bool:
        """Count `size` more bytes. If this returns True, the caller syncs."""
        is_due = self._unsynced + size >= SYNC_BYTES
        self._unsynced = 0 if is_due else self._unsynced + size
        return is_due
