import os

import pytest

from pinfold.daemon.areas.builds.cache import LayerCaches

DISK = 1 << 20


@pytest.fixture
def caches(tmp_path):
    return LayerCaches(tmp_path)


async def leave(caches, name, size=1, *, empty=False):
    """As a build that adds one file. Gives what it found."""
    async with caches.lend("tenant", name, DISK, empty=empty) as loan:
        found = os.listdir(loan.folder)
        (loan.folder / name).write_bytes(b"x" * size)
        loan.sound = True
    return found


async def test_a_cache_that_is_out_while_an_empty_one_is_asked_for_never_comes_back(caches):
    await leave(caches, "spoiled")
    earlier = caches.lend("tenant", "earlier", DISK, empty=False)
    (await earlier.__aenter__()).sound = True
    async with caches.lend("tenant", "clean", DISK, empty=True) as loan:
        await earlier.__aexit__(None, None, None)
        (loan.folder / "clean").touch()
        loan.sound = True
    assert await leave(caches, "next") == ["clean"]


async def test_a_cache_is_dropped_once_it_is_large_or_old(caches):
    await leave(caches, "small")
    caches.sweep(60)
    assert await leave(caches, "large", DISK) == ["small"]
    assert await leave(caches, "old") == []
    caches.sweep(-1)
    assert await leave(caches, "last") == []
