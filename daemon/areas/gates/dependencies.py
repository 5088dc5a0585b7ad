"""Installed dependencies, kept in the worker's cache for each tenant so that a second entry installs nothing."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pinfold.daemon.config.gates import GateSettings
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.interface import Worker
from pinfold.protocols.worker.specs import CacheKey, CacheLimits

MODULES = "node_modules"
#: What was used this recently stays, whatever the limits: after a restart its gate may not have resumed yet.
GRACE_SECONDS = 3600

_GROUP = "npm"
_DAY_SECONDS = 86_400


def cache_key(tenant: str, key: str) -> CacheKey:
    return CacheKey(_GROUP, tenant, key)


class Dependencies:
    def __init__(self, worker: Worker, settings: Callable[[], GateSettings]) -> None:
        self._worker = worker
        self._settings = settings
        self._pinned: Counter[CacheKey] = Counter()

    async def installed(self, tenant: str, key: str) -> bool:
        return await self._worker.has_cache(cache_key(tenant, key))

    @contextmanager
    def pinned(self, tenant: str, key: str) -> Iterator[None]:
        pin = Counter([cache_key(tenant, key)])
        self._pinned += pin
        try:
            yield
        finally:
            self._pinned -= pin

    async def sweep(self) -> None:
        settings = self._settings()
        limits = CacheLimits(
            settings.cache_days * _DAY_SECONDS, settings.cache_mb * MB, tuple(self._pinned), GRACE_SECONDS
        )
        await self._worker.trim_cache(_GROUP, limits)
