"""Long work in a thread goes in slices. Every thread needs the one interpreter, so a busy one slows all requests."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.protocols.sharing import SLICE_SECONDS, Pace


class _Slice(threading.local):
    #: None outside `sliced`.
    tenant: str | None = None
    ends_at = 0.0
    cpu_before = 0.0


_slice = _Slice()
_pace = Pace()
_charging = threading.Lock()


@contextmanager
def sliced(tenant: str) -> Iterator[None]:
    """Mark a block of bulk work, in its thread, so that `give_way` can make it rest."""
    _slice.tenant = tenant
    _begin()
    try:
        yield
    finally:
        _charge(tenant)
        _slice.tenant = None


def give_way() -> None:
    """Call this in each round of a long loop. Inside `sliced` it may sleep; elsewhere it does nothing."""
    if (tenant := _slice.tenant) is not None and time.monotonic() >= _slice.ends_at:
        _charge(tenant)
        if seconds := rest(tenant):
            time.sleep(seconds)
        _begin()


def rest(tenant: str) -> float:
    return _pace.rest(tenant, time.monotonic())


def _begin() -> None:
    _slice.ends_at, _slice.cpu_before = time.monotonic() + SLICE_SECONDS, time.thread_time()


def _charge(tenant: str) -> None:
    with _charging:
        _pace.charge(tenant, time.thread_time() - _slice.cpu_before, time.monotonic())
