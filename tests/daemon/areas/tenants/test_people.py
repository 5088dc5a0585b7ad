"""What limited tokens make for themselves. test_route_table.py tries every route as a colleague."""

import json

import pytest

from tests.support.guests import output, request, running, shell
from tests.support.images import refusal
from tests.support.people import colleague

SMALL = {"limits": {"memory_mb": 64}}


@pytest.fixture
def alice(daemon, client):
    return colleague(daemon, client, "alice@example.org")


@pytest.fixture
def bob(daemon, client):
    return colleague(daemon, client, "bob")


def ids(page):
    return [each.id for each in page.items]


def said(client, sandbox, script):
    return client.sandboxes.exec(sandbox, {"command": ["sh", "-c", script]}).stdout.text


def test_labels_find_and_cancel_only_ones_own(client, alice, bob):
    labels = {"team": "red"}
    hers, his = (running(each, labels=labels) for each in (alice, bob))
    assert (hers.opened_by.person, hers.opened_by.token) == (
        "alice@example.org",
        alice.tokens.identity().token.id,
    )
    assert ids(bob.runs.list(labels=labels)) == [his.id]
    assert ids(bob.runs.list(person="alice@example.org")) == []
    assert ids(client.runs.list(person="alice@example.org")) == [hers.id]
    assert bob.runs.cancel_labelled(labels).count == 1
    assert [each.state for each in client.runs.list(labels=labels).items] == ["finished", "running"]


def test_each_person_has_their_own_uploads_and_idempotency_keys(client, alice, bob):
    blob = alice.blobs.upload(b"hers").blob
    reading = request("cat", stdin={"blob": blob})
    assert refusal(bob.runs.submit, reading).code == "unknown_blob"
    assert refusal(bob.blobs.delete, blob).status == 404
    bob.blobs.delete(bob.blobs.upload(b"hers").blob)
    assert output(shell(alice, "cat", stdin={"blob": blob})) == "hers"
    assert refusal(bob.runs.submit, reading).code == "unknown_blob"

    client.blobs.delete(unused := alice.blobs.upload(b"unused").blob)
    assert refusal(alice.blobs.delete, unused).status == 404
    made = [each.idempotent("k").runs.submit(request("true")).id for each in (alice, bob, client, alice)]
    assert (len(set(made)), made[0]) == (3, made[3])


@pytest.mark.slow
def test_a_persons_secret_comes_before_the_tenants_and_is_nobody_elses(client, alice, bob):
    client.secrets.set("git", "the team's")
    for name in ("git", "mail"):
        alice.secrets.set(name, "hers")
    assert [(s.name, s.person) for s in alice.secrets.list().items] == [
        (n, "alice@example.org") for n in ("git", "mail")
    ]
    for other in (bob, client):
        assert [(s.name, s.person) for s in other.secrets.list().items] == [("git", None)]
        assert refusal(other.sandboxes.create, {"secrets": {"A": "mail"}}).code == "secret_not_found"
    hers, his = (each.sandboxes.create(SMALL | {"secrets": {"A": "git"}}).id for each in (alice, bob))
    assert [said(*each, 'printf %s "$A"') for each in ((alice, hers), (client, hers), (bob, his))] == [
        "hers",
        "hers",
        "the team's",
    ]
    assert refusal(bob.secrets.remove, "git").code == "own_only"
    assert alice.secrets.remove("git").person == "alice@example.org"
    assert said(alice, hers, 'printf %s "$A"') == "the team's"


@pytest.mark.slow
def test_a_snapshot_is_its_persons_until_it_is_imported(client, alice, bob):
    def snapshot(person, text):
        sandbox = person.sandboxes.create(SMALL).id
        person.sandboxes.write_file(sandbox, "note", text)
        image = person.sandboxes.snapshot(sandbox, "dev").image
        person.sandboxes.remove(sandbox)
        return image

    hers = snapshot(alice, b"hers")
    sandbox = alice.sandboxes.create(SMALL | {"image": "dev"}).id
    for other in (bob, client):
        assert hers not in [each.image for each in other.images.list().items]
        for name in ("dev", hers, hers.partition("@")[2]):
            assert refusal(other.images.get, name).status == 404
        assert refusal(other.sandboxes.create, {"image": hers}).code == "image_not_found"
    his = snapshot(bob, b"his")
    assert [each.images.get("dev").image for each in (alice, bob)] == [hers, his]

    assert alice.images.upload(b"".join(alice.images.export(hers)), name="dev").image == hers
    assert client.images.get("dev").image == hers
    assert "in use by a colleague's work" in refusal(bob.images.remove, hers).detail
    assert sandbox in refusal(alice.images.remove, hers).detail


@pytest.mark.slow
def test_a_sandbox_stays_its_persons_whoever_resumes_it_and_a_new_token_takes_it_over(daemon, client, alice):
    made = alice.sandboxes.create(SMALL)
    alice.sandboxes.write_file(made.id, "a", b"kept")
    alice.sandboxes.pause(made.id)
    resumed = client.sandboxes.resume(made.id)
    assert resumed.opened_by == alice.runs.get(resumed.run).opened_by == made.opened_by

    daemon.client().tokens.revoke(made.opened_by.token)
    assert refusal(alice.sandboxes.get, made.id).code == "revoked_token"
    flags = "--tenant", client.tokens.identity().tenant.name, "--person", "alice@example.org", "--own-only"
    token = json.loads(daemon.cli("token", "create", *flags, "--json").stdout)
    assert token["own_only"]
    assert said(daemon.client(token["token"]), made.id, "cat a") == "kept"
    assert ids(client.sandboxes.list(person="alice@example.org")) == [made.id]
    assert ids(client.sandboxes.list(person="bob")) == []


def test_a_token_with_no_person_is_its_own_and_can_be_succeeded(daemon, client):
    first, other = (colleague(daemon, client, None) for _ in range(2))
    run = first.runs.submit(request("true"))
    assert ids(other.runs.list()) == []
    assert ids(colleague(daemon, client, run.opened_by.token, scopes=["read"]).runs.list()) == [run.id]


@pytest.mark.parametrize(
    ("asked", "field"),
    [
        ({"own_only": True, "scopes": ["operator"]}, "own_only"),
        ({"person": ""}, "person"),
        ({"person": "a b"}, "person"),
    ],
)
def test_a_token_that_makes_no_sense_is_refused(daemon, asked, field):
    assert [error.field for error in refusal(daemon.client().tokens.create, asked).errors] == [field]
