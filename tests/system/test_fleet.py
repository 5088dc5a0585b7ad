"""Each fault of a fleet, with a real daemon, three NATS servers and two workers in network namespaces."""

import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.daemon import eventually
from tests.support.fleet import Fleet
from tests.support.guests import output, processes, request, shell
from tests.support.images import pack
from tests.support.sandboxes import Box

pytestmark = [pytest.mark.system, pytest.mark.slow]

LONG_LEASE, SHORT_LEASE = "lease_seconds = 120", "lease_seconds = 4"
#: Each line has a word of this one execution. It counts until SIGUSR1, and then says how far it came.
COUNT = """read word < /proc/sys/kernel/random/uuid; trap 'stop=1' USR1; n=0
until [ "$stop" ]; do echo $word $((n += 1)); sleep 0.05; done; echo $word total $n"""
ROGUES = """
import trio
from pinfold.protocols.fleet.join import JoinToken
from tests.support.scripted_worker import scripted_worker

async def misbehave(join, misdeed):
    async with scripted_worker(JoinToken.decode(join)) as worker:
        await worker.called("logs")
        misdeed(worker)
        await trio.sleep_forever()

async def main():
    misdeeds = lambda w: w.publish(b"\\xc1"), lambda w: w.frames.send(bytes(60 << 20)), lambda w: w.reply(999, None)
    async with trio.open_nursery() as nursery:
        for misdeed in misdeeds:
            nursery.start_soon(misbehave, input(), misdeed)

trio.run(main)
"""


@pytest.fixture(scope="module")
def own_fleet():
    """In every test the clocks of `ahead` are an hour ahead of the others."""
    with Fleet(LONG_LEASE) as own:
        own.prepare("plain", "ahead")
        own.image = own.operator.images.upload(pack(base="builtin:sh").archive()).image
        yield own


@pytest.fixture
def fleet(own_fleet):
    own_fleet.configure(LONG_LEASE)
    own_fleet.await_workers()
    return own_fleet


@contextmanager
def only(fleet, name):
    """New work goes to this worker."""
    others = fleet.workers.keys() - {name}
    for other in others:
        fleet.operator.workers.drain(other)
    try:
        yield
    finally:
        for other in others:
            fleet.operator.workers.undrain(other)


class Counting:
    """A run that has started on the worker `name`."""

    def __init__(self, fleet, name, **fields):
        self.runs, self.marker = fleet.operator.runs, secrets.token_hex(8)
        with only(fleet, name):
            command = ["sh", "-c", COUNT, self.marker]
            self.id = self.runs.submit(request("", image=fleet.image, **fields) | {"command": command}).id
            self.await_more()

    def await_more(self):
        before = len(self.runs.log(self.id))
        eventually(lambda: len(self.runs.log(self.id)) > before)

    def guests(self):
        """A shell's child has its arguments too, for a moment."""
        found = processes(self.marker)
        return [pid for pid in found if _parent(pid) not in (None, *found)]

    def attempts(self):
        return [(attempt.worker, attempt.ending) for attempt in self.runs.get(self.id).attempts]

    def finish(self):
        """Gives its attempts. The last one's output must have no gap and no repeat."""
        self.await_more()
        for pid in self.guests():
            os.kill(pid, signal.SIGUSR1)
        assert self.runs.get(self.id, wait=60).outcome.exit_code == 0
        *lines, last = self.runs.log(self.id).decode().splitlines()
        word, _, total = last.split()
        assert lines == [f"{word} {n}" for n in range(1, int(total) + 1)]
        assert [event.type for event in self.runs.events(self.id)].count("finished") == 1
        return self.attempts()


def _parent(pid):
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None


@contextmanager
def nothing_is_lost(fleet):
    runs = {name: Counting(fleet, name) for name in fleet.workers}
    yield runs.values()
    for name, run in runs.items():
        assert run.finish() == [(name, "exited")]


# What loses nothing


def test_a_cut_shorter_than_a_lease_loses_nothing(fleet):
    with nothing_is_lost(fleet), fleet.cut("plain"), fleet.cut("ahead"):
        eventually(lambda: fleet.state_of("plain") == fleet.state_of("ahead") == "away")
        # Long enough for each side to give up its connection, and so to lose what was on its way.
        eventually(lambda: "does not answer" in fleet.workers["plain"].log())


