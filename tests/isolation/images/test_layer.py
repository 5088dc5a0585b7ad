import gzip
import io
import os
import stat
import subprocess
import tarfile
import tempfile
from pathlib import Path
from tarfile import BLKTYPE, CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.isolation.files import ids
from pinfold.isolation.files.tar_stream import CHUNK_BYTES
from pinfold.isolation.images.layer import OPAQUE, unpack
from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.worker.errors import BadImage
from pinfold.protocols.worker.facts import TreeSize
from tests.support.images import COMPRESSORS, entry, tar

ROOMY = TreeSize(bytes=1 << 26, files=1000)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def unpacked(data, parent, limit=ROOMY):
    (root := parent / "root").mkdir()
    return root, unpack(io.BufferedReader(io.BytesIO(data)), root, limit)


def snapshot(folder):
    """Any change to a file, even a new hard link to it, moves its ctime."""
    return {path: path.lstat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


def neighbour(parent):
    (outside := parent / "outside").mkdir()
    (outside / "secret").write_text("secret")
    return outside


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_compression_gives_the_same_files_and_diff_id(tmp_path, compression):
    content = os.urandom(CHUNK_BYTES) + bytes(3 * CHUNK_BYTES)
    layer = tar(entry("./a/big", content, mode=0o640, mtime=1234), entry("/ü", b"x"))
    root, result = unpacked(COMPRESSORS[compression](layer), tmp_path)
    assert result.diff_id == digest_of(layer)
    assert (root / "a/big").read_bytes() == content
    assert ((root / "a/big").stat().st_mode & 0o7777, (root / "a/big").stat().st_mtime) == (0o640, 1234)
    assert (root / "ü").read_bytes() == b"x"


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_layer_may_be_compressed_in_several_pieces(tmp_path, compress):
    layer = tar(entry("a", b"1" * 3000), entry("b", b"2"))
    root, result = unpacked(compress(layer[:700]) + compress(layer[700:]), tmp_path)
    assert (result.diff_id, (root / "b").read_bytes()) == (digest_of(layer), b"2")


@pytest.mark.parametrize("layer", [b"", bytes(1024), gzip.compress(bytes(1024))], ids=range(3))
def test_an_empty_layer_is_an_empty_folder(tmp_path, layer):
    assert not list(unpacked(layer, tmp_path)[0].iterdir())


def test_owners_are_shifted_and_one_out_of_range_becomes_nobody(tmp_path):
    layer = tar(
        entry("d", type=DIRTYPE, uid=5, gid=6, mode=0o1777, mtime=99),
        entry("d/far", uid=172761424, gid=172761424),
        entry("d/link", type=SYMTYPE, linkname="/nowhere", uid=7),
        entry("implied/file"),
    )
    root, _ = unpacked(layer, tmp_path)
    folder = (root / "d").stat()
    assert (folder.st_uid, folder.st_gid) == (ids.host_id(5), ids.host_id(6))
    assert (folder.st_mode & 0o7777, folder.st_mtime) == (0o1777, 99)
    assert (root / "d/far").stat().st_uid == ids.host_id(ids.NOBODY)
    assert (root / "d/link").lstat().st_uid == ids.host_id(7)
    assert (root / "implied").stat().st_uid == ids.host_id(0)


def test_set_id_bits_and_extended_attributes_are_dropped(tmp_path):
    steer = {"SCHILY.xattr.user.overlay.opaque": "y", "SCHILY.xattr.user.overlay.redirect": "/etc"}
    root, _ = unpacked(tar(entry("su", mode=0o6755), entry("d", type=DIRTYPE, pax_headers=steer)), tmp_path)
    assert (root / "su").stat().st_mode & 0o7777 == 0o755
    assert not [name for name in os.listxattr(root / "d") if name.startswith("user.")]


def test_a_hard_link_shares_its_file(tmp_path):
    root, _ = unpacked(tar(entry("a/one", b"1"), entry("b/two", type=LNKTYPE, linkname="./a/one")), tmp_path)
    assert (root / "a/one").samefile(root / "b/two")


def test_a_whiteout_becomes_the_device_that_overlayfs_reads(tmp_path):
    root, _ = unpacked(tar(entry("d/.wh.gone")), tmp_path)
    assert [path.name for path in (root / "d").iterdir()] == ["gone"]
    assert stat.S_ISCHR((root / "d/gone").lstat().st_mode)
    assert (root / "d/gone").lstat().st_rdev == 0


@pytest.mark.parametrize("whiteout", ["d/.wh..wh..opq", ".wh.d"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_whiteout_spares_the_files_of_its_own_layer(tmp_path, whiteout, order):
    root, _ = unpacked(tar(*[entry("d/kept", b"1"), entry(whiteout)][::order]), tmp_path)
    assert [path.name for path in (root / "d").iterdir()] == ["kept"]
    assert os.getxattr(root / "d", OPAQUE) == b"y"


def test_a_base_images_own_dev_is_skipped(tmp_path):
    root, _ = unpacked(tar(entry("dev/null", type=CHRTYPE, devmajor=1, devminor=3), entry("a")), tmp_path)
    assert [path.name for path in root.rglob("*")] == ["a"]


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_a_sparse_file_keeps_its_content_and_counts_at_its_full_size(tmp_path, form):
    with (tmp_path / "holey").open("wb") as file:
        file.seek(1 << 21)
        file.write(b"middle")
        file.truncate(1 << 22)
    layer = subprocess.check_output(["tar", "-cS", f"--format={form}", "holey"], cwd=tmp_path)
    assert len(layer) < 1 << 16
    root, _ = unpacked(layer, tmp_path)
    assert (root / "holey").read_bytes() == (tmp_path / "holey").read_bytes()
    with pytest.raises(BadImage, match="max_unpacked_mb"):
        unpacked(layer, root, TreeSize(1 << 21, 10))


def link(name, target, kind=SYMTYPE):
    return entry(name, type=kind, linkname=str(target))


HOSTILE = {
    "parent path": (lambda out: [entry("../outside/new")], "leads out"),
    "buried parent path": (lambda out: [entry("a/../../outside/new")], "leads out"),
    "through an absolute link": (lambda out: [link("a", out), entry("a/new")], "through a link"),
    "through a relative link": (lambda out: [link("a", "../outside"), entry("a/b/new")], "through a link"),
    "folder swapped for a link": (
        lambda out: [entry("a/one"), link("a", out), entry("a/new")],
        "through a link",
    ),
    "whiteout through a link": (lambda out: [link("a", out), entry("a/.wh.secret")], "through a link"),
    "whiteout of the parent": (lambda out: [entry(".wh...")], "names no file"),
    "hard link out": (lambda out: [link("a", "../outside/secret", LNKTYPE)], "leads out"),
    "absolute hard link": (lambda out: [link("a", out / "secret", LNKTYPE)], "same layer"),
    "hard link through a link": (lambda out: [link("a", out), link("b", "a/secret", LNKTYPE)], "same layer"),
    "root as a link": (lambda out: [link(".", out)], "root is not a folder"),
    "character device": (lambda out: [entry("null", type=CHRTYPE, devmajor=1, devminor=3)], "is a device"),
    "block device": (lambda out: [entry("disk", type=BLKTYPE, devmajor=7)], "is a device"),
    "deep path": (lambda out: [entry("a/" * 300 + "b")], "too deep"),
    "long name": (lambda out: [entry("a" * 300)], "cannot be made"),
    "huge header": (lambda out: [entry("a", pax_headers={"x": "y" * (2 << 20)})], "tar header"),
    "many files": (lambda out: [entry(f"f{n}") for n in range(1001)], "max_files"),
    "many implied folders": (lambda out: [entry(f"{n}/" * 200 + "f") for n in range(6)], "max_files"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_layer_is_refused_with_nothing_written_outside(tmp_path, name):
    outside = neighbour(tmp_path)
    before = snapshot(outside)
    entries, reason = HOSTILE[name]
    with pytest.raises(BadImage, match=reason):
        unpacked(tar(*entries(outside)), tmp_path)
    assert snapshot(outside) == before


def test_a_file_replaces_a_link_and_does_not_write_through_it(tmp_path):
    outside = neighbour(tmp_path)
    root, _ = unpacked(tar(link("a", outside / "secret"), entry("a", b"mine")), tmp_path)
    assert ((root / "a").read_text(), (outside / "secret").read_text()) == ("mine", "secret")


@pytest.mark.parametrize("compression", ["+gzip", "+zstd"])
def test_a_bomb_stops_at_the_limit(tmp_path, compression):
    with pytest.raises(BadImage, match="max_unpacked_mb"):
        unpacked(COMPRESSORS[compression](tar(entry("a", bytes(1 << 24)))), tmp_path, TreeSize(1 << 21, 10))
    assert (tmp_path / "root/a").stat().st_size <= 1 << 21


WHOLE = tar(entry("a", b"1" * 600), entry("b" * 150, b"2"), link("c", "a"))


@pytest.mark.parametrize(
    "data",
    [WHOLE[:700], gzip.compress(WHOLE)[:-9], b"not a tar archive", WHOLE[:1536] + b"?" * 512 + WHOLE[1536:]],
    ids=["cut tar", "cut gzip", "text", "damaged header"],
)
def test_a_damaged_layer_is_refused(tmp_path, data):
    with pytest.raises(BadImage):
        unpacked(data, tmp_path)


STEPS = st.sampled_from(["a", "a", "a", "b", "b", "secret", ".", "", "..", ".wh.a", ".wh..wh..opq"])
PATHS = st.lists(STEPS, min_size=1, max_size=3).map("/".join)
KINDS = st.sampled_from([tarfile.REGTYPE, DIRTYPE, SYMTYPE, SYMTYPE, LNKTYPE, FIFOTYPE])
TARGETS = PATHS | st.sampled_from(["../outside", "../../outside", "../outside/secret"])


@SEEDED
@given(st.lists(st.tuples(PATHS, KINDS, TARGETS), max_size=8))
def test_no_order_of_entries_touches_anything_outside(entries):
    with tempfile.TemporaryDirectory() as name:
        outside = neighbour(parent := Path(name))
        before, descriptors = snapshot(outside), len(os.listdir("/proc/self/fd"))
        try:
            unpacked(tar(*(link(path, target, kind) for path, kind, target in entries)), parent)
        except BadImage as refusal:
            assert str(refusal)  # noqa: PT017
        assert snapshot(outside) == before
        assert sorted(os.listdir(parent)) == ["outside", "root"]
        assert len(os.listdir("/proc/self/fd")) <= descriptors


@SEEDED
@given(st.dictionaries(st.integers(0, 4095), st.integers(0, 255), max_size=6), st.booleans())
def test_damaged_bytes_are_refused_or_unpacked_under_their_own_diff_id(changes, mend_checksums):
    data = bytearray(WHOLE)
    for place, byte in changes.items():
        data[place] = byte
    for start in (0, 1536, 2560, 3584) if mend_checksums else ():
        data[start + 148 : start + 156] = b" " * 8
        data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    with tempfile.TemporaryDirectory() as name:
        try:
            _, result = unpacked(bytes(data), Path(name))
        except BadImage:
            return
    assert result.diff_id == digest_of(data)
