import os
import signal
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import settings

from pinfold.isolation.sharing import slices, turns
from pinfold.protocols import sharing
from tests.support.daemon import Daemon

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

#: How those begin that would lead a child to the repository, service manager or daemon of whoever started pytest.
STARTERS_VARIABLES = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_AUTHOR_", "GIT_COMMITTER_"),
    *("NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_", "PINFOLD_URL", "PINFOLD_TOKEN"),
)


def pytest_configure():
    """Children start alike, even if a shell's `&` or `nohup` started pytest with some signals ignored."""
    os.umask(0o022)
    for name in [name for name in os.environ if name.startswith(STARTERS_VARIABLES)]:
        del os.environ[name]
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Python ignores these two itself, and `subprocess` restores them.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            # pytest still ignores it, but a handler is not inherited.
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Long files start first, so that neither worker is left alone with one at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (item.path.name != "test_guest.py", -slow[item.path]))


@pytest.fixture(autouse=True)
def idle_tenants():
    """This state is the whole process's. A rest that an earlier test left owing would never end on a mock clock."""
    for shared in (sharing.activity, turns._pace, slices._pace):
        shared.__init__()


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
