import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.acp import events
from pinfold.protocols.acp.conversation import MAX_OPEN_PERMISSIONS, MAX_UNREAD_BYTES, Bounds, Conversation
from pinfold.protocols.acp.pins import Pins
from pinfold.protocols.problems import Problem

OPTIONS = [
    {"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_always", "allow_once", "reject_once")
]
UPDATE = {"method": "session/update", "params": {"update": {"sessionUpdate": "new_kind"}}}
HELLO = {"id": 0, "result": {"protocolVersion": 1}}
OPENED = {"id": 1, "result": {"sessionId": "s"}}


def begin(bounds=None, **pins):
    pins = Pins(
        image="i", command=("c",), shape="s", idle_seconds=50, turn_seconds=70, total_seconds=999, **pins
    )
    return Conversation(pins, bounds or Bounds(), lambda _: [], 0)


def hear(talk, *messages, now=0):
    talk.stdout(b"".join(json.dumps(message).encode() + b"\n" for message in messages), now)


def in_turn(bounds=None, **pins):
    hear(talk := begin(bounds, **pins), HELLO, OPENED)
    talk.prompt([], 0)
    return talk


def permission(request_id, options=OPTIONS):
    return {"id": request_id, "method": "session/request_permission", "params": {"options": options}}


def logged(talk, kind):
    last = events.last_records(talk.end, talk.open_turn) if talk.end else []
    return [json.loads(data) for type_, data in talk.records + last if type_ == kind]


@pytest.mark.parametrize(
    ("replies", "detail"),
    [
        ([{"id": 0, "error": {"message": "no \ud83d"}}], "refused initialize: no ?"),
        ([{"id": 0, "result": {"protocolVersion": 2}}], "version 2"),
        ([HELLO, {"id": 1, "result": {}}], "no sessionId"),
        ([HELLO], "did not answer session/new"),
    ],
)
def test_a_failed_handshake_names_its_step(replies, detail):
    hear(talk := begin(), *replies)
    talk.tick(talk.deadline)
    assert (talk.end.reason, talk.kill) == ("handshake_failed", True)
    assert detail in talk.end.detail


@pytest.mark.parametrize(
    ("policy", "options", "outcome"),
    [
        ("allow", OPTIONS, {"outcome": "selected", "optionId": "allow_once"}),
        ("deny", OPTIONS, {"outcome": "selected", "optionId": "reject_once"}),
        ("deny", OPTIONS[:2], {"outcome": "cancelled"}),
        ("allow", "nonsense", {"outcome": "cancelled"}),
    ],
)
def test_a_policy_answers_with_the_narrowest_option_that_fits(policy, options, outcome):
    hear(talk := in_turn(permissions=policy), permission(0, options))
    assert logged(talk, "acp.sent")[-1] == {"jsonrpc": "2.0", "id": 0, "result": {"outcome": outcome}}


def test_a_question_takes_one_answer_from_those_offered():
    hear(talk := in_turn(), permission("p"))
    with pytest.raises(Problem, match="allow_once"):
        talk.answer(1, "other", 0)
    talk.answer(1, "allow_once", 0)
    with pytest.raises(Problem, match="no longer open"):
        talk.answer(1, "reject_once", 0)


def test_a_cancel_answers_open_and_later_questions():
    hear(talk := in_turn(), permission("a"))
    talk.cancel(0)
    hear(talk, permission("b"))
    answers = [
        (sent["id"], sent["result"]["outcome"]) for sent in logged(talk, "acp.sent") if "result" in sent
    ]
    assert answers == [("a", {"outcome": "cancelled"}), ("b", {"outcome": "cancelled"})]


def test_open_questions_are_bounded():
    hear(talk := in_turn(), *map(permission, range(MAX_OPEN_PERMISSIONS + 5)))
    assert (len(talk.questions), len(logged(talk, "permission.resolved"))) == (MAX_OPEN_PERMISSIONS, 5)


def test_an_unknown_request_is_not_taken_for_the_reply_with_its_id():
    hear(talk := in_turn(), {"id": 2, "method": "fs/read_text_file"})
    assert logged(talk, "acp.sent")[-1]["error"]["code"] == -32601
    assert talk.open_turn == 1


