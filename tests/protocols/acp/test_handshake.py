import pytest

from pinfold.protocols.acp.handshake import Handshake, Opened, Refused, Request

BOTH = {"loadSession": True, "sessionCapabilities": {"resume": {}}}
NEW = {"result": {"sessionId": "new"}}
DONE = {"result": {}}
UNKNOWN = {"error": {"code": -32002, "message": "No such session"}}
LOG_IN = {"error": {"code": -32000, "message": "Authentication required"}}


def shake(replies, earlier=None, **initialized):
    """What was asked after `initialize`, and what came of it."""
    handshake = Handshake(earlier, lambda _: [])
    *asked, last = map(handshake.hear, [{"result": {"protocolVersion": 1, **initialized}}, *replies])
    assert all(isinstance(each, Request) for each in asked)
    return [each.params.get("methodId", each.method) for each in asked], last


@pytest.mark.parametrize(
    ("able", "replies", "asked", "restored_by"),
    [
        (BOTH, [DONE], ["session/resume"], "session/resume"),
        ({"loadSession": True}, [{"result": None}], ["session/load"], "session/load"),
        (BOTH, [UNKNOWN, DONE], ["session/resume", "session/load"], "session/load"),
        (BOTH, [UNKNOWN, UNKNOWN, NEW], ["session/resume", "session/load", "session/new"], None),
        ({}, [NEW], ["session/new"], None),
    ],
)
def test_a_conversation_is_restored_in_a_way_that_the_agent_declares_or_begins_anew(
    able, replies, asked, restored_by
):
    found, opened = shake(replies, "old", agentCapabilities=able)
    assert found == asked
    assert opened.facts.get("restored_by") == restored_by
    assert opened.session_id == opened.facts["session"]["sessionId"] == ("old" if restored_by else "new")


def test_a_first_session_restores_nothing():
    assert shake([NEW], agentCapabilities=BOTH)[0] == ["session/new"]


def test_an_agent_that_requires_a_login_gets_those_by_key_in_turn_and_never_one_by_browser():
    methods = [{"id": "oauth"}, {"id": "codex-api-key"}, {"id": "env", "_meta": {"api-key": {}}}]
    asked, last = shake([LOG_IN, UNKNOWN, DONE, NEW], authMethods=methods)
    assert asked == ["session/new", "codex-api-key", "env", "session/new"]
    assert isinstance(last, Opened)
    _, last = shake([LOG_IN, DONE, LOG_IN, DONE, LOG_IN], authMethods=methods)
    assert last == Refused("The agent refused session/new: ", "Authentication required")


def test_a_login_is_followed_by_the_request_that_needed_it():
    asked, _ = shake([LOG_IN, DONE, DONE], "old", agentCapabilities=BOTH, authMethods=[{"id": "only"}])
    assert asked == ["session/resume", "only", "session/resume"]


@pytest.mark.parametrize(
    "methods", [None, [{"id": "a"}, {"id": "b"}], [{"id": "api-key", "type": "terminal"}], [7]]
)
def test_with_no_fitting_login_the_agents_refusal_stands(methods):
    assert isinstance(shake([LOG_IN], authMethods=methods)[1], Refused)
