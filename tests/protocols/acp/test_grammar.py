import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.acp import events, framing
from pinfold.protocols.acp.grammar import POSTURE, RULES, judge


def sent(number, method):
    return events.SENT, framing.request(number, method, {})


def reply(number, **result):
    return events.RECEIVED, framing.result(number, result)


def update(kind, **fields):
    params = {"sessionId": "s", "update": {"sessionUpdate": kind, **fields}}
    return events.RECEIVED, framing.notification("session/update", params)


def turn(number, *between):
    return [sent(number, "session/prompt"), *between, reply(number, stopReason="end_turn")]


def broken(*, early=(), later=(), posture=POSTURE):
    log = [
        *([(events.STARTED, {"posture": posture})] if posture else []),
        *(sent(0, "initialize"), reply(0), sent(1, "session/new"), *early, reply(1)),
        (events.READY, {"session": {"sessionId": "s"}}),
        *turn(2, update("tool_call", toolCallId="t")),
        *turn(3, update("tool_call_update", toolCallId="t")),
        *later,
        (events.ENDED, {"detail": "Closed."}),
    ]
    rules = judge(log)
    assert [rule.name for rule in rules] == list(RULES)
    return [rule.name for rule in rules if not rule.passed]


def test_updates_about_the_session_may_come_outside_a_turn_but_output_may_not():
    commands = [update("available_commands_update")]
    assert broken(early=commands, later=commands) == []
    assert broken(early=[update("plan")]) == ["handshake_first"]
    assert broken(later=[update("plan")]) == ["output_within_turn"]


def test_loading_a_session_may_replay_its_tool_calls():
    assert broken(later=[sent(4, "session/load"), update("tool_call", toolCallId="t"), reply(4)]) == []


def test_a_turn_that_tries_a_capability_may_fail_but_must_be_answered():
    asked = sent(4, "session/prompt")
    assert broken(later=[asked, (events.RECEIVED, framing.error(4, 1, "no images"))]) == []
    assert broken(later=[asked]) == ["one_terminal"]


@pytest.mark.parametrize(
    "change",
    [
        {"user": 0},
        {"capabilities": 1},
        {"no_new_privileges": False},
        {"seccomp": False},
        {"read_only_root": False},
        {"namespaces": ["pid"]},
        {"interfaces": ["lo", "eth0"]},
        {"writable": [*POSTURE["writable"], "/var"]},
        None,
    ],
    ids=str,
)
def test_any_other_posture_than_the_contracts_fails(change):
    assert broken(posture=change and POSTURE | change) == ["posture"]


values = st.recursive(
    st.none() | st.integers() | st.sampled_from(["tool_call", "tool_call_update", "s", "\ud83d"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["update", "sessionUpdate", "toolCallId", "stopReason"]), inner)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(values, values)
def test_nothing_that_a_harness_sends_stops_the_judging(params, result):
    odd = (events.RECEIVED, framing.notification("session/update", params))
    later = [sent(4, "session/prompt"), odd, (events.RECEIVED, framing.result(4, result))]
    assert "stop_reason" in broken(later=later)
