import base64
import hashlib
import io
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import CommandRequest, Problem
from tests.support.guests import LITE, QUICK, output, processes, python, request, running, shell


def test_a_command_gives_its_output_and_status(client):
    run = client.runs.submit(CommandRequest(command=["sh", "-c", "echo out; echo err >&2; exit 3"]), wait=60)
    assert (run.state, run.shape, run.outcome.ending, run.outcome.exit_code) == (
        "finished",
        "basic",
        "exited",
        3,
    )
    assert client.runs.log(run.id) == b"out\nerr\n"
    assert [event.type for event in client.runs.events(run.id)] == ["queued", "started", "output", "finished"]


def test_a_run_has_the_documented_shape(daemon, client):
    reply = daemon.http(client.link.token).post("/v1/runs?wait=60", json=request("true")).json()
    assert re.fullmatch("sha256:[0-9a-f]{64}", reply["runtime_digest"])
    (attempt,) = reply["attempts"]
    assert (reply["id"][:4], attempt["id"][:4], attempt["ending"]) == ("run_", "att_", "exited")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", attempt["leased_at"])
    assert attempt["leased_at"] <= attempt["released_at"]
    assert reply["outcome"]["protocol"] == "tfp.sandbox-harness/v0.1"
    assert set(reply["outcome"]["usage"]) == {"wall_ms", "cpu_ms", "peak_memory_bytes"}


def test_the_smallest_shape_that_covers_the_ask_is_used(client):
    asks = (LITE, {}, {"memory_mb": 1025}, {"vcpu": 0.6})
    assert [shell(client, "true", limits=ask)[0].shape for ask in asks] == [
        "lite",
        "basic",
        "standard-1",
        "standard-2",
    ]


def test_files_variables_and_input_reach_the_guest(client):
    large = os.urandom(3 << 20)
    files = [
        {"filename": "a b é.txt", "text": "é"},
        {"filename": "raw", "base64": "AP8="},
        {"filename": "large", "blob": client.blobs.upload(io.BytesIO(large)).blob},
    ]
    script = 'cat "a b é.txt" -; od -An -tx1 raw; sha256sum < large; echo "$WORD"'
    log = output(shell(client, script, files=files, stdin={"text": "in"}, env={"WORD": "$(x) y"}))
    assert log.splitlines() == ["éin 00 ff", f"{hashlib.sha256(large).hexdigest()}  -", "$(x) y"]


def test_a_program_that_is_not_there_fails_to_start_and_is_named(client):
    outcome = client.runs.submit(CommandRequest(command=["no-such-program"]), wait=60).outcome
    assert (outcome.ending, outcome.exit_code) == ("failed_to_start", None)
    assert "'no-such-program': No such file" in outcome.detail


def test_multiprocessing_the_user_name_and_localhost_work(client):
    source = """
        import getpass, multiprocessing, socket, sqlite3, ssl
        with multiprocessing.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]), getpass.getuser(), socket.gethostbyname("localhost"))
    """
    assert output(python(client, source, limits=QUICK)) == "[1, 2] guest 127.0.0.1"


def test_endless_output_keeps_its_start_and_does_not_end_the_run(client):
    run, log = shell(client, "echo first; yes | head -c 5000000; exit 5")
    assert (run.outcome.exit_code, run.outcome.log_truncated) == (5, True)
    assert (len(log), log[:8]) == (256 * 1024, "first\ny\n")


def test_a_log_that_is_not_utf_8_or_is_cut_in_a_character_keeps_its_bytes(client):
    content = b"\xff\n\n" + "\u2028€".encode() * 60_000
    run, _ = shell(client, "cat", stdin={"base64": base64.b64encode(content).decode()})
    assert client.runs.log(run.id) == content[: 256 * 1024]
    pieces = [event.data for event in client.runs.events(run.id) if event.type == "output"]
    streamed = [
        base64.b64decode(data["base64"]) if "base64" in data else data["text"].encode() for data in pieces
    ]
    assert b"".join(streamed) == content[: 256 * 1024]


def test_a_run_ends_with_its_main_process_whatever_holds_its_output(client):
    assert output(shell(client, "setsid sleep 60125 & echo done", limits={"timeout_seconds": 30})) == "done"
    assert not processes("60125")


