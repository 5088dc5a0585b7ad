"""Races, with each step put at the worst moment."""

import contextlib

import pytest
import trio

from pinfold.daemon.config.images import ImagesConfig
from pinfold.daemon.services.disk import DiskSpace
from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.daemon.services.images.loader import ImageLoader
from pinfold.isolation.files.space import DiskFloor
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.oci.references import Reference
from pinfold.store import images, runs
from pinfold.store.runs import RunRecord
from pinfold.store.store import open_store


class NoLayers:
    async def prune_images(self, removed, wanted_blobs):
        assert not removed


def arrive(db, digest, source):
    db.run("INSERT OR IGNORE INTO tenants (name, created_at) VALUES ('a', '')")
    images.enqueue(db, digest, {})
    images.refer(db, "a", Reference("host", "image").pinned(digest), digest, source)


def test_an_import_that_ends_during_a_collection_keeps_its_files(tmp_path):
    blob_store = ImageBlobStore(tmp_path / "images")
    kept, litter = blob_store.put(b"kept"), blob_store.put(b"litter")

    async def race():
        async with open_store(tmp_path / "db") as store, contextlib.AsyncExitStack() as importing:
            disk, read = DiskSpace(tmp_path, DiskFloor(0), 0), store.read
            loader = ImageLoader(None, ImagesConfig, store, blob_store, NoLayers(), disk, pytest.fail)
            await importing.enter_async_context(loader.pinned([kept]))

            async def overtaken(function):
                stale = await read(function)
                await store.write(lambda db: arrive(db, kept, "import"))
                await importing.aclose()
                return stale

            store.read = overtaken
            await loader.collect()

    trio.run(race)
    assert (blob_store.blob(kept).exists(), blob_store.blob(litter).exists()) == (True, False)


def test_a_failed_pull_gains_nothing_from_an_import_of_its_digest(tmp_path):
    digest, shape = f"sha256:{'1' * 64}", Shape("any", 1, 1, 1)

    def story(db):
        arrive(db, digest, "registry")
        assert images.is_awaited(db, digest)
        images.fail(db, digest, "404", transient=False)
        assert not images.is_awaited(db, digest)
        runs.add(db, RunRecord("run_1", "a", Kind.COMMAND, "command", "", digest, shape, "{}", db.now))
        assert images.is_awaited(db, digest)
        db.run("UPDATE runs SET finished_at = ?", db.now)
        assert not images.is_awaited(db, digest)
        assert images.has(db, "a", digest)
        images.drop_unproven(db, digest)
        assert not images.has(db, "a", digest)

    async def tell():
        async with open_store(tmp_path / "db") as store:
            await store.write(story)

    trio.run(tell)
