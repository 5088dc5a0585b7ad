import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.daemon.areas.sessions.live import COMMIT_LINES
from pinfold.protocols.acp.framing import MAX_LINE_BYTES
from pinfold.protocols.problems import Problem
from tests.support.agents import Talk, of_type, said, updates


def refusal(action, *arguments):
    with pytest.raises(Problem) as raised:
        action(*arguments)
    return raised.value.status, raised.value.code


def endings(talk):
    """Each turn's outcome, and why the session ended."""
    log = talk.log()
    assert [event.type for event in log[-2:]] == ["session.ended", "finished"]
    assert [e["turn"] for e in of_type(log, "turn.started")] == [
        e["turn"] for e in of_type(log, "turn.ended")
    ]
    return [ending["outcome"] for ending in of_type(log, "turn.ended")], log[-2].data["reason"]


def test_the_agent_runs_under_the_image_contract(stage):
    talk = stage.talk(configuration={"tone": "dry ☃"})
    assert talk.value("[os.getuid(), os.getgid(), os.getcwd()]") == [65532, 65532, "/workspace"]
    folders = ["/", "/usr", "/etc", "/home", "/dev", "/workspace", "/tmp", "/home/checkfu", "/dev/shm"]
    assert talk.value(f"[f for f in {folders} if os.access(f, os.W_OK)]") == folders[5:]
    status = dict(
        line.split(":\t") for line in talk.value("list(open('/proc/self/status'))") if ":\t" in line
    )
    assert (int(status["CapEff"], 16), int(status["CapBnd"], 16), int(status["NoNewPrivs"])) == (0, 0, 1)
    assert talk.value("[CONFIGURATION, os.environ['HOME']]") == [{"tone": "dry ☃"}, "/home/checkfu"]


def test_a_prompt_returns_202_and_its_result_is_on_the_stream(stage):
    talk, http = stage.talk(), stage.daemon.http()
    request = {"json": {"text": "receive()\nsay('done')"}, "headers": {"Idempotency-Key": talk.id}}
    replies = [http.post(f"/v1/sessions/{talk.id}/prompts", **request) for _ in range(2)]
    assert [(reply.status_code, reply.json()["turn"]) for reply in replies] == [(202, 1)] * 2
    assert stage.client.sessions.get(talk.id).state == "busy"
    assert refusal(talk.start, "pass") == (409, "turn_in_progress")
    stage.client.sessions.request(talk.id, "_wake", {})
    assert said(talk.until("turn.ended")) == "done"
    assert (talk.close().turns, endings(talk)) == (1, (["completed"], "closed"))
    assert refusal(talk.start, "pass") == (409, "session_ended")


@pytest.mark.slow
def test_a_line_of_several_megabytes_is_delivered_whole_both_ways(stage):
    text = "é\u2028" * 600_000
    blocks = [
        {"type": "text", "text": "say(request['params']['prompt'][1]['text'])"},
        {"type": "text", "text": text},
    ]
    assert said(stage.talk().turn(blocks)) == text


def test_a_line_that_never_ends_fails_the_session_at_the_stated_limit(stage):
    talk = stage.talk()
    assert f"{MAX_LINE_BYTES:,} bytes" in talk.turn("while True: raw(b'x' * 65536)")[-1].data["detail"]
    assert endings(talk) == (["failed"], "output_limit")


@pytest.mark.slow
def test_a_flood_meets_the_limit_on_events(stage):
    talk = stage.talk()
    talk.start("while True: say('x')")
    assert endings(talk) == (["failed"], "output_limit")
    assert 30000 <= len(talk.log()) < 30010


def test_noise_and_stderr_are_recorded_and_the_session_goes_on(stage):
    code = r"raw(b'INFO up\n\x1b[2K\n[1, 2]\n\xff\n'); print('oops', file=sys.stderr); say('fine')"
    talk = stage.talk()
    assert said(talk.turn(code)) == "fine"
    talk.close()
    assert [noise["text"] for noise in of_type(talk.log(), "agent.noise")] == [
        "INFO up",
        "\x1b[2K",
        "[1, 2]",
        "\ufffd",
    ]
    assert of_type(talk.log(), "agent.stderr") == [{"text": "oops"}]


def test_more_short_lines_than_one_write_takes_are_all_recorded_in_order(stage):
    numbers, talk = list(map(str, range(2 * COMMIT_LINES + 1))), stage.talk()
    talk.turn(rf"raw(b''.join(b'%d\n' % n for n in range({len(numbers)})))")
    talk.close()
    assert [noise["text"] for noise in of_type(talk.log(), "agent.noise")] == numbers


def test_updates_outside_a_turn_and_unknown_fields_are_kept_in_order(stage):
    talk = stage.talk(configuration={"on_new": "update('early', extra=[1])"})
    talk.turn(
        "say('in'); send(id=request['id'], result={'stopReason': 'end_turn'}); update('late'); stop = None"
    )
    talk.close()
    early, inside, late = updates(talk.log())
    assert (early, inside["content"]["text"]) == ({"sessionUpdate": "early", "extra": [1]}, "in")
    assert late == {"sessionUpdate": "late"}


