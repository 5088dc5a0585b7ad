import pytest

from pinfold.isolation.images import depot as depot_module
from pinfold.isolation.images.depot import Depot, discard
from pinfold.isolation.images.layer import Size, unpack
from tests.support.images import entry, pack, tar

ONE, TWO = tar(entry("one")), tar(entry("two"))


@pytest.fixture
def depot(tmp_path):
    return Depot(tmp_path / "data", tmp_path / "cache")


def load(depot, *layers, **options):
    image = pack(base=None, layers=layers, **options)
    for digest in image.blobs:
        depot.put(image.read(digest))
    digest = depot.put(image.manifest)
    for layer in depot.manifest(digest).layers:
        if not depot.unpacked(layer.digest):
            folder = depot.new_folder()
            with depot.blob(layer.digest).open("rb") as source:
                depot.keep_layer(layer.digest, folder, unpack(source, folder, Size(2**30, 1000)))
    return depot.image(digest)


def names(image):
    return [[path.name for path in layer.iterdir()] for layer in image.layers]


def test_a_repeated_layer_is_stacked_once_at_its_highest_place(depot):
    assert names(load(depot, ONE, TWO, ONE)) == [["two"], ["one"]]


def test_an_opaque_root_hides_every_lower_layer(depot):
    assert names(load(depot, ONE, tar(entry(".wh..wh..opq"), entry("new")), TWO)) == [["new"], ["two"]]


def test_two_compressions_of_a_layer_share_one_folder(depot):
    assert load(depot, ONE, compression="+gzip").layers == load(depot, ONE, compression="+zstd").layers


def test_the_working_folder_is_absolute_and_malformed_variables_are_dropped(depot):
    image = load(depot, WorkingDir="app/../../srv/", Env=["A=1", "B", "=2"], Cmd=None)
    assert (image.workdir, image.env, image.cmd) == ("/srv", ("A=1",), ())


@pytest.mark.parametrize("synced", [True, False])
def test_after_a_reboot_only_a_synced_layer_is_trusted(depot, tmp_path, monkeypatch, synced):
    layer = depot.manifest(load(depot, ONE).digest).layers[0].digest
    depot.settle(age=-1 if synced else 3600)
    (tmp_path / "boot_id").write_text("another boot")
    monkeypatch.setattr(depot_module, "_BOOT_ID", tmp_path / "boot_id")
    assert bool(Depot(tmp_path / "data", tmp_path / "cache").unpacked(layer)) == synced


def test_setting_aside_keeps_what_a_wanted_image_shares(depot):
    kept, dropped = load(depot, ONE), load(depot, ONE, TWO)
    for path in depot.move_to_trash({kept.digest, *depot.manifest(kept.digest).blobs}):
        discard(path)
    assert depot.image(kept.digest) == kept
    assert not dropped.layers[1].exists()
    assert not depot.blob(dropped.digest).exists()
    assert not depot.orphans()
