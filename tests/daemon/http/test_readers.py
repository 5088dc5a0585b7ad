"""What a reader costs, whether or not it reads."""

import json
import os
import selectors
from contextlib import ExitStack

import pytest

from pinfold import Problem
from pinfold.daemon.http.app import LARGE_BODIES_PER_TENANT, SMALL_JSON_BYTES
from pinfold.daemon.http.readers import REQUESTS_PER_STREAM
from pinfold.daemon.services.buffers import MEMORY_BYTES
from pinfold.protocols.limits import MB
from tests.support import leaks, readers
from tests.support.agents import SCRIPTED_AGENT, Talk, of_type, published, release_of, verified_profile
from tests.support.daemon import Daemon, eventually
from tests.support.guests import request, running

pytestmark = pytest.mark.slow

MAX_STREAMS = 40


@pytest.fixture(scope="module")
def daemon():
    # So that large blocks go back to the system when they are freed, and resident memory is what is held.
    with Daemon(f"[quotas]\nmax_streams = {MAX_STREAMS}", env={"MALLOC_MMAP_THRESHOLD_": "65536"}) as own:
        yield own.start()


def stalled(stack, daemon, client, count, *request):
    sockets = [stack.enter_context(readers.ask(daemon, client.link.token, *request)) for _ in range(count)]
    assert {readers.status(reader) for reader in sockets} <= {200, 201}
    return sockets


def spilled(daemon):
    links = (os.path.realpath(fd.path) for fd in os.scandir(f"/proc/{daemon.process.pid}/fd"))
    return sum(link.endswith("(deleted)") and link.startswith(str(daemon.state_dir)) for link in links)


def test_a_tenants_streams_are_capped_and_each_that_closes_makes_room(daemon, client):
    run, other = running(client), daemon.tenant()
    with ExitStack() as stack:
        sockets = stalled(stack, daemon, client, MAX_STREAMS, f"/v1/runs/{run.id}/events")
        for read in (lambda: next(client.runs.events(run.id)), lambda: client.runs.log(run.id)):
            with pytest.raises(Problem, match=r"quotas\.max_streams") as refusal:
                read()
            assert (refusal.value.status, refusal.value.code) == (429, "too_many_streams")
        assert client.runs.get(run.id).state == "running"
        assert list(other.runs.events(other.runs.submit({"kind": "command", "command": ["true"]}).id))
        sockets[0].close()
        eventually(lambda: daemon.http(client.link.token).get(f"/v1/runs/{run.id}/log").is_success)


def test_a_tenants_requests_that_wait_are_capped_too(daemon, client):
    path, http = f"/v1/runs/{running(client).id}", daemon.http(client.link.token)
    with ExitStack() as stack, selectors.DefaultSelector() as answers:
        for _ in range(REQUESTS_PER_STREAM * MAX_STREAMS + 1):
            reader = stack.enter_context(readers.ask(daemon, client.link.token, f"{path}?wait=600"))
            answers.register(reader, selectors.EVENT_READ)
        assert [readers.status(key.fileobj) for key, _ in answers.select(60)] == [429]
        assert http.get(path).json()["code"] == "too_many_requests"
        assert daemon.tenant().runs.list().items == []
    eventually(lambda: http.get(path).is_success)


def test_a_request_that_waits_has_given_up_its_place_among_the_large_bodies(daemon, client):
    body = request("sleep 600", stdin={"text": "x" * SMALL_JSON_BYTES})
    with ExitStack() as stack:
        for _ in range(LARGE_BODIES_PER_TENANT + 1):
            stack.enter_context(readers.ask(daemon, client.link.token, "/v1/runs?wait=600", body))
        eventually(lambda: len(client.runs.list().items) == LARGE_BODIES_PER_TENANT + 1)


def test_readers_of_a_large_event_hold_a_piece_each_and_get_it_whole(daemon, client):
    talk = Talk(client, published(client, verified_profile(client, release_of(SCRIPTED_AGENT))))
    prompt = "#" + "é€x" * 1_000_000
    assert of_type(talk.turn(prompt), "acp.sent")[-1]["params"]["prompt"][0]["text"] == prompt
    talk.close()
    before = leaks.resident_mb(daemon.process.pid)
    with ExitStack() as stack:
        sockets = stalled(stack, daemon, client, MAX_STREAMS - 1, f"/v1/sessions/{talk.id}/events")
        # Readers take turns, so when this one has it all, the others have stalled.
        log = talk.log()
        assert leaks.resident_mb(daemon.process.pid) - before < len(sockets) / 2 + 10
        assert readers.rest(sockets[0]).count(b"\nevent: ") == len(log)
    assert [event.id for event in log] == list(range(1, len(log) + 1))


def test_large_replies_that_are_not_read_take_a_fixed_amount_of_memory_and_come_whole(daemon, client):
    batch = {"runs": [readers.large_check(number) for number in range(3)]}
    runs = client.idempotent("k").runs.submit_batch(batch["runs"], wait=120).runs
    assert [run.verdict.findings[999][0] for run in runs] == ["0", "1", "2"]
    before = leaks.resident_mb(daemon.process.pid)
    with ExitStack() as stack:
        repeats = stalled(stack, daemon, client, 15, "/v1/runs/batch", batch, "k")
        gets = stalled(stack, daemon, client, 15, f"/v1/runs/{runs[1].id}")
        assert spilled(daemon) == 30 - MEMORY_BYTES // len(runs[0].model_dump_json())
        assert leaks.resident_mb(daemon.process.pid) - before < MEMORY_BYTES / MB + 25
        expected = [run.model_dump(mode="json") for run in runs]
        for index in (0, -1):
            assert json.loads(readers.rest(repeats[index])) == {"runs": expected}
            assert json.loads(readers.rest(gets[index])) == expected[1]
    eventually(lambda: spilled(daemon) == 0)
