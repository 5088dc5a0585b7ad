"""A third-party ACP client, which knows nothing of Pinfold, holds one conversation through `pinfold acp`."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import REFERENCE, published, release_of, verified_profile
from tests.support.daemon import LAUNCHER, eventually

pytestmark = pytest.mark.system

#: What the reference harness would send to its model, which it saves after each turn.
MEMORY = "!cat ~/*.json notes.txt"


def test_acpx_continues_one_conversation_across_an_idle_end_and_a_restart(start_daemon, tmp_path):
    shutil.copytree(Path(__file__).with_name("acpx"), tmp_path, dirs_exist_ok=True)
    # The lockfile lacks the optional binaries of other platforms, for which `npm ci` would refuse it.
    install = [
        "npm",
        "install",
        "--omit=optional",
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
        "--loglevel=error",
    ]
    subprocess.run(install, cwd=tmp_path, check=True)
    (project := tmp_path / "project").mkdir()
    daemon = start_daemon("[server]\ndrain_seconds = 0")
    client = daemon.client()
    profile = verified_profile(client, release_of(REFERENCE))
    agent = published(client, profile, model="builtin:scripted", idle_seconds=3)

    def acpx(*words):
        program = ["node", tmp_path / "node_modules/acpx/dist/cli.js", "--agent", f"{LAUNCHER} acp {agent}"]
        done = subprocess.run(
            [*program, "--approve-all", "--format", "quiet", *words],
            cwd=project,
            env=daemon.environment() | {"HOME": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def newest():
        return client.sessions.list(limit=1).items[0]

    acpx("sessions", "new")
    try:
        assert "You said: heron" in acpx("heron")
        client.agents.update(agent, {"idle_seconds": 600})
        assert eventually(lambda: newest().end).reason == "idle_timeout"

        (project / "notes.txt").write_text("typed meanwhile")
        assert "You said: otter" in acpx("otter")
        daemon.stop()
        daemon.start()
        assert newest().end.reason == "lost"

        recalled = acpx(MEMORY)
        assert all(word in recalled for word in ("heron", "otter", "typed meanwhile")), recalled
        assert "[pinfold]" not in recalled
    finally:
        acpx("sessions", "close")
    assert len({s.conversation for s in client.sessions.list().items if s.agent}) == 1
