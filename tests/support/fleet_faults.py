"""Faults of a fleet at random moments, under the work of fleet_work.py."""

import math
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from random import Random

from tests.support.crashes import check_records, draw, in_background
from tests.support.daemon import eventually
from tests.support.fleet import Fleet
from tests.support.fleet_work import FleetWork
from tests.support.guests import processes
from tests.support.mixed_work import PATIENCE_SECONDS

LEASE_SECONDS = 20
SHORT_SECONDS = 6
#: A busy machine can take longer than this to start the daemon. That is then no short fault, and is counted apart.
SLOW_START_SECONDS = 0.7 * LEASE_SECONDS
SETTINGS = f"lease_seconds = {LEASE_SECONDS}\nmax_leases = 12\nmax_leases_per_worker = 4\nspare_sandboxes = {{spares}}"
#: There are more users than leases, so some work is always queued.
USERS = Counter(command=7, steps=2, check=1, verification=1, session=2, sandbox=2)
#: How often each comes. Only the last four may lose an attempt, and only on their own worker.
FAULTS = {
    "short_cut": 5,
    "short_freeze": 2,
    "node_death": 4,
    "own_node_death": 2,
    "daemon_restart": 2,
    "daemon_kill": 2,
    "worker_crash": 3,
    "host_death": 1,
    "long_cut": 1,
    "long_freeze": 1,
}


@dataclass
class Outage:
    """From its start until the worker is back."""

    #: None for every worker.
    worker: str | None
    began: float
    ended: float = math.inf


class FleetFaults(Fleet):
    """Three workers. The seed decides the work, the faults and the delays. The host's timing decides the rest."""

    def __init__(self, seed):
        super().__init__(SETTINGS.format(spares=1))
        self.seed = seed
        self.faults = Counter()
        self.slow_starts = 0
        self._random = Random(seed)
        self._outages = []

    def prepare(self):
        super().prepare("east", "west", "ahead")
        self.work = FleetWork(self.tenant("users"), self._may_be_lost)
        self._usage_before = self.work.client.tokens.identity().tenant.usage
        return self

    def suffer(self, count, runs_each):
        """Cause so many faults, with `runs_each` runs to one. Then assert that nothing was lost, doubled or leaked."""
        stop, caused = threading.Event(), []

        def use(kind, random):
            while not stop.is_set():
                getattr(self.work, kind)(random)

        def until(look):
            """Raises at once what any user has found."""

            def look_at_all():
                found = look()
                for user in users:
                    if user.done():
                        user.result()
                return found

            eventually(look_at_all, 3 * PATIENCE_SECONDS)

        users = [in_background(use, kind, Random(self._random.random())) for kind in USERS.elements()]
        try:
            for fault in (draw(self._random, FAULTS) for _ in range(count)):
                until(lambda: len(self.work.runs) >= runs_each * (self.faults.total() + 1))
                time.sleep(self._random.random())
                self.faults[fault] += 1
                caused.append(fault)
                getattr(self, f"_{fault}")(self._random.choice(sorted(self.workers)))
                self._await_answers()
            stop.set()
            until(lambda: all(user.done() for user in users))
            check_records(self, self.work, self._usage_before)
            self._check_hosts()
        except Exception as error:
            for name, host in self.workers.items():
                error.add_note(f"The worker {name}:\n{host.log()[-1000:]}")
            error.add_note(f"Seed {self.seed}, after {caused[-3:]}.\n{self.log()[-3000:]}")
            raise
        finally:
            stop.set()

    def _await_answers(self):
        """Or two short faults could add up to a long one. A worker stays `ready` for a while after it was heard."""
        healed = time.time()

        def are_heard():
            contacts = [self.operator.workers.get(name).contact for name in self.workers]
            return all(each and datetime.fromisoformat(each.at).timestamp() > healed for each in contacts)

        eventually(are_heard, PATIENCE_SECONDS)
        self.await_workers()

    # Faults that lose nothing

    def _pause(self):
        time.sleep(self._random.uniform(0.1, SHORT_SECONDS))

    def _short_cut(self, name):
        with self.cut(name):
            self._pause()

    def _short_freeze(self, name):
        with self.frozen(name):
            self._pause()

    def _node_death(self, _):
        (node := self._random.choice(self.nodes)).kill()
        self._pause()
        node.start()

    def _own_node_death(self, _):
        self.kill_own_node()

    @contextmanager
    def _daemon_away(self):
        self._outages.append(outage := Outage(None, time.time() + SLOW_START_SECONDS))
        yield
        if time.time() < outage.began:
            self._outages.remove(outage)
        else:
            self.slow_starts += 1
            self._await_answers()
            outage.ended = time.time()

    def _daemon_restart(self, _):
        with self._daemon_away():
            self.restart()

    def _daemon_kill(self, _):
        with self._daemon_away():
            self.kill()
            self.start()

    # Faults that lose a worker's attempts

    @contextmanager
    def _outage(self, name):
        self._outages.append(outage := Outage(name, time.time()))
        yield
        self._await_answers()
        outage.ended = time.time()

    def _worker_crash(self, name):
        host = self.workers[name]
        with self._outage(name):
            before = host.log().count("serving the daemon")
            host.signal(signal.SIGKILL)
            eventually(lambda: host.log().count("serving the daemon") > before, PATIENCE_SECONDS)

    def _host_death(self, name):
        with self._outage(name), self.killed(name):
            time.sleep(self._random.uniform(0, 1.2 * LEASE_SECONDS))

    def _long_cut(self, name):
        with self._outage(name), self.cut(name):
            time.sleep(self._random.uniform(0.8, 1.2) * LEASE_SECONDS)

    def _long_freeze(self, name):
        with self._outage(name), self.frozen(name):
            time.sleep(self._random.uniform(0.8, 1.2) * LEASE_SECONDS)

    def _may_be_lost(self, attempt):
        leased, released = (
            datetime.fromisoformat(t).timestamp() for t in (attempt.leased_at, attempt.released_at)
        )
        return any(
            outage.worker in (None, attempt.worker) and outage.began <= released and leased <= outage.ended
            for outage in tuple(self._outages)
        )

    def _check_hosts(self):
        def left():
            guests = processes(self.work.marker)
            return self.leftovers() | ({"guests": len(guests)} if guests else {})

        self.configure(SETTINGS.format(spares=0))
        # Long enough for a worker's periodic sweep.
        with suppress(AssertionError):
            eventually(lambda: not left(), 45)
        assert not left(), left()
        assert not [worker for worker in self.operator.workers.list().items if worker.trouble]
        self.configure(SETTINGS.format(spares=1))
