"""What is acknowledged is in the session's log, and no retry puts it there twice."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pinfold.daemon.state import StateDir
from pinfold.protocols.problems import Problem
from tests.support.agents import of_type
from tests.support.daemon import eventually


def database(daemon):
    return closing(sqlite3.connect(StateDir(daemon.state_dir).database))


@pytest.mark.parametrize(("action", "arguments"), [("prompt", ["pass"]), ("request", ["_echo", {}])])
def test_an_idempotency_key_is_stored_in_one_transaction_with_what_the_agent_is_sent(
    stage, action, arguments
):
    talk = stage.talk()
    getattr(stage.client.idempotent(talk.id).sessions, action)(talk.id, *arguments)
    with database(stage.daemon) as db:
        # Each transaction has one time, and gives it to all its rows.
        sent = "SELECT max(at) FROM events WHERE stream = ? AND type = 'acp.sent'"
        remembered = "SELECT created_at FROM idempotency WHERE key = ?"
        assert db.execute(remembered, [talk.id]).fetchone() == db.execute(sent, [talk.id]).fetchone()


@pytest.mark.slow
def test_a_prompt_that_the_workers_death_keeps_out_of_the_log_is_refused(narrow_stage):
    talk, daemon, sessions = narrow_stage.talk(), narrow_stage.daemon, narrow_stage.client.sessions
    with ThreadPoolExecutor() as pool, database(daemon) as db:
        db.execute("BEGIN IMMEDIATE")
        # The log is held up in this commit, so the prompt waits for the next.
        pool.submit(sessions.request, talk.id, "_echo", {})
        time.sleep(0.5)
        prompt = pool.submit(talk.start, "pass")
        eventually(lambda: sessions.get(talk.id).state == "busy")
        daemon.kill_worker()
        eventually(lambda: "the worker died" in daemon.log())
        db.rollback()
    assert not of_type(talk.log(), "turn.started")
    assert prompt.exception().code == "session_ended"


@pytest.mark.slow
def test_a_session_that_a_new_daemon_finds_lost_is_never_said_to_be_starting(narrow_stage):
    talk, daemon = narrow_stage.talk(), narrow_stage.daemon
    # Saving so many files outlasts the start.
    talk.turn("for i in range(3000): open(f'/workspace/{i}', 'w').close()")
    daemon.kill()
    daemon.kill_worker()
    daemon.start()
    assert talk.client.sessions.get(talk.id).state in ("closing", "ended")
    with pytest.raises(Problem) as raised:
        talk.start("pass")
    assert raised.value.code == "session_ended"
