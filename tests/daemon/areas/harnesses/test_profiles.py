from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.protocols.acp import revisions
from pinfold.protocols.problems import Problem
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile

RELEASE = release_of(SCRIPTED_AGENT)
SCHEMA = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}


def code(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except Problem as problem:
        return problem.code
    return None


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"image": "example.org/harness:latest"}, "image_not_pinned"),
        ({"platform": "windows/amd64"}, "wrong_platform"),
        ({"configuration_schema": {"type": 5}}, "invalid_request"),
        ({"working_directory": "here"}, "invalid_request"),
    ],
)
def test_a_bad_release_is_refused_before_anything_persists(client, change, expected):
    assert code(client.releases.create, RELEASE | change) == expected
    assert client.releases.list().items == []


def test_the_same_digest_and_terms_are_the_same_release(client):
    first, again, other = (client.releases.create(RELEASE | change) for change in ({}, {}, {"mcp": False}))
    assert first == again
    assert first.id != other.id


def test_a_release_speaks_gemini_only_if_it_says_so_and_its_successor_does_too(client):
    usual = client.releases.create(RELEASE)
    assert usual.dialects == ["anthropic-messages", "openai-chat", "openai-responses"]
    assert "later_model_wires" not in usual.model_dump()
    every = client.releases.create(RELEASE | {"model_wires": ["gemini", *usual.dialects]})
    assert every.id != usual.id
    successor = client.releases.create(revisions.inherit(every, {"mcp": False}))
    assert (successor.model_wires, successor.later_model_wires) == (usual.model_wires, ["gemini"])


def test_a_configuration_must_fit_the_schema_of_the_release_that_it_will_run_with(client):
    loose, strict = (
        client.releases.create(RELEASE | terms).id for terms in ({}, {"configuration_schema": SCHEMA})
    )
    assert code(client.profiles.create, {"name": "p", "release": strict}) == "invalid_configuration"
    client.profiles.create({"name": "p", "release": loose, "configuration": {"level": "high"}})
    patch = {"expected_version": 1, "release": strict}
    assert code(client.profiles.update, "p", patch) == "invalid_configuration"
    assert client.profiles.update("p", patch | {"configuration": {"level": 3}}).version == 2
    assert [p.configuration for p in client.profiles.revisions("p").items] == [
        {"level": 3},
        {"level": "high"},
    ]


def test_of_updates_that_race_exactly_one_wins(client):
    client.profiles.create({"name": "p", "release": client.releases.create(RELEASE).id})
    with ThreadPoolExecutor(6) as pool:
        patches = [{"expected_version": 1, "configuration": {"n": n}} for n in range(6)]
        codes = list(pool.map(lambda patch: code(client.profiles.update, "p", patch), patches))
    assert (codes.count(None), codes.count("version_conflict"), client.profiles.get("p").version) == (1, 5, 2)


@pytest.mark.slow
def test_a_change_voids_conformance_and_a_running_session_keeps_its_pins(client):
    profile = verified_profile(client, RELEASE, {"level": 1})
    agent = published(client, profile)
    talk = Talk(client, agent)
    assert not client.profiles.update(
        profile, {"expected_version": 1, "configuration": {"level": 2}}
    ).verified
    assert client.profiles.verify({"profile": profile, "version": 1}, wait=60).state == "passed"
    assert (
        code(client.sessions.create, {"agent": agent}) == code(client.agents.publish, agent) == "not_verified"
    )
    assert code(client.profiles.evidence, profile) == "not_verified"
    client.profiles.verify({"profile": profile}, wait=60)
    assert [one.value("CONFIGURATION") for one in (talk, Talk(client, agent))] == [{"level": 1}, {"level": 2}]


def test_an_agent_takes_sessions_only_while_published_and_holds_its_harness(client):
    profile, other = (verified_profile(client, RELEASE) for _ in range(2))
    client.agents.create({"name": "a", "harness": profile, "shape": "standard", "token_budget": 5})
    assert code(client.sessions.create, {"agent": "a"}) == "not_published"
    client.agents.publish("a")
    changed = client.agents.update("a", {"clear": ["token_budget"], "permissions": "deny"})
    assert (changed.published, changed.shape, changed.token_budget) == (True, "standard-1", None)
    assert not client.agents.update("a", {"harness": other}).published

    release = client.profiles.delete(profile).release
    assert code(client.profiles.delete, other) == code(client.releases.delete, release) == "in_use"
    client.agents.delete("a")
    client.profiles.delete(other)
    assert client.releases.delete(release).id == release
