import json

import pytest

from pinfold.protocols.oci.manifests import choose, encode, parse_config, parse_manifest
from pinfold.protocols.problems import Problem
from tests.support.images import index, pack

IMAGE = pack({"a": "1"}, base=None, architecture="amd64")
DOCUMENT = json.loads(IMAGE.manifest)
LAYER = DOCUMENT["layers"][0]


def chosen(*platforms):
    images = {platform: pack({"name": platform}, base=None) for platform in platforms}
    digest = choose(parse_manifest(index(images).manifest), "amd64").digest
    return next(platform for platform, image in images.items() if image.digest == digest)


def test_an_index_gives_the_variant_that_every_processor_runs():
    offered = ("unknown/unknown", "windows/amd64", "linux/arm64", "linux/amd64/v3", "linux/amd64")
    assert chosen(*offered) == "linux/amd64"


def test_an_index_without_this_platform_names_those_that_it_has():
    with pytest.raises(Problem, match="is for linux/arm64/v8, not linux/amd64"):
        chosen("linux/arm64/v8", "unknown/unknown")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"schemaVersion": 1}, "schema version 2"),
        ({"manifests": []}, "both an index and an image"),
        ({"config": DOCUMENT["config"] | {"mediaType": "application/x-helm"}}, "not a container image"),
        ({"config": DOCUMENT["config"] | {"size": 1 << 30}}, "config is larger"),
        ({"layers": [LAYER] * 129}, "129 layers"),
        ({"layers": [LAYER, LAYER | {"size": 1}]}, "two sizes"),
        ({"layers": [LAYER | {"digest": "sha256:../../admin.token"}]}, r"layers\[0\].digest"),
        ({"layers": [LAYER | {"digest": LAYER["digest"] + "\n"}]}, r"layers\[0\].digest"),
        ({"layers": [LAYER | {"size": -1}]}, r"layers\[0\].size"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_fault(change, reason):
    with pytest.raises(Problem, match=reason):
        parse_manifest(encode(DOCUMENT | change))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architecture": "s390x"}, "linux/s390x"),
        ({"rootfs": {"diff_ids": []}}, "number of layers"),
        ({"config": {"Cmd": ["a\0b"]}}, "NUL"),
    ],
)
def test_a_bad_config_is_refused_with_its_fault(change, reason):
    config = json.loads(IMAGE.read(DOCUMENT["config"]["digest"]))
    with pytest.raises(Problem, match=reason):
        parse_config(encode(config | change), parse_manifest(IMAGE.manifest), "amd64")
