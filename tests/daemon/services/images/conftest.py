from types import SimpleNamespace

import pytest

from tests.support import images
from tests.support.daemon import Daemon
from tests.support.faulty_registry import FaultyRegistry
from tests.support.git_host import certify


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with images.registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="module")
def fronts(registry):
    with (
        FaultyRegistry(registry) as first,
        FaultyRegistry(registry) as second,
        FaultyRegistry(registry) as unlisted,
    ):
        yield first, second, unlisted


@pytest.fixture
def front(fronts):
    """The registry behind a server that a test can make misbehave."""
    for each in fronts:
        each.reset()
    yield fronts[0]
    fronts[0].reset()


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """Registries with TLS: an open one, one that wants a login, and one whose authority is unknown."""
    folder = tmp_path_factory.mktemp("tls")
    certify(trusted := folder / "trusted.pem")
    certify(unknown := folder / "unknown.pem")
    with (
        images.registry(folder / "open", certificate=trusted) as public,
        images.registry(folder / "locked", certificate=trusted, locked=True) as locked,
        images.registry(folder / "stranger", certificate=unknown) as stranger,
    ):
        yield SimpleNamespace(authority=trusted, public=public, locked=locked, stranger=stranger)


@pytest.fixture(scope="module")
def daemon(registry, fronts, secure):
    listed = [registry.address, fronts[0].address, fronts[1].address]
    limits = "max_size_mb = 100\nmax_unpacked_mb = 100\nmax_files = 5000\nmax_pending = 3\nstall_seconds = 20"
    private = [each.address for each in (secure.public, secure.locked, secure.stranger)]
    with Daemon(f"[images]\nplain_http = {listed}\nprivate = {private}\n{limits}") as own:
        own.env["SSL_CERT_FILE"] = str(own.write("authority.pem", secure.authority.read_bytes()))
        yield own.start()
