import signal
import sys
from pathlib import Path

import pytest

from tests.support.daemon import LAUNCHER, Daemon, eventually
from tests.support.guests import processes, running

METHODS = {
    "lease renewal": "pinfold.daemon.engine.engine:Engine.keep_leases",
    "image loader": "pinfold.daemon.services.images.loader:ImageLoader.run",
    "retention": "pinfold.daemon.services.retention:Retention.run",
}


class WithDyingTask(Daemon):
    def command(self):
        script = self.write("dying_task.py", Path(__file__).with_name("dying_task.py").read_text())
        command = super().command()
        at = command.index(LAUNCHER)
        return [*command[:at], sys.executable, str(script), *command[at + 1 :]]

    def kill_task(self):
        """Gives the exit status and the log. The log is emptied, since its traceback is expected."""
        eventually(lambda: "armed" in self.log())
        status, log = self.stop(signal.SIGUSR1), self.log()
        self.write("log", "")
        return status, log


@pytest.mark.parametrize(
    ("task", "death", "cause"),
    [
        ("lease renewal", "raises", "RuntimeError('a planted fault')"),
        ("image loader", "returns", "it returned"),
        ("retention", "raises", "RuntimeError('a planted fault')"),
    ],
)
def test_the_death_of_an_essential_task_stops_the_daemon_with_its_cause(task, death, cause):
    with WithDyingTask(env={"DYING_METHOD": METHODS[task], "DEATH": death}) as daemon:
        status, log = daemon.start().kill_task()
    assert status == 70, log
    [line] = [line for line in log.splitlines() if "level=critical" in line]
    assert task in line
    assert f'cause="{cause}"' in line


def test_a_daemon_that_stops_for_a_dead_task_leaves_its_guests_running():
    with WithDyingTask(env={"DYING_METHOD": METHODS["lease renewal"], "DEATH": "raises"}) as daemon:
        running(daemon.start().client(), "exec sleep 60131")
        eventually(lambda: processes("60131"))
        status, log = daemon.kill_task()
        assert status == 70, log
        assert processes("60131")