def test_a_turn_that_times_out_is_cancelled_and_the_session_goes_on():
    (talk := in_turn()).tick(70)
    hear(talk, {"id": 2, "result": {"stopReason": "cancelled"}}, now=71)
    assert [ended["outcome"] for ended in logged(talk, "turn.ended")] == ["timeout"]
    assert talk.prompt([], 72) == 2


def test_chatter_does_not_keep_an_idle_session_alive():
    hear(talk := begin(), HELLO, OPENED)
    hear(talk, UPDATE, now=49)
    talk.tick(50)
    assert (talk.end.reason, talk.kill) == ("idle_timeout", False)
    talk.tick(55)
    assert talk.kill


def test_the_total_limit_ends_a_busy_session():
    hear(talk := begin(), HELLO, OPENED)
    talk.prompt([], 990)
    talk.tick(999)
    assert (talk.end.reason, logged(talk, "turn.ended")[0]["outcome"]) == ("total_timeout", "timeout")


@pytest.mark.parametrize("bounds", [Bounds(max_events=20), Bounds(max_log_bytes=1500)])
def test_a_flood_stops_at_the_limit(bounds):
    hear(talk := in_turn(bounds), *[UPDATE] * 500)
    talk.stderr(b"more\n" * 500)
    assert (talk.end.reason, talk.kill) == ("output_limit", True)
    assert len(talk.records) <= 25


@pytest.mark.parametrize("bounds", [Bounds(), Bounds(max_events=130), Bounds(max_log_bytes=9000)])
def test_lines_that_come_together_are_logged_as_if_each_came_alone(bounds):
    update = b' {"method": "session/update", "params": "\xc3\xa9"}\r\n'
    lines = [update] * 70 + [b"noise\n", b"\n", json.dumps(permission(7)).encode() + b"\n"] + [update] * 200
    together, apart = in_turn(bounds), in_turn(bounds)
    together.stdout(b"".join(lines), 0)
    for line in lines:
        apart.stdout(line, 0)
    assert (together.records, together.snapshot(0)) == (apart.records, apart.snapshot(0))
    assert together.snapshot(0)["conversation"]["log"][1] == sum(len(d.encode()) for _, d in together.records)


@pytest.mark.parametrize("bounds", [Bounds(max_events=20), Bounds(max_log_bytes=1500)])
def test_a_flood_of_blank_lines_stops_too(bounds):
    (talk := in_turn(bounds)).stdout(b"   \r\n" * 500, 0)
    assert (talk.end.reason, logged(talk, events.NOISE)) == ("output_limit", [])


@pytest.mark.slow
def test_an_agent_that_never_reads_cannot_fill_memory_with_replies():
    hear(talk := in_turn(), *[{"id": "x" * 2**22, "method": "x"}] * 12)
    assert talk.end.reason == "unresponsive"
    assert len(talk.unsent) < MAX_UNREAD_BYTES + 2**23


def test_stderr_without_a_newline_is_recorded_in_pieces_and_to_its_end():
    talk = begin()
    for data in [b"x" * 50_000] * 3 + [b""]:
        talk.stderr(data)
    assert [len(line["text"]) for line in logged(talk, "agent.stderr")] == [100_000, 50_000]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.sampled_from(["prompt", "cancel", "tick", "ask", "answer", "close", 2, 3, 4]), max_size=25)
)
def test_whatever_happens_each_turn_ends_once_and_each_question_is_answered_once(steps):
    talk, now = in_turn(), 0
    for number, step in enumerate([*steps, "close"]):
        with suppress(Problem):
            if step == "prompt":
                talk.prompt([], now)
            elif step == "tick":
                talk.tick(now := min(talk.deadline, 10_000))
            elif step == "ask":
                hear(talk, permission(f"p{number}"), now=now)
            elif step == "answer":
                talk.answer(min(talk.questions, default=1), None, now)
            elif isinstance(step, int):
                hear(talk, {"id": step, "result": {"stopReason": "end_turn"}}, now=now)
            else:
                getattr(talk, step)(now)
    assert [ended["turn"] for ended in logged(talk, "turn.ended")] == list(range(1, talk.turns + 1))
    asked, resolved = (logged(talk, f"permission.{kind}") for kind in ("requested", "resolved"))
    assert sorted(e["permission"] for e in resolved) == [e["permission"] for e in asked]
