"""The table "What survives what" in docs/operating.md, on real daemons.

The rules behind it are in tests/daemon/engine, with the rows on disks and second daemons.
"""

import io
import os
import signal
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold import Problem
from tests.support import leaks
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, said, verified_profile
from tests.support.daemon import LAUNCHER, Daemon, eventually
from tests.support.guests import processes, request, running
from tests.support.images import entry, tar

pytestmark = [
    pytest.mark.slow,
    # httpcore leaves a Unix socket to the collector if it cannot connect.
    pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning"),
]

CONFIG = "[server]\ndrain_seconds = 2\n[scheduler]\ncpu_overcommit = 4\nspare_sandboxes = 0\n"
#: Says a number every 100 ms until SIGUSR1 or a file named `stop` comes, and then how many it said.
COUNT = """
import itertools, os, signal, sys, time
stopped = []
signal.signal(signal.SIGUSR1, lambda *_: stopped.append(1))
for n in itertools.count():
    {say}(f"{{n}} "); sys.stdout.flush(); time.sleep(0.1)
    if stopped or os.path.exists("stop"): break
{say}(f"last={{n}}")
"""


@pytest.fixture(scope="module")
def shared():
    with Daemon(CONFIG) as daemon:
        client = daemon.start().client()
        daemon.profile = verified_profile(client, release_of(SCRIPTED_AGENT))
        daemon.agent = published(client, daemon.profile)
        yield daemon


@pytest.fixture
def daemon(shared):
    if shared.process.poll() is not None:
        shared.start()
    assert shared.reload(CONFIG)
    return shared


def kill_and_start(daemon):
    daemon.kill()
    daemon.start()


def session_with_work(daemon):
    talk = Talk(daemon.client(), daemon.agent)
    talk.turn("open('work.txt', 'w').write('kept')")
    return talk


def assert_lost_with_its_work(talk):
    assert talk.client.runs.get(talk.id, wait=60).state == "finished"
    assert talk.client.sessions.get(talk.id).end.reason == "lost"
    with tarfile.open(fileobj=io.BytesIO(b"".join(talk.client.sessions.workspace(talk.id)))) as saved:
        assert saved.extractfile("work.txt").read() == b"kept"


def guest(client, marker, **fields):
    run = running(client, f"exec sleep {marker}", **fields)
    eventually(lambda: processes(marker))
    return run


def endings(client, run):
    return [attempt.ending for attempt in client.runs.get(run.id, wait=60).attempts]


def assert_each_line_once(text):
    *numbers, last = text.split()
    assert numbers == [str(n) for n in range(int(last.removeprefix("last=")) + 1)]


@pytest.mark.parametrize("replace", [kill_and_start, Daemon.restart])
def test_a_command_and_a_turn_finish_in_their_first_attempt_with_every_line_once(daemon, replace):
    client, worker = daemon.client(), daemon.worker_pid()
    talk = Talk(client, daemon.agent)
    run = client.runs.submit(
        {"kind": "command", "command": ["python3", "-c", COUNT.format(say="print"), "60140"]}
    )
    talk.start(COUNT.format(say="say"))
    with ThreadPoolExecutor() as pool:
        stream, turn = pool.submit(list, client.runs.events(run.id)), pool.submit(talk.until, "turn.ended")
        try:
            eventually(lambda: client.runs.log(run.id))
            next(event for event in client.sessions.events(talk.id) if said([event]))
            replace(daemon)
            before = client.runs.log(run.id)
            eventually(lambda: client.runs.log(run.id) != before)
        finally:
            os.kill(*processes("60140"), signal.SIGUSR1)
            client.sessions.write_files(talk.id, tar(entry("stop", b"")))
    assert_each_line_once("".join(event.data["text"] for event in stream.result() if event.type == "output"))
    assert_each_line_once(client.runs.log(run.id).decode())
    assert_each_line_once(said(turn.result()))
    assert turn.result()[-1].data["outcome"] == "completed"
    assert talk.value("1 + 1") == 2
    assert talk.close().end.reason == "closed"
    assert (endings(client, run), len(client.runs.get(talk.id).attempts)) == (["exited"], 1)
    assert daemon.worker_pid() == worker


def test_a_restart_answers_each_wait_with_the_state_as_it_is(daemon):
    client = daemon.tenant(max_leases=1)
    holder, keyed = running(client), client.idempotent("key")
    first = keyed.runs.submit(request("true"))
    with ThreadPoolExecutor(5) as pool:
        waits = [
            pool.submit(client.runs.get, holder.id, wait=600),
            pool.submit(keyed.runs.submit, request("true"), wait=600),
            pool.submit(client.runs.submit, request("true"), wait=600),
            pool.submit(lambda: client.runs.submit_batch([request("true")], wait=600).runs[0]),
        ]
        eventually(lambda: len(client.runs.list().items) == 4)
        daemon.restart()
        client.runs.cancel(holder.id)
    runs = [wait.result() for wait in waits]
    assert [run.state for run in runs] == ["running", "queued", "queued", "queued"]
    assert runs[1].id == first.id
    assert {run.id for run in client.runs.list().items} == {run.id for run in runs}
    assert [endings(client, run) for run in runs[1:]] == [["exited"]] * 3


