import errno
import os
import time
from pathlib import Path

import pytest

from pinfold.daemon.areas.gates.cache import DependencyCache
from pinfold.isolation.files.trees import BadTree

DAY = 86400


@pytest.fixture
def cache(tmp_path):
    return DependencyCache(tmp_path / "cache")


def install(cache, tmp_path, key, days_ago=0):
    (modules := tmp_path / key / "node_modules").mkdir(parents=True)
    (modules / "tool").write_bytes(b"x" * 100_000)
    (modules / "tool").chmod(0o755)
    (modules / "link").symlink_to("tool")
    cache.keep("one", key, modules.parent, None)
    os.utime(cache.modules("one", key).parent, (time.time() - days_ago * DAY,) * 2)


def test_an_install_is_copied_when_scratch_is_another_filesystem(cache, tmp_path, monkeypatch):
    rename = Path.rename

    def across(source, target):
        if source.name == "node_modules":
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", across)
    install(cache, tmp_path, "key")
    link = cache.modules("one", "key") / "link"
    assert (link.readlink().name, link.stat().st_size, link.stat().st_mode & 0o777) == (
        "tool",
        100_000,
        0o755,
    )
    assert (cache.has("one", "key"), cache.has("two", "key")) == (True, False)


def test_a_link_in_place_of_node_modules_is_never_kept(cache, tmp_path):
    (tmp_path / "node_modules").symlink_to(tmp_path)
    with pytest.raises(BadTree, match="not a folder"):
        cache.keep("one", "key", tmp_path, None)
    assert not cache.has("one", "key")


def test_trimming_takes_the_old_and_the_excess_but_nothing_in_use(cache, tmp_path):
    ages = {"new": 0, "recent": 1, "excess": 2, "old": 20, "pinned": 30}
    for key, days in ages.items():
        install(cache, tmp_path, key, days)

    def left():
        return [key for key in ages if cache.modules("one", key).exists()]

    with cache.pinned("one", "pinned"):
        cache.trim(14 * DAY, 10**9)
        assert left() == ["new", "recent", "excess", "pinned"]
    cache.trim(14 * DAY, 250_000)
    assert left() == ["new", "recent"]
