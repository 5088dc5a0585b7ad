import pytest

from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.worker.errors import BadImage, StartError
from pinfold.protocols.worker.facts import TreeSize
from tests.support.images import entry, tar
from tests.support.real_worker import create, run, sandbox_spec


async def test_a_layer_is_held_to_its_limit(real, worker):
    digest = real.add_blob(tar(entry("a", bytes(100_000))))
    with pytest.raises(BadImage, match="max_unpacked_mb"):
        await worker.unpack_layer(digest, TreeSize(50_000, 10))
    assert (await worker.unpack_layer(digest, TreeSize(200_000, 10))).bytes >= 100_000


async def test_an_image_that_is_missing_gives_no_sandbox(worker):
    with pytest.raises(StartError, match="image could not be prepared"):
        await create(worker, image=digest_of(b"missing"))


async def test_a_pruned_image_is_unpacked_again_when_it_is_next_used(real, worker):
    await run(await worker.create("box", spec := sandbox_spec()), "exit 0")
    worker.destroy("box")
    await worker.prune_images([spec.image], [])
    assert not list((real.state / "cache/layers").glob("[!.]*"))
    assert await run(await create(worker), "echo again") == b"again\n"
