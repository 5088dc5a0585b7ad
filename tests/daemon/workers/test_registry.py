"""Questions to many workers, one of which is slow. On fake workers and the mock clock."""

import pytest
import trio

from pinfold.daemon.workers.registry import PROMPT_SECONDS, SLOW_SECONDS, Registry
from pinfold.protocols.placement import LOCAL
from pinfold.protocols.worker.specs import CacheKey, CacheLimits
from tests.support.fake_link import FakeLink
from tests.support.fake_worker import FakeWorker

KEY = CacheKey("npm", "default", "key")


class Worker(FakeWorker):
    delay = 0

    async def has_cache(self, key):
        await trio.sleep(self.delay)
        return True

    async def trim_cache(self, group, limits):
        self.limits = limits
        await trio.sleep(self.delay)


@pytest.fixture
def registry():
    registry = Registry()
    for name in (LOCAL, "good", "bad"):
        registry.add(name, FakeLink(Worker(None)), frozenset(), False)
    return registry


async def ask(registry, among=None):
    """Who answered, and how long that took."""
    began = trio.current_time()
    answers = await registry.ask_each(lambda worker: worker.has_cache(KEY), 10, among)
    return set(answers), pytest.approx(trio.current_time() - began)


@pytest.mark.parametrize("delay", [9, 1000])
async def test_a_slow_worker_is_waited_for_once_even_if_it_is_prompt_in_between(
    registry, autojump_clock, delay
):
    bad = registry.get("bad").client
    bad.delay = delay
    assert (await ask(registry))[1] == min(delay, 10)
    for _ in range(3):
        bad.delay = 0
        assert await ask(registry) == ({LOCAL, "good", "bad"}, 0)
        bad.delay = delay
        assert await ask(registry) == ({LOCAL, "good"}, PROMPT_SECONDS)
        await trio.sleep(SLOW_SECONDS / 2)


async def test_a_slow_worker_is_waited_for_if_it_alone_is_asked_and_once_it_is_forgiven(
    registry, autojump_clock
):
    registry.get("bad").client.delay = 5
    await ask(registry)
    assert await ask(registry, {"bad"}) == ({"bad"}, 5)
    await trio.sleep(SLOW_SECONDS)
    assert await ask(registry) == ({LOCAL, "good", "bad"}, 5)


async def test_a_sweep_waits_only_for_the_local_worker_which_alone_hears_what_to_keep(
    registry, autojump_clock
):
    registry.get(LOCAL).client.delay, registry.get("bad").client.delay = 30, 1000
    began = trio.current_time()
    await registry.trim_caches("npm", CacheLimits(1, keep=(KEY,)))
    assert trio.current_time() - began == pytest.approx(30)
    assert [member.client.limits.keep for member in registry] == [(KEY,), (), ()]
