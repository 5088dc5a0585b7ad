"""No reload kills the daemon."""

import signal
import subprocess
from pathlib import Path

import pytest

from pinfold.daemon.config import Config
from pinfold.protocols.model import Model
from tests.support.daemon import Daemon, eventually
from tests.support.guests import output, shell

pytestmark = pytest.mark.slow
#: Every key of every section that has fixed keys.
KEYS = [
    (section, key)
    for section, settings in Config()
    if isinstance(settings, Model)
    for key in type(settings).model_fields
]


def test_a_number_of_any_length_is_refused():
    with Daemon() as daemon:
        daemon.start()
        for value in ("9" * 5000, "0x" + "f" * 5000, "9" * 30, "[" * 5000):
            assert not daemon.reload(f"[scheduler]\nspare_sandboxes = {value}")
        assert "too many digits" in daemon.log()


@pytest.mark.system
def test_no_value_of_any_key_kills_the_daemon_or_its_worker():
    with Daemon() as daemon:
        client, worker = daemon.start().client(), daemon.worker_pid()
        for section, key in KEYS:
            for value in (2**63 - 1, "1e308", '"\\u0000"'):
                daemon.reload(f"[{section}]\n{key} = {value}")
        assert daemon.reload("")
        assert (output(shell(client, "echo alive")), daemon.worker_pid()) == ("alive", worker)


def test_a_reload_during_the_start_waits_for_its_end():
    with Daemon() as daemon, (daemon.folder / "log").open("wb") as log:
        daemon.process = subprocess.Popen(daemon.command(), stderr=log, cwd="/")
        # The engine's modules come after the command line's, and well before the daemon serves.
        eventually(lambda: "_sqlite3" in Path(f"/proc/{daemon.process.pid}/maps").read_text())
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: "message=reloaded" in daemon.log() or daemon.process.poll() is not None)
        assert daemon.process.poll() is None
