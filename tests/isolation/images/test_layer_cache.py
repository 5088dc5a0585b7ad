import io

import pytest

from pinfold.isolation.images import layer_cache
from pinfold.isolation.images.layer import unpack
from pinfold.isolation.images.layer_cache import LayerCache
from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.worker.errors import BadImage
from pinfold.protocols.worker.facts import TreeSize
from tests.support.images import COMPRESSORS, entry, tar

ONE, TWO = tar(entry("one")), tar(entry("two"))


@pytest.fixture
def cache(tmp_path):
    return LayerCache(tmp_path / "layers")


def keep(cache, layer, compression="+gzip"):
    """Gives the digest of the packed layer."""
    packed = COMPRESSORS[compression](layer)
    if not cache.unpacked(digest := digest_of(packed)):
        folder, source = cache.new_folder(), io.BufferedReader(io.BytesIO(packed))
        cache.keep_layer(digest, folder, unpack(source, folder, TreeSize(2**30, 1000)))
    return digest


def stack(cache, *layers, compression="+gzip"):
    return cache.stack([keep(cache, layer, compression) for layer in layers], list(map(digest_of, layers)))


def names(folders):
    return [[path.name for path in folder.iterdir()] for folder in folders]


def test_a_repeated_layer_is_stacked_once_at_its_highest_place(cache):
    assert names(stack(cache, ONE, TWO, ONE)) == [["two"], ["one"]]


def test_an_opaque_root_hides_every_lower_layer(cache):
    assert names(stack(cache, ONE, tar(entry(".wh..wh..opq"), entry("new")), TWO)) == [["new"], ["two"]]


def test_two_compressions_of_a_layer_share_one_folder(cache):
    assert stack(cache, ONE, compression="+gzip") == stack(cache, ONE, compression="+zstd")


def test_a_config_cannot_name_a_layer_that_its_image_does_not_have(cache):
    keep(cache, TWO)
    with pytest.raises(BadImage, match="not the one"):
        cache.stack([keep(cache, ONE)], [digest_of(TWO)])


@pytest.mark.parametrize("synced", [True, False])
def test_after_a_reboot_only_a_synced_layer_is_trusted(cache, tmp_path, monkeypatch, synced):
    digest = keep(cache, ONE)
    cache.sync(age=-1 if synced else 3600)
    (tmp_path / "boot_id").write_text("another boot")
    monkeypatch.setattr(layer_cache, "_BOOT_ID", tmp_path / "boot_id")
    assert bool(LayerCache(cache.folder).unpacked(digest)) == synced


def test_only_what_no_wanted_blob_needs_goes_to_the_trash(cache):
    kept, dropped = keep(cache, ONE), keep(cache, TWO)
    trash = cache.move_to_trash({kept})
    assert cache.unpacked(kept)
    assert not cache.unpacked(dropped)
    assert names(path for path in trash if path.is_dir()) == [["two"]]
    assert sorted(cache.orphans()) == sorted(trash)
