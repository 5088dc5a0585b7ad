"""Tracks which token and person, within a tenant, the running task works for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pinfold.protocols.api.tenants import Opener


class Actor(NamedTuple):
    #: A token's id.
    token: str
    person: str
    #: A limited actor sees only its person's work, and changes nothing that the tenant shares.
    limited: bool = False


#: Set from a request's token, and for each attempt and job. Every transaction takes it along.
current_actor: ContextVar[Actor | None] = ContextVar("current_actor", default=None)


def is_limited() -> bool:
    """Whether the current token is limited. If so, look an id up in the store first: only the store knows owners."""
    return (actor := current_actor.get()) is not None and actor.limited


@contextmanager
def working_for(opener: Opener | None) -> Iterator[None]:
    """Act for the opener of a run or a job, with that person's secrets and snapshots but without a token's limit."""
    before = current_actor.set(Actor(opener.token, opener.person) if opener else None)
    try:
        yield
    finally:
        current_actor.reset(before)
