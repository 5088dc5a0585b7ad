import os
import shutil

import pytest

from pinfold.isolation.files.safe_paths import MAX_DEPTH, TooDeep, TooManyEntries, walk, walk_with_parents

either_order = pytest.mark.parametrize("ordered", [True, False])


def fill(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def paths(root, *arguments, **options):
    return [entry.path for entry in walk(root, *arguments, **options)]


def test_entries_come_in_name_order_with_a_folder_before_its_content(tmp_path):
    fill(tmp_path, "top/c", "top/a/z", "top/a/y", "top/b", "other")
    assert paths(tmp_path, "top") == ["top/a", "top/a/y", "top/a/z", "top/b", "top/c"]


def test_an_unordered_walk_finds_the_same_entries(tmp_path):
    fill(tmp_path, "c", "a/z", "a/y", "b")
    assert sorted(paths(tmp_path, ordered=False)) == ["a", "a/y", "a/z", "b", "c"]


@either_order
def test_a_link_is_listed_and_not_followed(tmp_path, ordered):
    fill(tmp_path, "outside/secret")
    (tmp_path / "inside").mkdir()
    (tmp_path / "inside/link").symlink_to("../outside")
    assert paths(tmp_path / "inside", ordered=ordered) == ["link"]


@either_order
def test_what_is_deleted_during_a_walk_is_left_out(tmp_path, ordered):
    fill(tmp_path, "top/a/1", "top/b/1", "top/c/1")
    entries = walk(tmp_path / "top", ordered=ordered)
    next(entries)
    shutil.rmtree(tmp_path / "top")
    assert list(entries) == []


@either_order
def test_a_folder_that_becomes_a_link_during_a_walk_is_not_entered(tmp_path, ordered):
    fill(tmp_path, "outside/secret", "inside/a/1")
    entries = walk(tmp_path / "inside", ordered=ordered)
    assert next(entries).is_folder
    (tmp_path / "inside/a").rename(tmp_path / "moved")
    (tmp_path / "inside/a").symlink_to("../outside")
    assert [entry.path for entry in entries if entry.path != "a"] == []


@either_order
def test_depth_is_bounded(tmp_path, ordered):
    fill(tmp_path, "d/" * (MAX_DEPTH - 1) + "file")
    assert len(paths(tmp_path, ordered=ordered)) == MAX_DEPTH
    (tmp_path / ("d/" * MAX_DEPTH)).mkdir()
    with pytest.raises(TooDeep):
        paths(tmp_path, ordered=ordered)


@either_order
def test_entries_are_bounded(tmp_path, ordered):
    fill(tmp_path, "a/1", "b")
    assert len(paths(tmp_path, "", 3, ordered=ordered)) == 3
    with pytest.raises(TooManyEntries, match="more than 2"):
        paths(tmp_path, "", 2, ordered=ordered)


@either_order
def test_a_walk_that_is_given_up_leaves_no_descriptor_open(tmp_path, ordered):
    fill(tmp_path, "a/b/c/1")
    before = set(os.listdir("/proc/self/fd"))
    entries = walk(tmp_path, ordered=ordered)
    while next(entries).is_folder:
        pass
    entries.close()
    assert set(os.listdir("/proc/self/fd")) <= before


def test_a_skipped_folder_is_not_entered(tmp_path):
    fill(tmp_path, "a/1", "b/1")
    found = walk_with_parents(tmp_path, skip=lambda path, is_folder: is_folder and path == "a")
    assert [entry.path for _, entry in found] == ["b", "b/1"]
