"""Killing the daemon, the worker or both at random moments, under the work of mixed_work.py."""

import math
import os
import re
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from random import Random

from pinfold.daemon.state import StateDir
from pinfold.link import answers
from tests.support import leaks
from tests.support.daemon import Daemon, eventually
from tests.support.guests import processes
from tests.support.mixed_work import PATIENCE_SECONDS, MixedWork

CONFIG = "[scheduler]\ncpu_overcommit = 16\nmax_leases = 6\nspare_sandboxes = {spares}"
#: One for each user. There are more users than leases, so some work is always queued.
USERS = ("command", "command", "command", "check", "verification", "session", "session")
#: Each is killed in the order given.
VICTIMS = {("daemon",): 6, ("worker",): 2, ("daemon", "worker"): 1, ("worker", "daemon"): 1}
MOMENTS = {"at work": 7, "starting": 1, "recovering": 2}
MAX_WORK_SECONDS = 1.0
#: A worker's socket closes a little after its process has gone. Until then, leases are granted in its name.
NOTICE_SECONDS = 0.15
_FAULT = re.compile(r"traceback|level=(error|critical)|the worker died.*status=(?!-9)", re.I)


@dataclass
class Death:
    """Of a worker: from the signal until its process has gone."""

    began: float
    ended: float = math.inf


def draw(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def in_background(work, *arguments):
    """Not in a pool, which would hold up the report of a failure until every user had given up."""
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def check_records(daemon, work, before):
    """Once all of `work` has ended. `before` is its tenant's usage when it began."""
    runs = work.runs
    usage = work.client.tokens.identity().tenant.usage
    assert usage.runs - before.runs == len(runs) == len({run.id for run in runs})
    cpu_seconds = sum(run.outcome.usage.cpu_ms for run in runs) / 1000
    assert math.isclose(usage.cpu_seconds - before.cpu_seconds, cpu_seconds, abs_tol=0.01)
    with closing(
        sqlite3.connect(f"file:{StateDir(daemon.state_dir, None).database}?mode=ro", uri=True)
    ) as db:
        assert db.execute("SELECT count(*) FROM runs WHERE tenant = 'users'").fetchone() == (usage.runs,)
        for rows in (
            "leases",
            "checkpoints",
            "attempts WHERE ending IS NULL",
            "runs WHERE state != 'finished'",
            "jobs WHERE finished_at IS NULL",
            "events WHERE final GROUP BY stream HAVING count(*) > 1",
        ):
            assert not (left := db.execute(f"SELECT * FROM {rows}").fetchall()), (rows, left)


class Crashes(Daemon):
    """The seed decides the work, the victims and the delays. The host's timing decides the rest."""

    def __init__(self, seed):
        super().__init__(CONFIG.format(spares=1))
        self.seed = seed
        #: By victims and moment.
        self.kills = Counter()
        self._random = Random(seed)
        self._deaths, self._users = [], []
        #: How long the latest start took to listen, and from then until it was ready.
        self._loading_seconds, self._recovery_seconds = 1.0, 0.3

    def prepare(self):
        self._operator = self.start().http()
        self.work = MixedWork(self.tenant("users"), self._may_be_lost)
        self._usage_before = self.work.client.tokens.identity().tenant.usage
        return self

    def crash(self, count):
        """Kill that often, let the work finish, and assert that nothing was lost, doubled or leaked."""
        stop = threading.Event()

        def use(kind, random):
            while not stop.is_set():
                getattr(self.work, kind)(random)
                time.sleep(random.uniform(0, 0.2))

        self._users = [in_background(use, kind, Random(self._random.random())) for kind in USERS]
        try:
            for _ in range(count):
                self._crash_once()
            stop.set()
            self._await_service()
            self._until(lambda: all(user.done() for user in self._users))
            check_records(self, self.work, self._usage_before)
            self._check_host()
            self._check_log()
        except Exception as error:
            error.add_note(
                f"Seed {self.seed}, after kill {self.kills.total()}. The log:\n{self.log()[-3000:]}"
            )
            raise
        finally:
            stop.set()

    def _until(self, look):
        """Raises at once what any user has found."""

        def look_at_all():
            found = look()
            for user in self._users:
                if user.done():
                    user.result()
            assert self.process.poll() is None, "the daemon stopped by itself"
            return found

        return eventually(look_at_all, PATIENCE_SECONDS)

    # Kills

    def _crash_once(self):
        random = self._random
        victims, moment, share = draw(random, VICTIMS), draw(random, MOMENTS), random.random()
        if moment == "at work":
            self._await_service()
            time.sleep(share * MAX_WORK_SECONDS)
        elif moment == "starting":
            self._launch()
            time.sleep(share * self._loading_seconds)
        else:
            self._launch()
            self._until(self._listens)
            time.sleep((0.5 + 0.6 * share) * self._recovery_seconds)
        if "worker" in victims:
            self._until(self.worker_pid)
        for victim in victims:
            if victim == "daemon":
                assert self.process.poll() is None, "the daemon stopped by itself"
                self.kill()
            else:
                self._deaths.append(death := Death(time.time()))
                self.kill_worker()
                death.ended = time.time()
            time.sleep(random.uniform(0, 0.03))
        self.kills[victims, moment] += 1

    def _launch(self):
        """Start a daemon if there is none, and do not wait for it. Gives whether it did."""
        if self.process.poll() is None:
            return False
        self._check_log()
        with (self.folder / "log").open("wb") as log:
            env = os.environ | {"HOME": str(self.folder)}
            self.process = subprocess.Popen(
                self.command(), stdin=subprocess.DEVNULL, stderr=log, env=env, cwd="/"
            )
        return True

    def _listens(self):
        return answers(Path(self.url.removeprefix("unix:")))

    def _await_service(self):
        launched, began = self._launch(), time.monotonic()
        self._until(self._listens)
        listening = time.monotonic()
        self._until(lambda: "message=ready" in self.log())
        if launched:
            self._loading_seconds, self._recovery_seconds = listening - began, time.monotonic() - listening
        # The metrics include the worker's, so this waits for one.
        self._operator.get("/metrics").raise_for_status()

    def _may_be_lost(self, attempt):
        leased, released = (
            datetime.fromisoformat(t).timestamp() for t in (attempt.leased_at, attempt.released_at)
        )
        return any(
            death.began <= released and leased <= death.ended + NOTICE_SECONDS for death in self._deaths
        )

    # What must hold afterwards

    def _check_log(self):
        assert not _FAULT.search(self.log()), self.log()
        assert "Traceback" not in (said := (self.state_dir / "worker.log").read_text()), said

    def _check_host(self):
        def left():
            found = leaks.sandboxes(self) | leaks.strays(self) | {"guests": len(processes(self.work.marker))}
            return {name: count for name, count in found.items() if count}

        assert self.reload(CONFIG.format(spares=0))
        # Long enough for the worker's periodic sweep.
        with suppress(AssertionError):
            eventually(lambda: not left(), 45)
        assert not left(), left()
        assert self.reload(CONFIG.format(spares=1))
