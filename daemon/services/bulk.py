"""Writes too large for one transaction, which every other write would wait behind. They go in steps, in turns."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from pinfold.isolation.sharing.turns import turn
from pinfold.protocols.limits import MB
from pinfold.store.blobs import Blob
from pinfold.store.db import Db

#: What one step writes or deletes: so many rows; or so many blobs, with so much content in their rows.
STEP_ROWS = 250
STEP_BLOBS = 100
STEP_BYTES = MB

#: A blob, and the id of the run that is to refer to it.
Owned = tuple[str, Blob]


class Writer(Protocol):
    """The store, or a request."""

    async def write(self, function: Callable[[Db], int]) -> int: ...


async def write_until_done(store: Writer, step: Callable[[Db], int]) -> None:
    """Repeat `step`, each time in its own transaction, until it returns that it did nothing."""
    while True:
        async with turn():
            if not await store.write(step):
                return


def in_steps(blobs: Iterable[Owned]) -> Iterator[list[Owned]]:
    step: list[Owned] = []
    size = 0
    for owner, blob in blobs:
        if len(step) == STEP_BLOBS or size >= STEP_BYTES:
            yield step
            step, size = [], 0
        step.append((owner, blob))
        size += len(blob.content or b"")
    if step:
        yield step