def test_a_guest_may_exit_without_reading_its_input(client):
    assert output(shell(client, "head -c 2", stdin={"text": "ab" * 2_000_000})) == "ab"


def test_a_guest_that_exits_as_it_is_killed_has_one_outcome(client):
    for delay in range(12):
        run = client.runs.submit(
            request(f"sleep 0.00{delay % 6}", limits={"timeout_seconds": 0.004 + delay / 2000})
        )
        ending = (
            client.runs.cancel(run.id) if delay % 2 else client.runs.get(run.id, wait=60)
        ).outcome.ending
        finals = [event.data["ending"] for event in client.runs.events(run.id) if event.type == "finished"]
        assert finals == [ending]
        assert ending in ("exited", "timeout", "cancelled")


def test_cancelling_kills_the_guest_and_a_second_cancel_changes_nothing(client):
    run = running(client, "exec sleep 60126")
    cancelled = client.runs.cancel(run.id)
    assert (cancelled.outcome.ending, cancelled.verdict) == ("cancelled", None)
    assert not processes("60126")
    assert client.runs.cancel(run.id) == cancelled


def test_output_streams_while_the_guest_runs_and_a_stream_resumes_after_an_id(daemon, client):
    run = running(client)
    events = client.runs.events(run.id)
    assert [next(events).type for _ in range(3)] == ["queued", "started", "output"]
    client.runs.cancel(run.id)
    assert [(event.id, event.type) for event in events] == [(4, "finished")]
    resumed = daemon.http(client.link.token).get(f"/v1/runs/{run.id}/events", headers={"Last-Event-ID": "2"})
    assert re.findall(r"^id: (\d+)", resumed.text, re.M) == ["3", "4"]
    assert list(client.runs.events(run.id, after=4)) == []


def test_a_wait_that_runs_out_gives_the_run_as_it_is(client):
    assert client.runs.get(running(client).id, wait=0.05).state == "running"


def test_lists_are_paged_newest_first(client):
    ids = [shell(client, "true")[0].id for _ in range(3)]
    first = client.runs.list(limit=2)
    rest = client.runs.list(limit=2, cursor=first.next_cursor)
    assert [run.id for run in first.items + rest.items] == ids[::-1]
    assert rest.next_cursor is None
    assert client.runs.list(kind="check").items == []


def test_a_batch_is_stored_whole_or_not_at_all(client):
    with pytest.raises(Problem, match=r"runs\[1\]"):
        client.runs.submit_batch([request("true"), request("true", image="python:3")])
    assert client.runs.list().items == []
    batch = client.runs.submit_batch([request(f"exit {n}") for n in range(5)], wait=60)
    assert [run.outcome.exit_code for run in batch.runs] == list(range(5))


def test_an_idempotency_key_gives_one_run_however_its_retries_overlap(client):
    keyed = client.idempotent("once")
    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda _: keyed.runs.submit(request("true"), wait=60), range(6)))
    assert {(run.id, run.state) for run in runs} == {(client.runs.list().items[0].id, "finished")}
    assert len(client.runs.list().items) == 1
    with pytest.raises(Problem) as refused:
        keyed.runs.submit(request("false"))
    assert (refused.value.status, refused.value.code) == (409, "idempotency_key_reused")


def test_a_deleted_upload_is_refunded_and_can_no_longer_be_named(client):
    blob = client.blobs.upload(b"x" * 100_000).blob
    assert client.tokens.identity().tenant.usage.stored_bytes == 100_000
    client.blobs.delete(blob)
    assert client.tokens.identity().tenant.usage.stored_bytes == 0
    with pytest.raises(Problem, match=r"stdin\.blob: there is no blob"):
        client.runs.submit(request("cat", stdin={"blob": blob}))


def test_a_retry_does_not_sit_out_the_wait_of_the_request_that_it_overlaps(client):
    keyed, body = client.idempotent("overlap"), request("sleep 600", stdin={"text": "a" * 4_000_000})
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(keyed.runs.submit, body, wait=20)
        time.sleep(0.005)
        retry = keyed.runs.submit(body)
        assert not first.done()
        client.runs.cancel(retry.id)
        assert first.result().id == retry.id
