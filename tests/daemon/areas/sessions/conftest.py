import pytest

from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Daemon

CONFIG = """
[scheduler]
cpu_overcommit = 4
max_leases = 16

[sessions]
grace_seconds = 1
max_events = 30000

[shapes.small]
vcpu = 1
memory_mb = 256
disk_mb = 64

[shapes.roomy]
vcpu = 1
memory_mb = 256
disk_mb = 128
"""


class Stage:
    """A daemon with small limits, and the scripted_agent as a verified harness."""

    def __init__(self, daemon):
        self.daemon, self.client = daemon, daemon.client()
        self.profile = verified_profile(self.client, release_of(SCRIPTED_AGENT))

    def agent(self, configuration=None, **settings):
        profile = (
            verified_profile(self.client, release_of(SCRIPTED_AGENT), configuration)
            if configuration
            else self.profile
        )
        return published(self.client, profile, **settings)

    def talk(self, workspace=None, **settings):
        request = {"workspace": {"blob": self.client.blobs.upload(workspace).blob}} if workspace else {}
        return Talk(self.client, self.agent(**settings), **request)


@pytest.fixture(scope="session")
def _stage():
    with Daemon(CONFIG) as daemon:
        yield Stage(daemon.start())


@pytest.fixture
def stage(_stage):
    yield _stage
    for state in ("queued", "running"):
        for run in _stage.client.runs.list(state=state).items:
            _stage.client.runs.cancel(run.id)


@pytest.fixture
def narrow_stage(start_daemon):
    """A test's own, with room for one session."""
    return Stage(start_daemon(CONFIG.replace("max_leases = 16", "max_leases = 1")))
