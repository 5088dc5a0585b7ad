from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.support.daemon import Daemon

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def daemon():
    """One daemon with the default config, for all tests."""
    with Daemon() as own:
        yield own.start()


@pytest.fixture
def client(daemon):
    """Of a new tenant. What it leaves running is cancelled."""
    with daemon.tenant() as client:
        yield client
        for state in ("queued", "running"):
            for run in client.runs.list(state=state, limit=1000).items:
                client.runs.cancel(run.id)


@pytest.fixture
def start_daemon():
    """Start daemons of the test's own, with the arguments of `Daemon`."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Daemon(*arguments, **options)).start()
