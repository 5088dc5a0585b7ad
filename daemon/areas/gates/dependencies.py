"""Installed dependencies, kept in workers' caches for each tenant so that a second entry installs nothing."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

from pinfold.daemon.config.gates import GateSettings
from pinfold.daemon.workers.registry import Registry
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.specs import CacheKey, CacheLimits

MODULES = "node_modules"
#: What was used this recently stays, whatever the limits: after a restart its gate may not have resumed yet.
GRACE_SECONDS = 3600
#: A worker that takes longer to say what it has is taken to have nothing.
ASK_SECONDS = 10

_GROUP = "npm"
_DAY_SECONDS = 86_400


def cache_key(tenant: str, key: str) -> CacheKey:
    return CacheKey(_GROUP, tenant, key)


class Dependencies:
    def __init__(self, workers: Registry, settings: Callable[[], GateSettings]) -> None:
        self._workers = workers
        self._settings = settings
        self._pinned: Counter[CacheKey] = Counter()

    async def holder(self, tenant: str, key: str, among: Container[str]) -> str | None:
        """Return one of these workers that has the dependencies installed, or None."""
        wanted = cache_key(tenant, key)
        answers = await self._workers.ask_each(lambda worker: worker.has_cache(wanted), ASK_SECONDS, among)
        return min((name for name, has in answers.items() if has), default=None)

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
        await self._workers.trim_caches(_GROUP, limits)
