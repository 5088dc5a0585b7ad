"""Tasks that wait for news of something with an id."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Waiter(Generic[T]):
    def __init__(self) -> None:
        self.woken = trio.Event()
        self.value: T | None = None

    async def wait(self, timeout: float = math.inf) -> T | None:
        with trio.move_on_after(timeout):
            await self.woken.wait()
        return self.value


class Waiting(Generic[T]):
    def __init__(self) -> None:
        self._waiters: dict[str, set[Waiter[T]]] = {}

    @contextmanager
    def on(self, key: str) -> Iterator[Waiter[T]]:
        """Enter this before looking at the stored state, so that no news falls in between."""
        waiter: Waiter[T] = Waiter()
        self._waiters.setdefault(key, set()).add(waiter)
        try:
            yield waiter
        finally:
            self._waiters[key].remove(waiter)
            if not self._waiters[key]:
                del self._waiters[key]

    def wake(self, key: str, value: T | None) -> None:
        for waiter in self._waiters.get(key, ()):
            waiter.value = value
            waiter.woken.set()