def test_the_death_of_each_nats_server_loses_nothing(fleet):
    with nothing_is_lost(fleet) as runs:
        for node in fleet.nodes:
            node.kill()
        for run in runs:
            run.await_more()
        for node in fleet.nodes:
            node.start()
        fleet.kill_own_node()


def test_a_daemon_that_restarts_or_is_killed_loses_nothing(fleet):
    with nothing_is_lost(fleet) as runs:
        fleet.restart()
        for run in runs:
            run.await_more()
        fleet.kill()
        fleet.start()


def test_clocks_that_differ_by_an_hour_change_no_lease_limit_or_record(fleet):
    fleet.configure(SHORT_LEASE)
    counting = Counting(fleet, "ahead")
    with only(fleet, "ahead"):
        run, _ = shell(fleet.operator, "sleep 600", image=fleet.image, limits={"timeout_seconds": 5})
    assert run.outcome.ending == "timeout"
    assert 0 < run.outcome.usage.wall_ms < 600_000
    assert datetime.fromisoformat(run.attempts[0].released_at) <= datetime.now(UTC)
    assert counting.finish() == [("ahead", "exited")]
    logged_at = time.mktime(time.strptime(fleet.workers["ahead"].log()[:19], "%Y-%m-%d %H:%M:%S"))
    assert logged_at > time.time(), "its clock was not set ahead"


# What loses an attempt


def test_a_killed_workers_run_is_retried_elsewhere(fleet):
    counting = Counting(fleet, "plain", retries=1)
    fleet.configure(SHORT_LEASE)
    with fleet.killed("plain"):
        eventually(lambda: counting.attempts() == [("plain", "lost"), ("ahead", None)])
        fleet.configure(LONG_LEASE)
    assert counting.finish() == [("plain", "lost"), ("ahead", "exited")]


def test_a_worker_that_is_cut_off_ends_its_guest_by_itself(fleet):
    fleet.configure(SHORT_LEASE)
    counting = Counting(fleet, "ahead", retries=1)
    [first] = counting.guests()
    with fleet.cut("ahead"):
        eventually(lambda: counting.attempts() == [("ahead", "lost"), ("plain", None)])
        fleet.configure(LONG_LEASE)
        eventually(lambda: first not in counting.guests())
    assert counting.finish() == [("ahead", "lost"), ("plain", "exited")]


def test_the_late_outcome_of_a_frozen_worker_is_refused(fleet):
    fleet.configure(SHORT_LEASE)
    counting = Counting(fleet, "plain", retries=1)
    [first] = counting.guests()
    with fleet.frozen("plain"):
        os.kill(first, signal.SIGUSR1)
        eventually(lambda: counting.attempts() == [("plain", "lost"), ("ahead", None)])
        fleet.configure(LONG_LEASE)
    fleet.await_workers()
    assert counting.finish() == [("plain", "lost"), ("ahead", "exited")]


def test_workers_that_break_the_protocol_are_dropped_and_the_daemon_goes_on(fleet):
    reasons = {"malformed": "malformed", "oversized": "more than any call asked", "unasked": "was not made"}
    workers = fleet.operator.workers
    joins = "".join(f"{workers.add({'name': name, 'pools': ['default']}).join}\n" for name in reasons)
    command = [*fleet.hub.enter, sys.executable, "-c", ROGUES]
    with (
        nothing_is_lost(fleet),
        subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parents[2]) as rogues,
    ):
        try:
            rogues.stdin.write(joins.encode())
            rogues.stdin.flush()
            for name, reason in reasons.items():
                eventually(lambda: reason in (workers.get(name).trouble or ""))  # noqa: B023
                assert workers.remove(name)
        finally:
            rogues.kill()


# Every kind of work


def test_a_kept_sandbox_that_was_paused_on_one_worker_resumes_on_another(fleet):
    with only(fleet, "plain"):
        box = Box(fleet.operator, image=fleet.image)
        box.sh("echo kept > /mark")
        box.pause(wait=60)
    with only(fleet, "ahead"):
        box.resume(wait=60)
        assert box.sh("cat /mark") == "kept"
    box.remove()


def test_nothing_is_left_and_a_removed_worker_exits_with_the_reason(fleet):
    assert output(shell(fleet.operator, "echo last", image=fleet.image)) == "last"
    fleet.configure("spare_sandboxes = 0")
    eventually(lambda: not fleet.leftovers())
    fleet.operator.workers.remove("plain")
    removed = fleet.workers.pop("plain")
    assert (removed.process.wait(60), "has been removed" in removed.log()) == (2, True)
