"""The workers: which of them a ticket may use, which have room for it, and which is best.

Each worker has a ledger of its own. Sets of workers are integers, as in `ranking.py`, so that a question about
two hundred costs about what one about two does.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.placement import Availability
from pinfold.scheduler.leases import Lease, Ticket
from pinfold.scheduler.ledger import MICRO, Ledger, Room
from pinfold.scheduler.policy import Host, Policy, Pool
from pinfold.scheduler.ranking import RoomRanking

#: The most images, caches and spares to remember in all. Forgetting one costs only a colder start.
MAX_REMEMBERED = 30_000
MAX_ROUTES = 10_000


@dataclass(frozen=True, slots=True)
class Place:
    host: Host
    bit: int
    ledger: Ledger


class Route(NamedTuple):
    """Where one tenant's work of one kind may go."""

    #: The pools in order, each with its set of workers.
    pools: tuple[tuple[Pool, int], ...]
    #: The workers of all those pools.
    workers: int


def _union(sets: Iterable[int]) -> int:
    workers = 0
    for each in sets:
        workers |= each
    return workers


def _traces(ticket: Ticket) -> tuple[Hashable, Hashable, Hashable]:
    """What a run leaves on its worker: a spare of its shape, its tenant's caches for its kind, and its image."""
    caches = ticket.tenant, ticket.kind, ticket.runner
    return (*caches, ticket.shape), caches, ticket.runner


