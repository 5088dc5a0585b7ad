"""With no address set the SDKs dial E2B's cloud, so every test here runs with `environment`."""

import os
import re

import pytest
from e2b_code_interpreter import Sandbox

from tests.support.daemon import Daemon

CONFIG = """
[e2b]
listen = "127.0.0.1:0"
templates = { mine = "builtin:python" }
[quotas]
max_streams = 8
"""


@pytest.fixture(scope="package")
def daemon():
    with Daemon(CONFIG) as own:
        yield own.start()


@pytest.fixture(autouse=True)
def environment(daemon, client, monkeypatch):
    url = re.search(r'e2b_url="?([^\s"]+)', daemon.log())[1]
    for name in [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    variables = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": client.link.token}
    for name, value in (variables | {"E2B_DOMAIN": "e2b.invalid"}).items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def sandbox():
    with Sandbox.create(memory_mb=128) as made:
        yield made
