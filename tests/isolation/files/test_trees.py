import errno
import gzip
import io
import os
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.isolation.files.safe_paths import MAX_DEPTH
from pinfold.isolation.files.trees import BadTree, Tree, check, pack, unpack

PLENTY = 10_000_000


def tar_of(*entries):
    """Each entry is (name, bytes) for a file, or (name, type, link target)."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for name, what, *target in entries:
            member = tarfile.TarInfo(name)
            if target:
                member.type, member.linkname = what, target[0]
                tar.addfile(member)
            else:
                member.size = len(what)
                tar.addfile(member, io.BytesIO(what))
    return out.getvalue()


def lay(data, folder, **limits):
    unpack(io.BytesIO(data), folder, owner=None, **{"max_bytes": PLENTY, **limits})


@pytest.fixture
def inside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").write_text("secret")
    (tmp_path / "inside").mkdir()
    yield tmp_path / "inside"
    assert {p.name: p.read_text() for p in (tmp_path / "outside").iterdir()} == {"secret": "secret"}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_folder_survives_the_round_trip(tmp_path, inside, compress):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / "résumé 日本").write_bytes(b"\0" * 700_000)
    (source / os.fsdecode(b"latin\xe9")).write_text("x")
    (source / "tool").write_text("#!/bin/sh")
    (source / "tool").chmod(0o4755)
    (source / "link").symlink_to("../outside")
    os.mkfifo(source / "fifo")
    pack(source, out := io.BytesIO(), max_bytes=PLENTY)
    assert b"secret" not in out.getvalue()
    lay(compress(out.getvalue()), inside)
    assert set(os.listdir(inside)) == set(os.listdir(source)) - {"fifo"}
    assert (inside / "résumé 日本").read_bytes() == b"\0" * 700_000
    assert (inside / "tool").stat().st_mode & 0o7777 == 0o755
    assert os.readlink(inside / "link") == "../outside"


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside/new", b"x")],
        [("a/../../outside/new", b"x")],
        [("way", tarfile.SYMTYPE, "../outside"), ("way/secret", b"x")],
        [("way", tarfile.SYMTYPE, "../outside"), ("way/new", tarfile.DIRTYPE, "")],
        [("copy", tarfile.LNKTYPE, "../outside/secret")],
        [("way", tarfile.SYMTYPE, "../outside/secret"), ("copy", tarfile.LNKTYPE, "way")],
        [("a/" * (MAX_DEPTH + 1) + "b", b"x")],
        [("n" * 300, b"x")],
        [("n" * 100_000, b"x")],
    ],
)
def test_a_tar_that_reaches_outside_or_too_far_is_refused(inside, entries):
    with pytest.raises(BadTree):
        lay(tar_of(*entries), inside)


def test_an_absolute_path_is_refused(inside):
    with pytest.raises(BadTree, match="leaves the folder"):
        lay(tar_of((str(inside.parent / "outside/new"), b"x")), inside)


def test_a_file_replaces_a_link_instead_of_writing_through_it(inside):
    lay(tar_of(("way", tarfile.SYMTYPE, "../outside/secret"), ("way", b"new")), inside)
    assert not (inside / "way").is_symlink()


def test_removal_does_not_pass_through_a_link(inside):
    (inside / "way").symlink_to("../outside")
    Tree(inside).remove("way/secret")
    assert (inside / "way/secret").exists()


def test_copies_of_hard_links_and_implied_folders_count_against_the_limits(inside):
    with pytest.raises(BadTree, match="1,500 bytes"):
        lay(tar_of(("a", b"x" * 1000), ("b", tarfile.LNKTYPE, "a")), inside, max_bytes=1500)
    with pytest.raises(BadTree, match="more than 3 files"):
        lay(tar_of(("p/q/r/s", b"")), inside, max_entries=3)


def test_a_sparse_file_counts_at_its_full_size(inside):
    with open(inside / "hole", "wb") as file:
        file.truncate(2**40)
    with pytest.raises(BadTree, match="bytes"):
        pack(inside, io.BytesIO(), max_bytes=PLENTY)


@pytest.mark.parametrize("length", [0, 100, 600, 1536, 1700])
def test_a_tar_that_is_cut_short_is_refused(inside, length):
    data = tar_of(("a", b"x" * 1000), ("b", b"y"))[:length]
    with pytest.raises(BadTree, match="not a readable tar"):
        check(io.BytesIO(data), max_bytes=PLENTY)
    with pytest.raises(BadTree, match="not a readable tar"):
        lay(data, inside)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.sampled_from([bytes, gzip.compress]), st.integers(0, 3000), st.binary(min_size=1, max_size=8))
def test_a_damaged_tar_is_refused_or_whole(compress, place, noise):
    data = bytearray(compress(tar_of(("é" * 80, b"x" * 600), ("b", tarfile.SYMTYPE, "a"))))
    place %= len(data)
    data[place : place + len(noise)] = noise
    try:
        check(io.BytesIO(data), max_bytes=PLENTY)
    except BadTree as refusal:
        assert str(refusal).endswith(".")  # noqa: PT017


def test_skipped_entries_are_not_written(inside):
    lay(tar_of(("./a/b", b"x" * 600), ("c", b"y")), inside, skip=lambda names: names[0] == "a")
    assert {path.name: path.read_bytes() for path in inside.iterdir()} == {"c": b"y"}


def test_the_folder_itself_may_be_a_link(tmp_path, inside):
    (tmp_path / "chosen").symlink_to(inside)
    lay(tar_of(("a/b", b"x")), tmp_path / "chosen")
    assert [entry.path for entry in Tree(tmp_path / "chosen").walk()] == ["a", "a/b"]


def test_a_file_that_becomes_a_fifo_during_a_walk_is_left_out(inside):
    lay(tar_of(("a", b"x"), ("b", b"y")), inside)

    def swap(path, is_folder):
        if path == "a":
            (inside / "a").unlink()
            os.mkfifo(inside / "a")
        return False

    assert [entry.path for entry in Tree(inside).walk(swap)] == ["b"]


def test_a_folder_that_is_too_deep_is_not_packed(inside):
    inside.joinpath(*"d" * MAX_DEPTH).mkdir(parents=True)
    with pytest.raises(BadTree, match="flatten"):
        pack(inside, io.BytesIO(), max_bytes=PLENTY)


@pytest.mark.parametrize("path", ["n" * 300, "n" * 300 + "/file"])
def test_a_refusal_keeps_the_systems_error_as_its_cause(inside, path):
    with pytest.raises(BadTree, match="Cannot write") as writing:
        Tree(inside).write(path, io.BytesIO(), 0o644)
    with pytest.raises(BadTree, match="Cannot read") as reading:
        list(Tree(inside).pick([path]))
    assert writing.value.__cause__.errno == errno.ENAMETOOLONG
    assert reading.value.__cause__.errno == errno.ENAMETOOLONG
