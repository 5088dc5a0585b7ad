"""One lock or semaphore for each key, such as a tenant or a digest."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class ByKey(Generic[K, V]):
    """`async with locks[key]`. A value lasts only while someone holds or awaits it, so keys never pile up."""

    def __init__(self, make: Callable[[], V]) -> None:
        self._make = make
        self._values: WeakValueDictionary[K, V] = WeakValueDictionary()

    def __getitem__(self, key: K) -> V:
        if (value := self._values.get(key)) is None:
            value = self._values[key] = self._make()
        return value
