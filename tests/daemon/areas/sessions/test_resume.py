"""A session that has ended goes on in a new one."""

import sqlite3
from contextlib import closing

import pytest

from pinfold import Problem
from tests.support.agents import REFERENCE, Talk, of_type, published, release_of, said, verified_profile
from tests.support.providers import Provider

ROUTE = """
[models.primary]
dialects = ["openai-chat"]
base_url = "{}"
model = "m"
"""


def refusal(act):
    with pytest.raises(Problem) as raised:
        act()
    return raised.value


@pytest.mark.slow
def test_an_agent_remembers_across_an_idle_end_and_a_restart_and_its_budget_carries_over(start_daemon):
    with Provider() as provider:
        daemon = start_daemon(ROUTE.format(provider.base_url))
        client = daemon.client()
        agent = published(client, verified_profile(client, release_of(REFERENCE)), model="primary")
        client.agents.update(agent, {"idle_seconds": 4})
        first = Talk(client, agent)
        first.turn("The word is heron.")
        assert of_type(first.log(), "session.ended")[0]["reason"] == "idle_timeout"
        daemon.restart()

        client = daemon.client()
        spent = client.sessions.get(first.id).usage.charged_tokens
        client.agents.update(agent, {"idle_seconds": 600, "token_budget": spent + 1})
        second = Talk(client, resume=first.id)
        shown = client.sessions.get(second.id)
        assert (shown.memory, shown.earlier_tokens) == ("restored", spent)
        second.turn("Which word?")
        assert b"heron" in provider.requests[-1].body
        assert of_type(second.turn("And now?"), "model.error")[0]["code"] == "budget_exhausted"


def test_files_home_variables_and_labels_come_back_though_the_agent_cannot_restore_its_memory(stage):
    client, agent = stage.client, stage.agent()
    first = Talk(client, agent, labels={"team": agent}, env={"KEPT": "1", "CHANGED": "1"})
    first.turn("open('a', 'w').write('one'); open('/home/checkfu/b', 'w').write('two'); open('/tmp/c', 'w')")
    assert refusal(lambda: client.sessions.create({"resume": first.id})).code == "session_not_ended"
    first.close()
    assert [each.path for each in client.runs.get(first.id).evidence] == ["workspace.tar"]

    second = Talk(client, resume=first.id, env={"CHANGED": "2"})
    look = "open('a').read(), open('/home/checkfu/b').read(), os.listdir('/tmp')"
    assert second.value("os.environ['KEPT'] + os.environ['CHANGED']") == "12"
    assert second.value(f"[{look}]") == ["one", "two", []]
    shown = second.close()
    assert (shown.memory, shown.resumed_from, shown.conversation) == ("lost", first.id, first.id)
    assert client.sessions.get(first.id).resumed_by == second.id
    assert b"+one" in b"".join(client.sessions.patch(second.id))

    Talk(client, agent).close()
    for wanted in ({"conversation": first.id}, {"labels": {"team": agent}}):
        page = client.sessions.list(limit=1, **wanted)
        rest = client.sessions.list(cursor=page.next_cursor, **wanted)
        assert [each.id for each in (*page.items, *rest.items)] == [second.id, first.id]


def test_a_token_that_the_agent_saved_in_its_home_still_opens_the_gateway(stage):
    first = stage.talk(model="builtin:scripted")
    first.turn("open('/home/checkfu/login', 'w').write(os.environ['OPENAI_API_KEY'])")
    first.close()
    url = "os.environ['OPENAI_BASE_URL'] + '/chat/completions'"
    call = f"urlopen(Request({url}, b'{{}}', {{'x-api-key': open('/home/checkfu/login').read()}})).status"
    second = Talk(stage.client, resume=first.id)
    assert second.value(call, "from urllib.request import Request, urlopen") == 200
    second.close()


@pytest.mark.slow
def test_a_resumed_session_that_never_started_passes_on_what_it_was_given(narrow_stage):
    client, first = narrow_stage.client, narrow_stage.talk()
    first.turn("open('a', 'w').write('one')")
    first.close()
    holder = narrow_stage.talk()
    queued = client.sessions.create({"resume": first.id})
    client.sessions.close(queued.id)
    holder.close()
    assert Talk(client, resume=queued.id).value("open('a').read()") == "one"


def test_a_request_names_an_agent_or_a_session_and_no_second_workspace(stage):
    create = stage.client.sessions.create
    assert "agent: is required" in refusal(lambda: create({})).detail
    assert refusal(lambda: create({"resume": "ses_0"})).status == 404
    assert (
        "cannot go with resume"
        in refusal(lambda: create({"resume": "ses_0", "workspace": {"text": ""}})).detail
    )


@pytest.mark.slow
def test_a_session_that_nobody_reads_ends_even_in_a_turn_and_one_that_is_read_goes_on(stage):
    talk = Talk(stage.client, stage.agent(), unattended_seconds=4)
    assert said(talk.turn("import time; time.sleep(5); say('done')")) == "done"
    talk.start("import time; time.sleep(600)")
    assert stage.client.runs.get(talk.id, wait=60).state == "finished"
    assert of_type(talk.log(), "turn.ended")[-1]["outcome"] == "cancelled"
    assert stage.client.sessions.get(talk.id).end.reason == "idle_timeout"


@pytest.mark.slow
def test_a_workspace_and_home_that_overfill_the_disk_together_resume_only_in_a_larger_shape(stage):
    client, agent = stage.client, stage.agent(shape="small")
    first = Talk(client, agent)
    first.turn("for p in ('a', '/home/checkfu/b'): open(p, 'wb').truncate(33 << 20)")
    first.close()
    refused = refusal(lambda: client.sessions.create({"resume": first.id}))
    assert f"64 MB of disk that {agent} has. Give it a larger shape" in refused.detail
    assert client.sessions.get(first.id).resumed_by is None
    client.agents.update(agent, {"shape": "roomy"})
    assert Talk(client, resume=first.id).value("os.path.getsize('/home/checkfu/b')") == 33 << 20


@pytest.mark.slow
def test_a_session_that_left_no_files_says_so_and_names_the_one_to_go_back_to(stage):
    first = stage.talk(shape="small")
    first.turn("open('/home/checkfu/a', 'wb').truncate(1 << 30)")
    assert "home was not kept. The files hold more than" in first.close().end.detail
    second = Talk(stage.client, resume=first.id)
    second.turn("open('a', 'wb').truncate(1 << 30)")
    assert "workspace was not kept" in second.close().end.detail
    refused = refusal(lambda: stage.client.sessions.create({"resume": second.id}))
    assert refused.code == "workspace_unavailable"
    assert refused.detail.endswith(f"pinfold session resume {first.id}")


def test_files_that_may_hold_a_withdrawn_secret_still_go_only_to_a_trusted_worker(stage):
    client = stage.client
    client.secrets.set("withdrawn", "x")
    first = Talk(client, agent := stage.agent(secrets={"KEY": "withdrawn"})).close()
    client.agents.update(agent, {"unset": ["KEY"]})
    second = client.sessions.close(client.sessions.create({"resume": first.id}).id)
    third, new = (client.sessions.create(request) for request in ({"resume": second.id}, {"agent": agent}))
    with closing(sqlite3.connect(f"file:{stage.daemon.state_dir}/data/pinfold.db?mode=ro", uri=True)) as db:
        needs_trust = dict(db.execute("SELECT id, needs_trust FROM runs"))
    assert [(each.secrets, needs_trust[each.id]) for each in (second, third, new)] == [
        ({}, 1),
        ({}, 1),
        ({}, 0),
    ]
