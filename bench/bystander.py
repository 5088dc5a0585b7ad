"""A tenant that makes small runs, timed while another tenant does something large."""

import multiprocessing
import os
import time
from collections.abc import Callable

from bench.caller import PAUSE_SECONDS, Caller
from bench.report import Row, p50
from tests.support import leaks
from tests.support.daemon import Daemon
from tests.support.guests import QUICK

SMALL = QUICK | {"memory_mb": 128, "disk_mb": 512}
SMALL_RUN = {"kind": "command", "command": ["python3", "-c", "pass"], "limits": SMALL}
QUIET_RUNS = 25
#: The other tenant is stopped after this long, if it has not finished.
WATCH_SECONDS = 12


class Bystander:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self.client = daemon.tenant()
        self._quiet: list[float] = []
        self._noisy: list[float] = []
        #: Runs of tenants that did nothing large, and yet did not exit 0.
        self.harmed = 0

    def _time(self, caller: Caller) -> float:
        time.sleep(PAUSE_SECONDS)
        seconds = caller.call("/v1/runs?wait=60", SMALL_RUN)
        self.harmed += (caller.reply["outcome"] or {}).get("exit_code") != 0
        return seconds

    def watch(self, noise: Callable[[], object], begin: Callable[[], object] = lambda: None) -> None:
        """`noise` runs in a process of its own, so it must make its own connections. `begin` runs here."""
        caller = Caller(self._daemon, self.client.link.token)
        os.sync()
        self._time(caller)
        self._quiet += [self._time(caller) for _ in range(QUIET_RUNS)]
        other = multiprocessing.get_context("fork").Process(target=noise)
        other.start()
        try:
            begin()
            deadline = time.monotonic() + WATCH_SECONDS
            while other.is_alive() and time.monotonic() < deadline:
                self._noisy.append(self._time(caller))
            assert not other.exitcode, "the other tenant's work failed"
        finally:
            other.kill()
            other.join()

    def rows(self, what: str) -> list[Row]:
        quiet, noisy = p50(self._quiet), p50(self._noisy)
        detail = f"{noisy * 1000:.0f} ms over {len(self._noisy)} runs; quiet {quiet * 1000:.0f} ms"
        return [
            Row(f"{what}: the bystander's median / quiet", noisy / quiet, at_most=3, detail=detail),
            Row("Its worst", max(self._noisy), "s", at_most=1),
            Row("Others' runs that changed outcome", self.harmed, "", at_most=0),
            Row(
                "Peak memory of daemon and worker", leaks.memory_mb(self._daemon, "VmHWM"), "MB", at_most=500
            ),
        ]
