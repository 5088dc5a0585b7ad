import io

import pytest

from pinfold.store import claims
from pinfold.store.blobs import INLINE_BYTES, BlobFolder

CONTENT = bytes(INLINE_BYTES + 1)


@pytest.fixture
def folder(tmp_path):
    return BlobFolder(tmp_path)


def survives(folder, digest):
    folder.delete(folder.claims.condemn([digest]))
    return folder.digests() == [digest]


def test_a_file_stays_until_its_last_holder_lets_go(folder):
    digest = folder.stage(io.BytesIO(CONTENT), holder=(first := set())).digest
    folder.claims.claim(digest, second := set())
    folder.claims.release(first)
    assert survives(folder, digest)
    folder.claims.release(second)
    assert not survives(folder, digest)
    assert not any(folder.incoming.iterdir())


def test_a_file_that_is_stored_again_while_it_is_being_deleted_stays(folder):
    digest = folder.stage(io.BytesIO(CONTENT), holder=(holder := set())).digest
    folder.claims.release(holder)
    condemned = folder.claims.condemn([digest])
    folder.stage(io.BytesIO(CONTENT), holder=(holder := set()))
    folder.claims.release(holder)
    folder.delete(condemned)
    assert (condemned, folder.digests()) == ([digest], [digest])


def test_a_file_without_a_holder_has_a_time_of_grace_for_each_who_staged_it(folder, monkeypatch):
    first, second = (folder.stage(io.BytesIO(CONTENT)) for _ in range(2))
    for _ in range(2):
        folder.claims.end(first.grace)
        assert survives(folder, first.digest)
    folder.claims.end(second.grace)
    assert not survives(folder, first.digest)
    monkeypatch.setattr(claims, "GRACE_SECONDS", 0)
    assert not survives(folder, folder.stage(io.BytesIO(CONTENT)).digest)
