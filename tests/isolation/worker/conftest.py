import pytest

from tests.support.real_worker import RealWorker

#: The contract's tests that run over NATS every day. The others do with the system tests.
DAILY_OVER_NATS = {
    "test_a_stored_blob_is_fetched_by_its_digest",
    "test_a_large_file_is_given_whole",
    "test_a_large_file_goes_in_and_out_whole_and_a_stream_ends_with_its_tool",
    "test_a_lease_that_runs_out_ends_the_guest",
    "test_a_call_in_flight_learns_that_the_worker_died",
}


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and item.callspec.params.get("real") == "nats":
        item.add_marker("slow" if item.originalname in DAILY_OVER_NATS else "system")


@pytest.fixture(scope="module")
def real():
    with RealWorker() as own:
        yield own


@pytest.fixture
async def worker(real):
    """A client of the module's real worker."""
    async with real.connected() as client:
        yield client