@pytest.mark.parametrize("request_id", ["p-1", "7", 0])
def test_a_permission_request_waits_for_the_user_and_is_answered_with_its_own_id(stage, request_id):
    talk, sessions = stage.talk(), stage.client.sessions
    talk.start(f"say(json.dumps(ask({request_id!r}, title='rm -rf')))")
    talk.until("permission.requested")
    [question] = sessions.get(talk.id).questions
    assert question.title == "rm -rf"
    assert refusal(sessions.answer, talk.id, question.permission, "maybe") == (422, "invalid_request")
    sessions.answer(talk.id, question.permission, "allow")
    answer = json.loads(said(talk.until("turn.ended")))
    assert (answer["id"], answer["result"]["outcome"]["optionId"]) == (request_id, "allow")
    assert refusal(sessions.answer, talk.id, question.permission, "allow") == (409, "already_answered")


@pytest.mark.parametrize(("policy", "option"), [("allow", "allow"), ("deny", "reject")])
def test_a_policy_answers_without_the_user(stage, policy, option):
    assert stage.talk(permissions=policy).value("ask()['result']['outcome']['optionId']") == option


def test_a_cancel_that_is_answered_end_turn_gives_one_terminal_event_and_the_session_goes_on(stage):
    talk = stage.talk()
    talk.start("receive()")
    stage.client.sessions.cancel(talk.id)
    talk.until("turn.ended")
    talk.turn("pass")
    talk.close()
    assert endings(talk) == (["cancelled", "completed"], "closed")


def test_a_cancel_that_is_never_answered_kills_the_agent_after_the_grace_period(stage):
    talk = stage.talk()
    talk.start("import time; time.sleep(600)")
    stage.client.sessions.cancel(talk.id)
    assert endings(talk) == (["cancelled"], "unresponsive")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "code", "expected"),
    [
        ({}, "os._exit(3)", (["failed"], "exited")),
        ({}, "os.kill(os.getpid(), 9)", (["failed"], "exited")),
        ({}, "b'x' * (1 << 30)", (["failed"], "out_of_memory")),
        ({"turn_seconds": 0.2, "idle_seconds": 1.5}, "receive()", (["timeout"], "idle_timeout")),
        ({"total_seconds": 2}, "import time; time.sleep(600)", (["timeout"], "total_timeout")),
    ],
)
def test_however_a_session_ends_its_turn_gets_one_terminal_event(stage, settings, code, expected):
    talk = stage.talk(**settings)
    talk.start(code)
    assert endings(talk) == expected
    assert stage.client.sessions.get(talk.id).end.reason == expected[1]


def test_closing_drains_the_turn_in_flight_and_then_kills(stage):
    talk = stage.talk()
    talk.start("receive(); say('last words'); send(id=request['id'], result={'stopReason': 'end_turn'})\n"
               "sys.stdout.flush(); import time; time.sleep(600)")  # fmt: skip
    assert talk.close().state == "ended"
    assert (said(talk.log()), endings(talk)) == ("last words", (["completed"], "closed"))


@pytest.mark.slow
def test_readers_resume_with_no_gap_or_repeat_and_one_that_stalls_slows_nobody(stage):
    talk, count = stage.talk(), 8000
    with socket.socket(socket.AF_UNIX) as stalled, ThreadPoolExecutor() as pool:
        stalled.connect(stage.daemon.url.removeprefix("unix:"))
        head = f"GET /v1/sessions/{talk.id}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {stage.daemon.token}"
        stalled.sendall(f"{head}\r\n\r\n".encode())
        readers = [pool.submit(talk.log) for _ in range(2)]
        assert said(talk.turn(f"for n in range({count}): say('%500d' % n)")).split() == [
            *map(str, range(count))
        ]
        talk.close()
        first, second = (reader.result() for reader in readers)
    assert first == second
    assert [event.id for event in first] == list(range(1, len(first) + 1))
    resumed = (
        stage.daemon.http().get(f"/v1/sessions/{talk.id}/events", headers={"Last-Event-ID": "7990"}).text
    )
    assert [int(line[4:]) for line in resumed.split("\n") if line.startswith("id: ")] == [
        e.id for e in first[7990:]
    ]


@pytest.mark.slow
def test_the_workers_death_ends_the_open_turn_once_and_a_queued_session_starts_afterwards(narrow_stage):
    stage = narrow_stage
    talk, sessions = stage.talk(), stage.client.sessions
    queued, withdrawn = (sessions.create({"agent": stage.agent()}) for _ in range(2))
    assert (queued.state, refusal(sessions.prompt, queued.id, "pass")) == (
        "queued",
        (409, "session_not_ready"),
    )
    assert sessions.close(withdrawn.id).end.reason == "closed"
    talk.turn("say('kept'); open('saved', 'w').write('before the death')")
    talk.start("receive()")
    stage.daemon.kill_worker()
    assert (said(talk.log()), endings(talk)) == ("kept", (["completed", "lost"], "lost"))
    assert b"+before the death" in b"".join(sessions.patch(talk.id))
    assert sessions.get(queued.id, wait=60).state == "idle"
    sessions.close(queued.id)

    talk = Talk(stage.client, stage.agent())
    talk.turn("open('saved', 'w').write('by a clean stop')")
    assert stage.daemon.stop() == 0
    stage.daemon.start()
    assert endings(talk) == (["completed"], "lost")
    assert b"+by a clean stop" in b"".join(sessions.patch(talk.id))
