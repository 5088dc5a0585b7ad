"""What test_contract.py leaves out of the cache of folders: its sizes, its links and its past."""

import errno
import os
import time
from pathlib import Path

import pytest

from pinfold.isolation.worker.cache import FolderCache
from pinfold.protocols.ids import new_id
from pinfold.protocols.worker.errors import BadFiles
from pinfold.protocols.worker.facts import TreeSize
from pinfold.protocols.worker.specs import CacheKey, CacheLimits, CacheMount
from tests.support.real_worker import create, run

DAY = 86400


@pytest.fixture
def cache(tmp_path):
    return FolderCache(tmp_path / "folders")


@pytest.fixture
def key():
    return CacheKey("builds", "one", new_id("key"))


def npm(name, tenant="one"):
    return CacheKey("npm", tenant, name)


def install(cache, tmp_path, name, days_ago=0):
    (modules := tmp_path / name / "node_modules").mkdir(parents=True)
    (modules / "tool").write_bytes(b"x" * 100_000)
    (modules / "tool").chmod(0o755)
    (modules / "link").symlink_to("tool")
    assert cache.save(modules, npm(name), None, None)
    os.utime(tmp_path / "folders/npm/one" / name, (time.time() - days_ago * DAY,) * 2)


def test_a_folder_is_copied_when_scratch_is_another_filesystem(cache, tmp_path, monkeypatch):
    rename = Path.rename

    def across(source, target):
        if source.name == "node_modules":
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", across)
    install(cache, tmp_path, "key")
    link = cache.hold(npm("key")) / "link"
    assert link.readlink().name == "tool"
    assert (link.stat().st_size, link.stat().st_mode & 0o777) == (100_000, 0o755)


def test_an_install_is_synced_file_by_file_and_the_rest_of_the_host_is_not(cache, tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "sync", lambda: pytest.fail("the whole host was flushed"))
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.add(os.stat(fd if isinstance(fd, int) else fd.fileno()).st_ino)
    )
    install(cache, tmp_path, "a")
    entry = tmp_path / "folders/npm/one/a"
    assert synced >= {path.stat().st_ino for path in (entry, *entry.rglob("*"))}


def test_a_tenant_has_only_its_own_folders(cache, tmp_path):
    install(cache, tmp_path, "key")
    assert (cache.has(npm("key")), cache.has(npm("key", "two"))) == (True, False)


def test_trimming_takes_the_old_and_the_excess_but_nothing_in_use(cache, tmp_path):
    ages = {"new": 0, "recent": 1, "excess": 2, "old": 20, "mounted": 30}
    for name, days in ages.items():
        install(cache, tmp_path, name, days)

    def left(limits):
        cache.trim("npm", limits)
        return [name for name in ages if (tmp_path / "folders/npm/one" / name).exists()]

    os.utime(cache.hold(npm("mounted")).parent, (0, 0))
    assert left(CacheLimits(14 * DAY)) == ["new", "recent", "excess", "mounted"]
    cache.release(npm("mounted"))
    assert left(CacheLimits(14 * DAY, 250_000)) == ["new", "recent"]
    assert left(CacheLimits(0, 0, grace_seconds=DAY / 2)) == ["new"]


def test_the_first_releases_packages_are_adopted_and_its_other_caches_removed(cache, tmp_path):
    for folder in (
        "npm/one/key/node_modules/tool",
        "npm/.drafts/half/node_modules",
        "builds/one",
        "builtins/a",
    ):
        (tmp_path / folder).mkdir(parents=True)
    for entry in ("npm/one/key", "npm/.drafts/half"):
        (tmp_path / entry / "size").write_text("1")
    cache.adopt_released(tmp_path)
    cache.remove_orphans()
    assert os.listdir(cache.hold(npm("key"))) == ["tool"]
    assert os.listdir(tmp_path) == ["folders"]
    assert os.listdir(tmp_path / "folders/npm") == ["one"]
    assert os.listdir(tmp_path / "folders/.drafts") == []


@pytest.mark.parametrize("path", ["link", "link/missing"])
async def test_no_link_is_followed_to_a_folder_that_is_saved(real, worker, key, path):
    (outside := real.folder / new_id("outside")).mkdir()
    real.account.give(outside)
    await run(box := await create(worker), f"ln -s {outside} link")
    with pytest.raises(BadFiles, match="not a folder"):
        await box.save_cache("/tmp", path, key, None)
    assert not await worker.has_cache(key)
    assert os.listdir(outside) == []


async def test_a_missing_folder_is_saved_as_an_empty_one(worker, key):
    assert await (await create(worker)).save_cache("/tmp", "missing", key, None)
    assert await run(await create(worker, CacheMount("/cache", key)), "ls /cache") == b""


async def test_a_checkout_that_has_grown_too_large_is_dropped(worker, key):
    mount, limit = CacheMount("/cache", key, writable=True), TreeSize(100_000, 10)
    for size, saved in ((1, True), (200_000, False)):
        await run(box := await create(worker, mount), f"head -c {size} /dev/zero > /cache/{size}")
        assert await box.save_cache("/cache", "", key, limit) == saved
    assert not await worker.has_cache(key)


async def test_saving_a_checkout_again_changes_nothing(worker, key):
    box = await create(worker, CacheMount("/cache", key, writable=True))
    assert [await box.save_cache("/cache", "", key, None) for _ in range(2)] == [True, False]
    assert await worker.has_cache(key)
