"""Jobs on a real daemon. A verification that awaits its review stays unfinished, and needs no sandbox."""

import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from tests.support.daemon import eventually

CONTRACT = {"name": "essay", "result_kind": "pass_fail", "stages": [{"key": "review", "kind": "review"}]}
SUBMISSION = {"contract": "essay", "summary_md": "An essay."}


def with_contract(client):
    client.contracts.upload({"contract": CONTRACT, "files": {}})
    return client


def awaiting_review(client):
    job = client.verifications.submit(SUBMISSION).id
    eventually(lambda: client.verifications.get(job).state == "awaiting_result")
    return job


def edit_while_stopped(daemon, sql, *parameters):
    assert daemon.stop() == 0
    with closing(sqlite3.connect(daemon.state_dir / "data" / "pinfold.db")) as db, db:
        assert db.execute(sql, parameters).rowcount == 1
    daemon.start()


def test_of_thirty_jobs_added_at_once_only_the_limit_is_accepted(start_daemon):
    daemon = start_daemon()
    client = with_contract(daemon.tenant(max_queued=2))
    senders = [daemon.http(client.link.token) for _ in range(30)]
    with ThreadPoolExecutor(len(senders)) as pool:
        # The requests pile up meanwhile, so that their writes share a commit.
        daemon.process.send_signal(signal.SIGSTOP)
        replies = [pool.submit(http.post, "/v1/verifications", json=SUBMISSION) for http in senders]
        wait(replies, timeout=0.5)
        daemon.process.send_signal(signal.SIGCONT)
    assert sorted(reply.result().status_code for reply in replies) == [201] * 2 + [429] * 28
    assert len(client.verifications.list().items) == 2


def test_a_finished_job_gives_its_place_back(daemon):
    client = with_contract(daemon.tenant(max_queued=1))
    first = awaiting_review(client)
    assert daemon.http(client.link.token).post("/v1/verifications", json=SUBMISSION).status_code == 429
    client.verifications.cancel(first)
    awaiting_review(client)


def test_a_job_that_is_rolled_back_gives_its_place_back(daemon):
    client = with_contract(daemon.tenant(max_queued=1, max_stored_mb=1))
    contract = CONTRACT | {
        "name": "upload",
        "submission_requirements": {"required_artifacts": [{"role": "text"}]},
    }
    client.contracts.upload({"contract": contract, "files": {}})
    too_large = {"contract": "upload", "artifacts": [{"role": "text", "filename": "a", "text": "a" * 2**21}]}
    refusal = daemon.http(client.link.token).post("/v1/verifications", json=too_large)
    assert refusal.json()["code"] == "storage_quota"
    awaiting_review(client)


@pytest.mark.parametrize("change", ["workflow = 'withdrawn'", "spec = '{}'"])
def test_a_stored_job_that_cannot_be_read_fails_alone(start_daemon, change):
    daemon = start_daemon()
    client = with_contract(daemon.client())
    broken, sound = awaiting_review(client), awaiting_review(client)
    edit_while_stopped(daemon, f"UPDATE jobs SET {change} WHERE id = ?", broken)
    client = daemon.client()
    last = list(client.verifications.events(broken))[-1]
    assert last.data["error"]["code"] == "unreadable_job"
    client.verifications.post_result(sound, "review", {"result": "verified"})
    assert client.verifications.get(sound, wait=60).result == "verified"


@pytest.mark.parametrize(
    ("workflow", "path"),
    [("build", "builds"), ("gate", "gates"), ("harness conformance", "harness-conformances")],
)
def test_a_job_that_cannot_be_read_says_so_and_does_not_break_its_list(start_daemon, workflow, path):
    daemon = start_daemon()
    job = awaiting_review(with_contract(daemon.client()))
    edit_while_stopped(daemon, "UPDATE jobs SET workflow = ? WHERE id = ?", workflow, job)
    http = daemon.http()
    assert http.get(f"/v1/{path}/{job}", params={"wait": 60}).json()["code"] == "unreadable_job"
    assert http.get(f"/v1/{path}").json()["items"] == []


def test_a_contracts_conformance_that_cannot_be_read_fails(start_daemon):
    daemon = start_daemon()
    job = awaiting_review(with_contract(daemon.client()))
    edit_while_stopped(daemon, "UPDATE jobs SET workflow = 'conformance' WHERE id = ?", job)
    found = daemon.http().get(f"/v1/conformances/{job}", params={"wait": 60}).json()
    assert found["state"] == "failed"
    assert "cannot read the stored job" in found["state_reason"]
