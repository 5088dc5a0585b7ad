import pytest

from tests.support import images
from tests.support.daemon import Daemon
from tests.support.fronts import Front


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with images.registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="module")
def fronts(registry):
    with Front(registry) as first, Front(registry) as second, Front(registry) as unlisted:
        yield first, second, unlisted


@pytest.fixture
def front(fronts):
    """The registry behind a server that a test can make misbehave."""
    for each in fronts:
        each.reset()
    yield fronts[0]
    fronts[0].reset()


@pytest.fixture(scope="module")
def daemon(registry, fronts):
    listed = [registry.address, fronts[0].address, fronts[1].address]
    limits = "max_size_mb = 100\nmax_unpacked_mb = 100\nmax_files = 5000\nmax_pending = 3\nstall_seconds = 20"
    with Daemon(f"[images]\nplain_http = {listed}\n{limits}") as own:
        yield own.start()
