"""The daemon's own NATS server."""

import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from pinfold.daemon.areas.workers import server
from pinfold.protocols.addresses import split_endpoint
from pinfold.protocols.fleet.authority import Authority
from pinfold.protocols.fleet.nodes import node_files
from tests.support.daemon import Daemon, eventually
from tests.support.nats import free_addresses

pytestmark = pytest.mark.slow


def working_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == folder:
                found.append(int(process.name))
    return found


def servers_of(daemon):
    return working_in(daemon.state_dir / "nats")


async def test_a_server_that_hangs_is_replaced(tmp_path, monkeypatch, nursery):
    monkeypatch.setattr(server, "PROBE_SECONDS", 0.2)
    [address] = free_addresses(1)
    ready, became_ready = trio.open_memory_channel(math.inf)
    files = node_files(Authority(bytes(32)), address, [address])
    nursery.start_soon(server.NatsServer(tmp_path, files, address, lambda: ready.send_nowait(None)).run)
    await became_ready.receive()
    [hung] = working_in(tmp_path)
    os.kill(hung, signal.SIGSTOP)
    await became_ready.receive()
    assert hung not in working_in(tmp_path)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(f'[fleet]\nlisten = "{free_addresses(1)[0]}"') as own:
        yield own.start()


def test_a_server_that_dies_is_replaced_even_if_its_folder_was_damaged(daemon):
    client = daemon.client()
    client.workers.add({"name": "one"})
    [first] = servers_of(daemon)
    accounts = list((daemon.state_dir / "nats/accounts").iterdir())
    for path in [*accounts, daemon.state_dir / "nats/nats.conf"]:
        path.write_text("half a fi")
    os.kill(first, signal.SIGKILL)
    eventually(lambda: all(path.read_text().startswith("ey") for path in accounts))
    assert client.workers.fleet().trouble is None
    assert len(servers_of(daemon)) == 1
    assert "the NATS server has stopped" in daemon.log()


def test_a_restart_leaves_one_server(daemon):
    before = servers_of(daemon)
    daemon.restart()
    [after] = servers_of(daemon)
    assert [after] != before
    assert daemon.client().workers.fleet().trouble is None


def test_a_killed_daemon_leaves_no_server(daemon):
    assert servers_of(daemon)
    daemon.kill()
    eventually(lambda: not servers_of(daemon))


def test_a_port_that_is_taken_stops_the_start_with_the_cause(daemon):
    daemon.kill()
    eventually(lambda: not servers_of(daemon))
    with socket.create_server(split_endpoint(daemon.config.read_text().split('"')[1])):
        refused = subprocess.run(daemon.command(), capture_output=True, text=True, cwd="/", timeout=120)
    assert refused.returncode == 2
    assert "address already in use" in refused.stderr
    assert "fleet.listen" in refused.stderr


def test_a_daemon_without_a_fleet_imports_no_nats():
    program = "import sys, pinfold.daemon.serve; sys.exit('nats' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0
