import pytest

from pinfold.protocols.acp import framing
from pinfold.protocols.acp.capabilities import SUBAGENT, Trial, declared, of_reply, of_subagents, summarise


def test_true_and_an_object_declare_and_nothing_else_does():
    sessions = {"list": {}, "resume": None, "close": "yes"}
    abilities = {"loadSession": True, "sessionCapabilities": sessions, "mcpCapabilities": 7}
    assert declared({"agentCapabilities": abilities}) == ["session_list", "session_load"]


def test_a_refusal_is_unrealized_but_a_missing_method_is_broken():
    replies = [framing.result(1, None), framing.error(1, 5, "busy"), framing.error(1, -32601, "?"), None]
    trials = [of_reply("session/load", reply) for reply in replies]
    assert [(t.realized, t.broken) for t in trials] == [(True, False), (False, False), *[(False, True)] * 2]


@pytest.mark.parametrize(
    ("statuses", "realized", "broken"),
    [
        (["started", "completed"], True, False),
        ([], False, False),
        (["started"], False, True),
        (["completed"], False, True),
        (["started", "started", "failed"], False, True),
    ],
)
def test_a_subagent_starts_once_and_ends_once(statuses, realized, broken):
    trial = of_subagents(framing.notification(SUBAGENT, {"subagentId": "a", "status": s}) for s in statuses)
    assert (trial.realized, trial.broken) == (realized, broken)


def test_a_declaration_alone_realizes_nothing():
    found, broken = summarise(["mcp_sse"], {"interrupt": Trial(True), "steering": Trial(False)})
    assert [(c.name, c.declared, c.realized) for c in found] == [
        ("mcp_sse", True, False),
        ("interrupt", False, True),
    ]
    assert broken is None