def test_a_pause_of_the_daemon_makes_no_timeout(daemon):
    client = daemon.client()
    talk = Talk(client, published(client, daemon.profile, turn_seconds=3))
    talk.start("import sys, time; say('begun'); sys.stdout.flush(); time.sleep(2.5); say('x' * 200_000)")
    next(event for event in client.sessions.events(talk.id) if said([event]))
    run = running(client, "sleep 1", limits={"timeout_seconds": 3})
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(4)
    daemon.process.send_signal(signal.SIGCONT)
    outcome = client.runs.get(run.id, wait=60).outcome
    assert (outcome.ending, outcome.exit_code) == ("exited", 0)
    assert 1000 <= outcome.usage.wall_ms < 3000
    assert talk.until("turn.ended")[-1].data["outcome"] == "completed"
    talk.close()


def test_a_lease_that_runs_out_ends_the_guest_and_a_workspace_waits(daemon):
    assert daemon.reload(f"{CONFIG}lease_seconds = 2")
    client, talk = daemon.client(), session_with_work(daemon)
    run = guest(client, "60141")
    daemon.kill()
    eventually(lambda: not processes("60141"))
    daemon.start()
    assert endings(client, run) == ["lost"]
    assert_lost_with_its_work(talk)


@pytest.mark.parametrize("daemon_too", [False, True], ids=["the worker", "both"])
def test_guests_die_with_the_worker_and_workspaces_are_saved(daemon, daemon_too):
    client, talk = daemon.client(), session_with_work(daemon)
    run, retried = guest(client, "60142"), guest(client, "60143", retries=1)
    doomed = processes("60143")
    if daemon_too:
        daemon.kill()
    daemon.kill_worker()
    eventually(lambda: not processes("60142"))
    if daemon_too:
        daemon.start()
    assert (endings(client, run), client.runs.log(run.id)) == (["lost"], b"started\n")
    assert_lost_with_its_work(talk)
    eventually(lambda: processes("60143") not in ([], doomed))
    assert [attempt.ending for attempt in client.runs.cancel(retried.id).attempts] == ["lost", "cancelled"]
    eventually(lambda: not any((leaks.sandboxes(daemon) | leaks.strays(daemon)).values()))


def test_a_clean_stop_saves_workspaces_keeps_the_queue_and_leaves_nothing(daemon):
    client, talk = daemon.tenant(max_leases=1), session_with_work(daemon)
    run, queued = guest(client, "60144"), client.runs.submit(request("true"))
    worker, cgroups = daemon.worker_pid(), leaks._cgroups(daemon)
    daemon.process.terminate()
    eventually(lambda: "draining" in daemon.log())
    with pytest.raises(Problem) as refused:
        client.runs.submit(request("true"))
    assert (refused.value.status, refused.value.code) == (503, "draining")
    assert daemon.process.wait(60) == 0
    assert (processes("60144"), Path(f"/proc/{worker}").exists()) == ([], False)
    assert cgroups
    assert [path for path in (*cgroups, *daemon.state_dir.glob("scratch/sandboxes/*")) if path.exists()] == []
    daemon.start()
    assert (endings(client, run), endings(client, queued)) == (["lost"], ["exited"])
    assert_lost_with_its_work(talk)


def test_a_signal_during_a_restart_waits_for_the_new_daemon(daemon):
    client, before = daemon.client(), len(daemon.log())

    def hang_up_until_ready():
        assert daemon.process.poll() is None
        daemon.process.send_signal(signal.SIGHUP)
        return "message=ready" in daemon.log()[before:]

    daemon.process.send_signal(signal.SIGUSR2)
    eventually(hang_up_until_ready)
    eventually(lambda: "message=reloaded" in daemon.log().rpartition("message=ready")[2])
    daemon.kill_worker()
    worker = eventually(daemon.worker_pid)
    guest(client, "60146")
    assert f"SigBlk:\t{0:016}\n" in Path(f"/proc/{worker}/status").read_text()

    before = len(daemon.log())
    daemon.process.send_signal(signal.SIGUSR2)
    eventually(lambda: "message=restarting" in daemon.log()[before:])
    assert daemon.stop() == 0
    assert (processes("60146"), Path(f"/proc/{worker}").exists()) == ([], False)


@pytest.mark.system
@pytest.mark.parametrize("command", ["reset", "restore"])
def test_reset_and_restore_first_stop_the_worker_that_a_killed_daemon_left(daemon, command):
    client = daemon.client()
    run, arguments = guest(client, "60145"), []
    if command == "restore":
        arguments.append(daemon.write("backup.tar", b"".join(client.host.backup())))
    daemon.kill()
    assert processes("60145")
    if command == "restore":
        (daemon.state_dir / "data").rename(daemon.folder / "old-data")
    argv = daemon.account.command(LAUNCHER, command, *arguments, "--state-dir", daemon.state_dir)
    done = subprocess.run(argv, capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stderr
    assert (daemon.worker_pid(), processes("60145")) == (None, [])
    daemon.start()
    assert endings(client, run) == ["lost"]
