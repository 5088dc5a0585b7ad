import json
from pathlib import Path

import pytest

from pinfold.protocols import signatures
from pinfold.protocols.acp import grammar
from pinfold.protocols.api.harnesses import EVIDENCE_TYPE
from pinfold.protocols.problems import Problem
from tests.support.agents import REFERENCE, release_of
from tests.support.daemon import eventually
from tests.support.providers import Provider

FAULTY = release_of(Path(__file__).with_name("faulty.py"))


def trial(client, fault, wait=120, **request):
    return client.profiles.verify({"trial": FAULTY, "configuration": {"fault": fault}, **request}, wait=wait)


def broken(result):
    return {rule.name: rule.detail for rule in result.findings.rules if not rule.passed}


def running_session(client, result):
    return eventually(
        lambda: [s for s in client.sessions.list().items if (s.conformance, s.state) == (result.id, "busy")]
    )[0]


def test_the_reference_harness_realizes_all_that_it_declares_and_the_evidence_is_signed(client):
    result = client.profiles.verify({"trial": release_of(REFERENCE), "name": "reference"}, wait=120)
    assert (result.state, broken(result)) == ("passed", {})
    realized = {one.name for one in result.findings.capabilities if one.realized and one.declared}
    assert realized == {"mcp_http", "steering", "subagents", "interrupt", "session_load", "session_resume"}
    payload = signatures.verify(result.evidence, EVIDENCE_TYPE, client.host.signing_key().public_key)
    assert (payload["posture"]["user"], payload["posture"]["read_only_root"]) == (65532, True)
    assert client.releases.list().items == []


# A harness has no say in its posture, so that rule is broken in the grammar's own tests.
@pytest.mark.slow
@pytest.mark.parametrize("rule", [rule for rule in grammar.RULES if rule != "posture"])
def test_a_harness_that_breaks_one_rule_fails_on_that_rule_alone(client, rule):
    result = trial(client, rule)
    assert (result.state, list(broken(result))) == ("failed", [rule])


def test_a_narrated_tool_call_realizes_nothing_and_fails_nothing(client):
    result = trial(client, None)
    [tools] = result.findings.capabilities
    assert (result.state, tools.name, tools.declared, tools.realized) == ("passed", "mcp_http", True, False)
    assert "The model was never shown the tool" in tools.detail


@pytest.mark.slow
def test_a_crash_is_reported_with_the_end_of_stderr(client):
    result = trial(client, "crash")
    assert "exited with status 1" in broken(result)["one_terminal"]
    assert "out of cheese" in result.findings.stderr


@pytest.mark.slow
def test_an_entrypoint_that_the_image_lacks_fails_the_handshake(client):
    result = client.profiles.verify({"trial": FAULTY | {"entrypoint": "/opt/none"}}, wait=120)
    assert "/opt/none" in broken(result)["one_handshake"]


@pytest.mark.slow
def test_a_turn_that_is_never_answered_fails(client):
    assert "one_terminal" in broken(trial(client, "silence", timeout_seconds=3))


@pytest.mark.slow
def test_the_tenant_cannot_steer_a_conformance_session_and_cancelling_it_is_no_finding(client):
    result = trial(client, "silence", wait=None)
    session = running_session(client, result)
    for act in (lambda: client.sessions.cancel(session.id), lambda: client.sessions.close(session.id)):
        with pytest.raises(Problem, match="can only be read"):
            act()
    client.runs.cancel(session.id)
    result = client.profiles.conformance(result.id, wait=60)
    assert (result.state, result.error.code, result.evidence) == ("error", "cancelled", None)


@pytest.mark.slow
def test_a_provider_that_is_down_is_no_finding_and_a_crashed_daemon_tries_again(start_daemon):
    with Provider() as provider:
        route = {"dialects": ["openai-chat"], "base_url": provider.base_url, "model": "m"}
        daemon = start_daemon(
            "[models.primary]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in route.items())
        )
        client, request = daemon.client(), {"trial": release_of(REFERENCE), "model": "primary"}
        answer, provider.answer = provider.answer, lambda _: (503, {}, [b"down"])
        result = client.profiles.verify(request, wait=120)
        assert (result.state, result.error.code) == ("error", "provider_unavailable")

        provider.answer = lambda asked: (daemon.kill(), answer(asked))[1]
        result = client.profiles.verify(request)
        daemon.process.wait(60)
        provider.answer = answer
        daemon.start()
        assert daemon.client().profiles.conformance(result.id, wait=120).state == "passed"
