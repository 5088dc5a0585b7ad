import pytest

from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Daemon
from tests.support.git_host import git_host

TOKEN = "s3cret-token"


class Team:
    """A daemon that may clone from `host`, and an agent that has git."""

    def __init__(self, daemon, host):
        self.daemon, self.host, self.client, self.token = daemon, host, daemon.client(), TOKEN
        profile = verified_profile(self.client, release_of(SCRIPTED_AGENT, image="builtin:git"))
        self.agent = published(self.client, profile, shape="small")

    def cli(self, folder, *words, **options):
        return self.daemon.cli("session", *words, cwd=folder, **options)

    def open(self, folder, *options):
        session_id = self.cli(folder, "open", self.agent, *options, check=True).stdout.strip()
        return Talk(self.client, session=self.client.sessions.get(session_id))

    @staticmethod
    def code(script):
        """A prompt that runs a shell script in the workspace, and says its output."""
        return f"import subprocess; say(subprocess.getoutput({'set -e; ' + script!r}) + ' ')"

    @staticmethod
    def shell(talk, script):
        status, output = talk.value(
            f"subprocess.getstatusoutput({'set -e; ' + script!r})", "import subprocess"
        )
        assert status == 0, output
        return output


@pytest.fixture(scope="session")
def _team(tmp_path_factory):
    with git_host(tmp_path_factory.mktemp("git")) as host, Daemon() as own:
        config = f"""
            [pools.builders]
            kinds = ["build"]
            tenants = ["default"]
            [shapes.small]
            vcpu = 1
            memory_mb = 256
            disk_mb = 64
            [shapes.basic]
            vcpu = 1
            memory_mb = 256
            disk_mb = 64
            [egress]
            build = ["{host.address}"]
            [builds]
            max_source_mb = 4
            [[builds.credentials]]
            tenant = "default"
            repository = "{host.url}/git/private"
            token_file = "{own.write("token", TOKEN)}"
        """
        own.write("pinfold.toml", config)
        yield Team(own.start(), host)


@pytest.fixture
def team(_team):
    yield _team
    for run in _team.client.runs.list(state="running").items:
        _team.client.runs.cancel(run.id)
