"""Workers in order of their room, so that finding those with enough never walks them.

A set of workers is an integer, in which each has one bit.
"""

from bisect import bisect_left
from collections.abc import Mapping

from pinfold.scheduler.ledger import Room


class Ranking:
    """Ranks workers by the amount of one resource."""

    def __init__(self, amounts: Mapping[int, int]) -> None:
        self._amounts = dict(amounts)
        #: The distinct amounts in order, and for each the set of workers with at least that much. The last set is
        #: empty.
        self._steps: list[int] = []
        self._sets = [0]
        for bit, amount in amounts.items():
            self._flip(bit, -1, self._step(amount))

    def _step(self, amount: int) -> int:
        index = bisect_left(self._steps, amount)
        if index == len(self._steps) or self._steps[index] != amount:
            self._steps.insert(index, amount)
            self._sets.insert(index, self._sets[index])
        return index

    def _flip(self, bit: int, above: int, last: int) -> None:
        self._sets[above + 1 : last + 1] = [workers ^ bit for workers in self._sets[above + 1 : last + 1]]

    def change(self, bit: int, amount: int) -> None:
        if (before := self._amounts[bit]) == amount:
            return
        self._amounts[bit] = amount
        new = self._step(amount)
        old = bisect_left(self._steps, before)
        self._flip(bit, min(old, new), max(old, new))
        if self._sets[old] == self._sets[old + 1]:
            del self._steps[old], self._sets[old]

    def at_least(self, amount: int) -> int:
        return self._sets[bisect_left(self._steps, amount)]

    def lowest(self, among: int) -> int:
        return among & ~self._sets[bisect_left(self._sets, True, key=lambda each: each & among != among)]

    def highest(self, among: int) -> int:
        return among & self._sets[bisect_left(self._sets, True, key=lambda each: not each & among) - 1]


class RoomRanking:
    """Ranks workers by each part of a `Room`."""

    def __init__(self, rooms: Mapping[int, Room]) -> None:
        self.cpu, self.memory, self.leases = (
            Ranking({bit: room[part] for bit, room in rooms.items()}) for part in range(len(Room._fields))
        )

    def change(self, bit: int, room: Room) -> None:
        self.cpu.change(bit, room.micro_vcpu)
        self.memory.change(bit, room.memory_mb)
        self.leases.change(bit, room.leases)

    def covering(self, wanted: Room) -> int:
        """Return the workers with at least this much room. CPU and leases are ignored if none is wanted."""
        workers = self.memory.at_least(wanted.memory_mb)
        if wanted.micro_vcpu:
            workers &= self.cpu.at_least(wanted.micro_vcpu)
        if wanted.leases:
            workers &= self.leases.at_least(wanted.leases)
        return workers
