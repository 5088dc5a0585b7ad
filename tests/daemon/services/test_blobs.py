import pytest

from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux.errors import StartError
from pinfold.store.blobs import BlobFolder


async def test_an_input_is_not_copied_onto_a_disk_that_is_at_its_floor(tmp_path):
    blobs = Blobs(None, BlobFolder(tmp_path / "blobs"), DiskFloor(10**12))
    with pytest.raises(StartError, match="inputs would leave the host"):
        await blobs.copy(await blobs.stage_bytes(bytes(100_000)), tmp_path / "input")
    assert (tmp_path / "input").stat().st_size == 0
