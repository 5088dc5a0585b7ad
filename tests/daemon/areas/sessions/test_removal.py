"""A session is deleted with its log and files, and a limited token's sessions are its person's."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.agents import REFERENCE, Talk, published, release_of, verified_profile
from tests.support.images import refusal
from tests.support.people import colleague
from tests.support.providers import Provider

pytestmark = pytest.mark.slow

#: Each is large enough to be a file.
WRITE = "for p in ('a', '/home/checkfu/b'): open(p, 'wb').write(os.urandom(100_000))"


def rows_of(daemon, session):
    with closing(sqlite3.connect(f"file:{daemon.state_dir}/data/pinfold.db?mode=ro", uri=True)) as db:
        places = {
            "runs": "id",
            "events": "stream",
            "blob_refs": "owner",
            "run_labels": "run",
            "leftovers": "owner",
        }
        return [
            t
            for t, c in places.items()
            if db.execute(f"SELECT 1 FROM {t} WHERE {c} = ?", [session]).fetchall()
        ]


def test_deleting_one_session_leaves_nothing_of_it_and_spares_the_one_that_resumed_it(stage):
    client, daemon = stage.client, stage.daemon
    alice, agent = colleague(daemon, client, "alice"), stage.agent()

    def stored():
        return client.tokens.identity().tenant.usage.stored_bytes, set(
            (daemon.state_dir / "data/blobs").iterdir()
        )

    before = stored()
    first = Talk(alice, agent, labels={"ticket": "7"})
    first.turn(WRITE)
    first.close()
    second = Talk(alice, resume=first.id)
    assert rows_of(daemon, first.id) == ["runs", "events", "blob_refs", "run_labels"]
    bundling = daemon.http().post(f"/v1/sessions/{first.id}/bundles", json={}).json()["id"]
    assert daemon.cli("session", "remove", first.id, token=alice.link.token).returncode == 0
    assert rows_of(daemon, bundling) == []
    assert rows_of(daemon, first.id) == []
    for look in (alice.sessions.get, alice.sessions.remove, alice.runs.get):
        assert refusal(look, first.id).status == 404
    assert [each.id for each in alice.sessions.list(conversation=first.id).items] == [second.id]

    second.close()
    third = Talk(alice, resume=second.id)
    assert third.value("[os.path.getsize(p) for p in ('a', '/home/checkfu/b')]") == [100_000] * 2
    third.start("time.sleep(600)")
    done = daemon.cli("session", "remove", third.id, "--conversation", "--json", token=alice.link.token)
    gone = [(each["id"], each["state"]) for each in json.loads(done.stdout)["items"]]
    assert gone == [(third.id, "ended"), (second.id, "ended")]
    assert stored()[0] == before[0]
    assert stored()[1] <= before[1]


def test_a_session_has_its_persons_secret_and_only_that_person_or_an_unlimited_token_resumes_it(stage):
    client = stage.client
    carol, dave = (colleague(stage.daemon, client, name) for name in ("carol", "dave"))
    client.secrets.set("forge", "the team's")
    carol.secrets.set("forge", "hers")
    talk = Talk(carol, stage.agent(secrets={"FORGE": "forge"}))
    assert talk.value("len(os.environ['FORGE'])") == 4
    counting = {"command": ["sh", "-c", "printf ${#FORGE}"]}
    assert client.sessions.inside.exec(talk.id, counting).stdout.text == "4"
    assert talk.close().opened_by.person == "carol"
    assert refusal(dave.sessions.create, {"resume": talk.id}).status == 404

    taken = client.sessions.create({"resume": talk.id})
    assert (client.sessions.get(talk.id).resumed_by, carol.sessions.get(talk.id).resumed_by) == (
        taken.id,
        None,
    )
    assert [each.id for each in client.sessions.list(person="carol").items] == [talk.id]
    assert [each.id for each in client.sessions.list(person="carol", conversation=talk.id).items] == [talk.id]
    assert carol.sessions.list(conversation=talk.id, limit=1).next_cursor is None


def test_a_conformance_session_is_not_deleted(stage):
    client = stage.client
    session = client.profiles.conformance(client.profiles.get(stage.profile).conformance).findings.session
    assert refusal(client.sessions.remove, session).code == "read_only"


def test_deleting_refunds_neither_the_conversations_budget_nor_the_tenants(start_daemon):
    with Provider() as provider:
        route = f'[models.primary]\ndialects = ["openai-chat"]\nbase_url = "{provider.base_url}"\nmodel = "m"'
        client = start_daemon(route).client()
        first = Talk(
            client, published(client, verified_profile(client, release_of(REFERENCE)), model="primary")
        )
        first.turn("Hello.")
        spent, second = first.close().usage.charged_tokens, Talk(client, resume=first.id)
        client.sessions.remove(first.id)
        third = client.sessions.create({"resume": second.close().id})
        assert third.earlier_tokens == client.agents.usage().charged_tokens == spent > 0
