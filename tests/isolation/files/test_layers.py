import io
import os
import tarfile

import pytest

from pinfold.isolation.files import layers

BLOCK = 4096


def saved(folder, max_hole_bytes=0):
    layers.write_layer(folder, out := io.BytesIO(), max_hole_bytes)
    return out.getvalue()


def files(layer):
    with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def scatter(path, blocks):
    with path.open("wb") as file:
        for block in blocks:
            os.pwrite(file.fileno(), b"x", block * BLOCK)
    return path.read_bytes()


def test_small_holes_are_not_written_out(tmp_path):
    (tmp_path / "empty").touch()
    os.truncate(tmp_path / "empty", 200 * BLOCK)
    content = scatter(tmp_path / "late", [200])
    assert len(layer := saved(tmp_path)) < 2 * BLOCK
    assert files(layer) == {"empty": bytes(200 * BLOCK), "late": content}


@pytest.mark.parametrize(("allowed", "kept"), [(4, "ab"), (3, "a"), (1, "")])
def test_a_file_in_too_many_pieces_has_its_smallest_holes_filled_up_to_a_limit(
    tmp_path, monkeypatch, allowed, kept
):
    monkeypatch.setattr(layers, "MAX_EXTENTS", 3)
    content, _ = (scatter(tmp_path / name, [0, 2, 500, 502, 1000]) for name in "ab")
    assert len(layer := saved(tmp_path, allowed * BLOCK)) < 16 * BLOCK
    assert files(layer) == dict.fromkeys(kept, content)


def test_a_sparse_file_with_over_eight_gigabytes_of_data_keeps_its_size():
    header = tarfile.TarInfo("é" * 200)
    header.size = 20 << 30
    archive = tarfile.TarFile(fileobj=io.BytesIO(layers.sparse_header(header, [(1 << 30, 10 << 30)])))
    found = archive.firstmember
    assert (found.name, found.size, found.sparse[0]) == ("é" * 200, 20 << 30, (1 << 30, 9 << 30))
    assert archive.offset - found.offset_data == 9 << 30


def test_a_table_of_users_that_would_stop_the_runtime_is_left_out(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_bytes(b"x" * 65536)
    (tmp_path / "etc/group").write_bytes(b"x\n" * 65536)
    with tarfile.open(fileobj=io.BytesIO(saved(tmp_path))) as archive:
        assert archive.getnames() == ["etc", "etc/group"]
