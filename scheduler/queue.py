"""Queued tickets, arranged so that finding the next one never walks them.

Tickets that the worker, pool and tenant caps treat alike share a lane. Inside a lane each runner has
a heap, and the heaps' heads are kept sorted. Only a few runners can be at their cap at once, so the
best ticket that may start is always among the first few heads.

Exact sizes are countless, so a tenant has lanes for only so many. Further sizes share a lane, where the first
ticket speaks for all, and move to lanes of their own as others empty.
"""

import bisect
import heapq
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from pinfold.protocols.limits import EXACT, Kind, Shape
from pinfold.scheduler.leases import Ticket

#: Once a tenant has this many lanes open, its next exact size goes into a shared lane.
MAX_LANES = 16

#: A lane's kind, shape, pool, whether it is long-lived, and where its tickets may go. A shared lane has no shape.
LaneKey = tuple[Kind, Shape | None, str | None, bool, Hashable]


@dataclass(slots=True, eq=False)
class Entry:
    ticket: Ticket
    #: Lower goes first. No two entries have the same rank.
    rank: tuple[int, int]
    #: When a later ticket first started because this one did not fit.
    passed_at: float | None = None
    gone: bool = False
    shares_lane: bool = False


def lane_key(ticket: Ticket) -> LaneKey:
    where = ticket.needs_trust, ticket.pinned and ticket.worker, ticket.avoid
    return ticket.kind, ticket.shape, ticket.pool, ticket.long_lived, where


def _key_of(entry: Entry) -> LaneKey:
    kind, shape, pool, long_lived, where = lane_key(entry.ticket)
    return kind, None if entry.shares_lane else shape, pool, long_lived, where


class Lane:
    def __init__(self) -> None:
        self.length = 0
        self._heaps: dict[str, list[tuple[int, int, Entry]]] = {}
        self._heads: list[tuple[int, int, Entry]] = []

    def __iter__(self) -> Iterator[Entry]:
        return (entry for heap in self._heaps.values() for _, _, entry in heap if not entry.gone)

    @property
    def head(self) -> Entry:
        return self._heads[0][2]

    @property
    def heads(self) -> list[Entry]:
        """The best entry for each runner."""
        return [entry for _, _, entry in self._heads]

    @property
    def sample(self) -> Ticket:
        """Any one ticket, for the questions that all of them answer alike."""
        return self.head.ticket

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
            # Withdrawn entries leave the heap only at its top, so behind a stuck head they would pile up.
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

    @property
    def has_shared_lane(self) -> bool:
        return any(key[1] is None for key in self.open_lanes)

    def add(self, entry: Entry) -> None:
        ticket = entry.ticket
        entry.gone = False
        entry.shares_lane = (
            len(self.open_lanes) >= MAX_LANES
            and ticket.shape.name == EXACT
            and lane_key(ticket) not in self.lanes
            and self._startable(ticket)
        )
        key = _key_of(entry)
        if (lane := self.lanes.get(key)) is None:
            lane = self.lanes[key] = Lane()
            if self._startable(ticket):
                self.open_lanes[key] = lane
        lane.add(entry)
        self.length += 1

    def remove(self, entry: Entry) -> None:
        self._take_out(entry)
        if len(self.open_lanes) < MAX_LANES:
            # One at a time, so that no removal is slow. A head leaves nothing of itself in its old lane.
            for head in [lane.head for key, lane in self.open_lanes.items() if key[1] is None]:
                self._take_out(head)
                self.add(head)

    def _take_out(self, entry: Entry) -> None:
        key = _key_of(entry)
        lane = self.lanes[key]
        lane.remove(entry)
        self.length -= 1
        if not lane.length:
            del self.lanes[key]
            self.open_lanes.pop(key, None)

    def behind_another_size(self, entry: Entry, allowed: Callable[[Ticket], bool]) -> bool:
        first = self.lanes[_key_of(entry)].first(allowed) if entry.shares_lane else None
        return first is not None and first.ticket.shape != entry.ticket.shape

    def reconsider(self) -> None:
        """Work out again which lanes are open.

        Exact sizes are placed anew, since many of their lanes may have opened.
        """
        exact = [entry for lane in self.lanes.values() if lane.sample.shape.name == EXACT for entry in lane]
        self.lanes = {key: lane for key, lane in self.lanes.items() if lane.sample.shape.name != EXACT}
        self.open_lanes = {key: lane for key, lane in self.lanes.items() if self._startable(lane.sample)}
        self.length -= len(exact)
        for entry in sorted(exact, key=lambda entry: entry.rank):
            self.add(entry)
