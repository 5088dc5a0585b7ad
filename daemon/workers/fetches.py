"""What a worker on another host may fetch for one call in flight, and what it has fetched so far."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from pinfold.protocols.worker.needs import Blob, Needs

_listener = ContextVar[Callable[[], None] | None]("fetch_listener", default=None)


@contextmanager
def noting_progress(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` for each new range that a worker fetches for a call that is made within the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@dataclass(slots=True)
class Fetch:
    needs: Needs
    #: The ranges that have been sent, each as its blob and its number there.
    sent: set[tuple[Blob, int]] = field(default_factory=set)
    on_progress: Callable[[], None] | None = field(default_factory=_listener.get)
