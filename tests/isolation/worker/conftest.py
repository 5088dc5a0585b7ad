import pytest

from tests.support.real_worker import RealWorker


@pytest.fixture(scope="module")
def real():
    with RealWorker() as own:
        yield own


@pytest.fixture
async def worker(real):
    """A client of the module's real worker."""
    async with real.connected() as client:
        yield client
