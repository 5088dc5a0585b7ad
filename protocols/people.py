"""Whom, within a tenant, the running task works for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pinfold.protocols.api.tenants import Opener


class Actor(NamedTuple):
    #: A token's id.
    token: str
    person: str
    #: It finds only its person's work, and changes nothing that the tenant shares.
    limited: bool = False


#: Set from a request's token, and for each attempt and job. Every transaction takes it along.
current_actor: ContextVar[Actor | None] = ContextVar("current_actor", default=None)


def is_limited() -> bool:
    """Memory does not know whose a thing is. While this is true, look an id up in the store first."""
    return (actor := current_actor.get()) is not None and actor.limited


@contextmanager
def working_for(opener: Opener | None) -> Iterator[None]:
    """The daemon's own work on a run or a job. It is not limited, and has that person's secrets and snapshots."""
    before = current_actor.set(Actor(opener.token, opener.person) if opener else None)
    try:
        yield
    finally:
        current_actor.reset(before)
