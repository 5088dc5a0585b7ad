"""A short form of `python -m bench crashes`, and the moments that it is least likely to hit."""

import gc

import pytest

from tests.support.crashes import Crashes
from tests.support.daemon import eventually
from tests.support.guests import request


@pytest.mark.slow
# httpcore leaves a Unix socket to the collector if it cannot connect.
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
def test_random_kills_under_mixed_work_lose_double_and_leak_nothing():
    with Crashes(seed=0) as crashes:
        crashes.prepare().crash(6)
    gc.collect()
    assert {victim for victims, _ in crashes.kills for victim in victims} == {"daemon", "worker"}
    assert {run.kind for run in crashes.work.runs} == {"command", "check", "session"}


@pytest.mark.slow
def test_a_run_that_comes_between_two_workers_is_not_lost_with_the_daemon(start_daemon):
    daemon = start_daemon()
    client = daemon.client()
    daemon.kill_worker()
    eventually(lambda: "the worker died" in daemon.log())
    run = client.runs.submit(request("true"))
    daemon.kill()
    daemon.start()
    assert [attempt.ending for attempt in client.runs.get(run.id, wait=60).attempts] == ["exited"]