class Fleet:
    def __init__(self, policy: Policy) -> None:
        self.places: dict[str, Place] = {}
        self._warm: OrderedDict[Hashable, int] = OrderedDict()
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        before, self.places = self.places, {}
        hosts = {host.name: host for host in policy.hosts}
        for name, place in before.items():
            if name in hosts or place.ledger.leases:
                host = hosts.pop(name, None) or _gone(name)
                place.ledger.set_policy(policy.on(host))
                self.places[name] = replace(place, host=host)
        taken = _union(place.bit for place in self.places.values())
        if len(self.places) < len(before):
            self._warm = OrderedDict((trace, workers & taken) for trace, workers in self._warm.items())
        for name, host in hosts.items():
            taken |= (bit := ~taken & (taken + 1))
            self.places[name] = Place(host, bit, Ledger(policy.on(host)))
        self._index()

    def _index(self) -> None:
        places = self._by_bit = {place.bit: place for place in self.places.values()}
        hosts = {bit: place.host for bit, place in places.items()}
        self.ready = _union(bit for bit, host in hosts.items() if host.availability is Availability.READY)
        self.trusted = _union(bit for bit, host in hosts.items() if host.trusted)
        #: The workers that have not reported their size.
        self.unmeasured = _union(
            self.places[host.name].bit for host in self._policy.hosts if not host.memory_mb
        )
        self._pools = [
            (pool, _union(bit for bit, host in hosts.items() if host.serves(pool.name)))
            for pool in self._policy.pools
        ]
        self._routes: dict[tuple[str, Kind, str | None], Route] = {}
        self._size = RoomRanking({bit: place.ledger.capacity for bit, place in places.items()})
        self.free = RoomRanking({bit: place.ledger.free() for bit, place in places.items()})
        #: What would be free once the short runs had ended.
        self.clearable = RoomRanking({bit: place.ledger.clearable() for bit, place in places.items()})
        self.long_lived = RoomRanking({bit: place.ledger.long_lived_room() for bit, place in places.items()})

    # Leases

    def add(self, lease: Lease) -> None:
        if lease.worker not in self.places:
            taken = _union(self._by_bit)
            host = _gone(lease.worker)
            self.places[host.name] = Place(host, ~taken & (taken + 1), Ledger(self._policy.on(host)))
            self._index()
        place = self.places[lease.worker]
        place.ledger.add(lease)
        self._count(place, lease.ticket)
        self.remember(lease.ticket, lease.worker)

    def remove(self, lease: Lease) -> None:
        place = self.places[lease.worker]
        place.ledger.remove(lease.ticket.run_id)
        self._count(place, lease.ticket)

    def _count(self, place: Place, ticket: Ticket) -> None:
        self.free.change(place.bit, place.ledger.free())
        if ticket.long_lived:
            self.clearable.change(place.bit, place.ledger.clearable())
            self.long_lived.change(place.bit, place.ledger.long_lived_room())

    def remember(self, ticket: Ticket, worker: str) -> None:
        if not (bit := self.bit(worker)):
            return
        spare, caches, image = _traces(ticket)
        # Spares do not last, so only the latest worker is likely to have one.
        self._warm.pop(spare, None)
        for trace in (spare, caches, image):
            self._warm[trace] = self._warm.pop(trace, 0) | bit
        while len(self._warm) > MAX_REMEMBERED:
            self._warm.popitem(last=False)

    # Sets of workers

    def bit(self, name: str | None) -> int:
        return self.places[name].bit if name in self.places else 0

    def first(self, among: int) -> Place:
        return self._by_bit[among & -among]

    def route(self, tenant: str, kind: Kind, named: str | None) -> Route:
        if (route := self._routes.get((tenant, kind, named))) is None:
            if len(self._routes) >= MAX_ROUTES:
                self._routes.clear()
            pools = tuple(
                (pool, workers)
                for pool, workers in self._pools
                if named in (None, pool.name) and pool.takes(tenant, kind)
            )
            route = self._routes[tenant, kind, named] = Route(pools, _union(workers for _, workers in pools))
        return route

    @property
    def serving(self) -> int:
        return _union(workers for _, workers in self._pools)

    def large_enough(self, shape: Shape) -> int:
        return self._size.cpu.at_least(round(shape.vcpu * MICRO)) & self._size.memory.at_least(
            shape.memory_mb
        )

    def largest(self, among: int) -> Room:
        """Return the capacity of the largest of these workers, by memory and then by CPU."""
        return self.first(self._size.cpu.highest(self._size.memory.highest(among))).ledger.capacity

    def could_take(self, ticket: Ticket, route: Route) -> int:
        """Return the workers that are ready, and would take the ticket if they had room."""
        workers = route.workers & self.ready & self.large_enough(ticket.shape)
        if ticket.needs_trust:
            workers &= self.trusted
        if ticket.avoid:
            workers = workers & ~_union(map(self.bit, ticket.avoid)) or workers
        if ticket.pinned:
            workers = workers & self.bit(ticket.worker) or workers
        return workers

    # Choosing

    def best(self, ticket: Ticket, fitting: int, allowed: int) -> Place:
        """Choose a worker: a warm one, and of those the fullest, so that the others stay free for large shapes."""
        if not fitting & (fitting - 1):
            return self._by_bit[fitting]
        if ticket.long_lived and ticket.kind is not Kind.BUILD:
            # The run may stay for hours, so keep it off the only worker that could be cleared for the largest shape.
            roomiest = self.clearable.memory.highest(allowed)
            if not roomiest & (roomiest - 1):
                fitting &= ~roomiest
        for warm in (self.bit(ticket.worker), *(self._warm.get(trace, 0) for trace in _traces(ticket))):
            if fitting & warm:
                fitting &= warm
                break
        return self.first(self.free.cpu.lowest(self.free.memory.lowest(fitting)))

    def nearest_to_fitting(self, wanted: Room, among: int) -> Place:
        if with_memory := among & self.free.memory.at_least(wanted.memory_mb):
            return self.first(self.free.cpu.highest(with_memory))
        return self.first(self.free.memory.highest(among))


def _gone(name: str) -> Host:
    """Make a placeholder for a worker that the policy no longer has, but that still holds a lease."""
    return Host(name, 0, 0, frozenset(), trusted=False, availability=Availability.AWAY)
