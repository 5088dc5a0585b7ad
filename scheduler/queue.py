"""Queued tickets, arranged so that finding the next one never walks them.

Tickets that the host, pool and tenant caps treat alike share a lane. Inside a lane each runner has
a heap, and the heaps' heads are kept sorted. Only a few runners can be at their cap at once, so the
best ticket that may start is always among the first few heads.
"""

import bisect
import heapq
from collections.abc import Callable
from dataclasses import dataclass

from pinfold.protocols.limits import Kind, Shape
from pinfold.scheduler.leases import Ticket

LaneKey = tuple[Kind, Shape, str | None]


@dataclass(slots=True, eq=False)
class Entry:
    ticket: Ticket
    #: Lower goes first. No two entries have the same rank.
    rank: tuple[int, int]
    #: When a later ticket first started because this one did not fit.
    passed_at: float | None = None
    gone: bool = False


def lane_key(ticket: Ticket) -> LaneKey:
    return ticket.kind, ticket.shape, ticket.pool


class Lane:
    def __init__(self) -> None:
        self.length = 0
        self._heaps: dict[str, list[tuple[int, int, Entry]]] = {}
        self._heads: list[tuple[int, int, Entry]] = []

    @property
    def sample(self) -> Ticket:
        """Any one ticket, for the questions that all of them answer alike."""
        return self._heads[0][2].ticket

    def first(self, allowed: Callable[[Ticket], bool]) -> Entry | None:
        return next((entry for _, _, entry in self._heads if allowed(entry.ticket)), None)

    def add(self, entry: Entry) -> None:
        self.length += 1
        item = (*entry.rank, entry)
        heap = self._heaps.setdefault(entry.ticket.runner, [])
        if not heap or item < heap[0]:
            if heap:
                self._drop_head(heap[0][2])
            bisect.insort(self._heads, item)
        heapq.heappush(heap, item)

    def remove(self, entry: Entry) -> None:
        self.length -= 1
        entry.gone = True
        heap = self._heaps[entry.ticket.runner]
        if heap[0][2] is entry:
            self._drop_head(entry)
            while heap and heap[0][2].gone:
                heapq.heappop(heap)
            if heap:
                bisect.insort(self._heads, heap[0])
            else:
                del self._heaps[entry.ticket.runner]
        elif len(heap) > 2 * self.length:
            # Withdrawn entries wait in the heap to surface; behind a stuck head they never would.
            heap[:] = sorted(item for item in heap if not item[2].gone)

    def _drop_head(self, entry: Entry) -> None:
        del self._heads[bisect.bisect_left(self._heads, entry.rank)]


class Queue:
    """One tenant's tickets. Lanes that the policy gives no way to start are kept out of the search."""

    def __init__(self, startable: Callable[[Ticket], bool]) -> None:
        self.length = 0
        self.lanes: dict[LaneKey, Lane] = {}
        self.open_lanes: dict[LaneKey, Lane] = {}
        self._startable = startable

    def add(self, entry: Entry) -> None:
        key = lane_key(entry.ticket)
        if (lane := self.lanes.get(key)) is None:
            lane = self.lanes[key] = Lane()
            if self._startable(entry.ticket):
                self.open_lanes[key] = lane
        lane.add(entry)
        self.length += 1

    def remove(self, entry: Entry) -> None:
        key = lane_key(entry.ticket)
        lane = self.lanes[key]
        lane.remove(entry)
        self.length -= 1
        if not lane.length:
            del self.lanes[key]
            self.open_lanes.pop(key, None)

    def reconsider(self) -> None:
        self.open_lanes = {key: lane for key, lane in self.lanes.items() if self._startable(lane.sample)}
