"""The released client, in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import release


def read_everything(daemon, client):
    """What it makes of every reply about the client's tenant, by path. Bytes are given as their digest."""
    script = [sys.executable, "-P", Path(__file__).with_name("read_everything.py"), daemon.token]
    env = daemon.environment(client.link.token) | release.environment()
    done = subprocess.run(script, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert Path(printed["client"]).is_relative_to(release.install())
    return printed["replies"]
