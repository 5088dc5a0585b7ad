"""The workers that the daemon knows: what each may take, and whether it can take anything now.

The one on the daemon's host is among them. The engine listens, and tells the scheduler.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar

import trio
from msgspec import structs

from pinfold.protocols.placement import LOCAL, Availability
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.facts import WorkerInfo
from pinfold.protocols.worker.interface import Worker
from pinfold.protocols.worker.specs import CacheLimits

log = logging.getLogger(__name__)

T = TypeVar("T")

#: A sweep waits this long for the local worker to trim its cache.
TRIM_SECONDS = 120
#: A remote worker that takes this long over a question to many is slow, and is waited for no longer than this.
PROMPT_SECONDS = 0.5
#: It stays slow for so long, or one prompt answer would buy it another long wait.
SLOW_SECONDS = 3600


class Link(Protocol):
    """How one worker is reached. Its keeper calls `Registry.changed` when `id` or `in_contact` changes."""

    @property
    def client(self) -> Worker:
        """The worker's client. Its calls wait while the worker is away."""

    @property
    def info(self) -> WorkerInfo | None:
        """What the worker last reported about itself, if it has been heard from."""

    @property
    def in_contact(self) -> bool: ...

    @property
    def last_contact(self) -> float | None:
        """When the worker was last heard from, on trio's clock."""

    def id(self) -> str | None:
        """The id of the worker's process, while there is a connection to one."""


@dataclass(eq=False)
class Member:
    name: str
    link: Link
    #: The local worker has none of its own: the config says which it serves.
    pools: frozenset[str]
    #: It may be given sealed inputs, secrets and git credentials.
    trusted: bool
    draining: bool = False
    #: Why it gets no work for now, if it keeps failing to start sandboxes.
    set_aside: str | None = None
    #: True if the worker has left a renewal unanswered.
    silent: bool = False
    #: Until then, on trio's clock, questions to many workers do not wait long for this one.
    slow_until: float = -math.inf
    removed: bool = False

    @property
    def client(self) -> Worker:
        return self.link.client

    @property
    def is_local(self) -> bool:
        return self.name == LOCAL

    @property
    def answers(self) -> bool:
        return self.link.id() is not None and self.link.in_contact and not (self.silent or self.removed)

    @property
    def availability(self) -> Availability:
        if not self.answers:
            return Availability.AWAY
        if self.draining:
            return Availability.DRAINING
        return Availability.SET_ASIDE if self.set_aside else Availability.READY


class Registry:
    def __init__(self) -> None:
        self._members: dict[str, Member] = {}
        #: Each is called with a member that has come, gone or changed.
        self.listeners: list[Callable[[Member], object]] = []

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self._members.values()))

    def get(self, name: str) -> Member | None:
        return self._members.get(name)

    def add(
        self, name: str, link: Link, pools: frozenset[str], trusted: bool, draining: bool = False
    ) -> Member:
        """Add a worker. Add those of an earlier daemon before the engine recovers, or their attempts are lost."""
        if name in self._members:
            raise ValueError(f"there is a worker {name!r} already")
        member = self._members[name] = Member(name, link, pools, trusted, draining)
        self.changed(name)
        return member

    def drain(self, name: str, draining: bool = True) -> None:
        """Drain a worker, or undo that. A draining worker gets no new work, and its idle sandboxes move."""
        self._members[name].draining = draining
        self.changed(name)

    def remove(self, name: str) -> None:
        """Remove a worker. Its attempts are lost at once."""
        member = self._members.pop(name)
        member.removed = True
        self._tell(member)

    def changed(self, name: str) -> None:
        if member := self._members.get(name):
            self._tell(member)

    def _tell(self, member: Member) -> None:
        for listener in self.listeners:
            listener(member)

    async def ask_each(
        self, ask: Callable[[Worker], Awaitable[T]], seconds: float, among: Container[str] | None = None
    ) -> dict[str, T]:
        """Ask every worker that is in contact, in parallel. Those that fail or take over `seconds` are left out.

        One that has lately been slow gets only `PROMPT_SECONDS`, unless no other is asked.
        """
        answers: dict[str, T] = {}
        asked = [member for member in self if member.answers and (among is None or member.name in among)]
        began = trio.current_time()

        async def ask_one(member: Member) -> None:
            is_hurried = len(asked) > 1 and began < member.slow_until
            patience = min(seconds, PROMPT_SECONDS) if is_hurried else seconds
            with trio.move_on_after(patience), _logging_failure(member):
                answers[member.name] = await ask(member.client)
            if trio.current_time() >= began + PROMPT_SECONDS and not member.is_local:
                member.slow_until = trio.current_time() + SLOW_SECONDS

        async with trio.open_nursery() as nursery:
            for member in asked:
                nursery.start_soon(ask_one, member)
        return answers

    async def trim_caches(self, group: str, limits: CacheLimits) -> None:
        """Trim every worker's cache. Only the local worker is told what to keep, since that names every tenant.

        The others are waited for only briefly: a trim that has begun goes on to its end.
        """
        unnamed = structs.replace(limits, keep=())

        async def trim(member: Member) -> None:
            seconds, its = (TRIM_SECONDS, limits) if member.is_local else (PROMPT_SECONDS, unnamed)
            with trio.move_on_after(seconds), _logging_failure(member):
                await member.client.trim_cache(group, its)

        async with trio.open_nursery() as nursery:
            for member in self:
                if member.answers:
                    nursery.start_soon(trim, member)


@contextmanager
def _logging_failure(member: Member) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        log.warning("a worker failed a call: %s", error, extra={"fields": {"worker": member.name}})
