"""What managers and participants can reach, tested over every route that the daemon lists."""

import base64
import hashlib
import itertools
import json
import re

import pytest

from pinfold.protocols.problems import Problem

SECRET = "axolotl"
LABELS = json.dumps({"a.png": "cat", "b.png": SECRET, "c.png": "cat", "d.png": SECRET})
DIGEST = "sha256:" + hashlib.sha256(LABELS.encode()).hexdigest()
CATS = '{"a.png": "cat", "b.png": "cat", "c.png": "cat", "d.png": "cat"}'
TELL_ALL = """
result |= {"reason": json.dumps(labels), "findings": [labels]}
Path("/output/result.json").write_text(json.dumps(result))
Path("/output/evidence", labels["b.png"]).touch()
"""
PARTICIPANTS_ROUTES = {
    "get /v1/signing-key",
    "get /v1/contracts/{}/brief",
    "post /v1/contracts/{}/blobs",
    "post /v1/verifications",
    "get /v1/verifications",
    "get /v1/verifications/{}",
    "get /v1/verifications/{}/events",
    "get /v1/verifications/{}/stages/{}/log",
    "get /v1/verifications/{}/stages/{}/evidence/{}",
    "get /v1/verifications/{}/stages/{}/receipt",
}


@pytest.fixture
def package(example):
    package = example("labels")
    (package.folder / "reference/labels.json").write_text(LABELS)
    with (package.folder / "score.py").open("a") as script:
        script.write(TELL_ALL)
    for fixture in package.document["conformance_fixtures"]:
        if fixture["stage_key"] == "score":
            fixture["summary_md"] = LABELS
    return package


def routes(daemon):
    paths = daemon.http().get("/openapi.json").json()["paths"]
    return [
        (method, re.sub(r"{\w+}", "{}", path))
        for path in paths
        if path.startswith("/v1")
        for method in paths[path]
    ]


def join(daemon, client, name, **settings):
    return daemon.client(client.contracts.add_participant("labels", {"name": name, **settings}).token)


def submit(client, contract="labels", **content):
    artifact = {"role": "predictions", "filename": "p.json", **(content or {"text": CATS})}
    return client.verifications.submit({"contract": contract, "artifacts": [artifact]}, wait=120)


def telling(daemon, client, names):
    """The readable routes that show the secret or its hash, for any of these names."""
    http, found = daemon.http(client.link.token), set()
    for path in (path for method, path in routes(daemon) if method == "get"):
        steps = [names, ["score", "wrong.json"], ["wrong.json"]][: path.count("{}")]
        for filled in itertools.product(*steps):
            text = http.get(path.format(*filled)).text
            if SECRET in text or DIGEST in text:
                found.add(path)
    return found


@pytest.mark.slow
def test_only_result_and_score_leave_a_sealed_stage_until_its_labels_are_released(daemon, client, package):
    contract = package.upload(client)
    participant = join(daemon, client, "p")
    view = submit(participant)
    public, sealed = view.stages
    assert (view.result, view.score) == ("verified", 0.5)
    assert (public.reason, public.sealed) == ("There is a prediction for each photo.", False)
    assert (sealed.score, sealed.sealed, sealed.reason, sealed.log) == (0.5, True, None, None)
    scorer = contract.implementations[1]
    record = scorer.conformance[0]
    names = [contract.id, view.id, sealed.run_id, scorer.id, record.id, record.fixtures[0].run_id]
    assert telling(daemon, client, names) == telling(daemon, participant, names) == set()
    assert client.runs.get(sealed.run_id).outcome is None

    client.contracts.release_labels("labels")
    mine = {path.removeprefix("get ") for path in PARTICIPANTS_ROUTES if "/stages/" in path} | {
        "/v1/verifications/{}"
    }
    assert telling(daemon, participant, names) == mine
    assert telling(daemon, client, names) >= mine | {
        *(f"/v1/runs/{{}}{end}" for end in ("", "/log", "/events", "/receipt", "/evidence/{}")),
        *("/v1/runs", "/v1/contracts/{}", "/v1/implementations", "/v1/conformances/{}"),
    }
    assert submit(participant).after_label_release


def test_sealed_labels_cannot_be_named_as_an_input(client, package):
    request = package.request(client)
    request["files"]["reference/labels.json"] = {"blob": client.blobs.upload(LABELS.encode()).blob}
    client.contracts.upload(request, wait=120)
    with pytest.raises(Problem, match="no blob"):
        client.runs.submit({"kind": "command", "command": ["cat"], "stdin": {"blob": DIGEST}})
    with pytest.raises(Problem, match="no blob"):
        submit(client, blob=DIGEST)


@pytest.mark.slow
def test_a_participant_is_refused_on_every_route_but_its_own(daemon, client, package):
    package.upload(client, wait=0)
    http = daemon.http(join(daemon, client, "p").link.token)
    reached = {
        f"{method} {path}"
        for method, path in routes(daemon)
        if http.request(method, path.replace("{}", "labels")).status_code != 403
    }
    assert reached == PARTICIPANTS_ROUTES


@pytest.mark.slow
def test_a_participant_has_a_cap_and_sees_only_its_own_contract_submissions_and_uploads(
    daemon, client, package
):
    package.upload(client)
    package.document["name"] = "other"
    package.upload(client, wait=0)
    one, two = join(daemon, client, "one", max_submissions=1), join(daemon, client, "two")
    blob = one.contracts.upload_artifact("labels", CATS.encode() + b" " * 100_000).blob
    view = submit(one, blob=blob)
    assert view.score == 0.5
    refusals = {
        "all its submissions": lambda: submit(one),
        "no such blob": lambda: submit(two, blob=blob),
        "no contract": lambda: submit(two, "other"),
        "no contract 'other'": lambda: two.contracts.brief("other"),
        "no verification": lambda: two.verifications.get(view.id),
        "no verification 'vrn": lambda: two.verifications.log(view.id, "format"),
    }
    for message, call in refusals.items():
        with pytest.raises(Problem, match=message):
            call()
    submit(two, base64=base64.b64encode(b"[]").decode())
    assert [score.participant for score in two.verifications.list().items] == ["two"]
    scores = client.verifications.list(contract="labels").items
    assert [(s.participant, s.result, s.score) for s in scores] == [
        ("two", "refuted", None),
        ("one", "verified", 0.5),
    ]
    assert client.contracts.revoke_participant("labels", "two").submissions == 1
    with pytest.raises(Problem, match="revoked"):
        two.verifications.list()


def test_a_sealed_receipt_commits_to_the_labels_that_a_later_one_reveals(client, package):
    package.upload(client)
    view = submit(client)
    before = client.verifications.receipt(view.id, "score").payload
    client.contracts.release_labels("labels")
    after = client.verifications.receipt(view.id, "score").payload
    assert (before["score"], "salt" in before, after["reference"][0]["content_hash"]) == (0.5, False, DIGEST)
    assert (
        before["reference"][0]["commitment"][7:]
        == hashlib.sha256(f"{after['salt']}{DIGEST}".encode()).hexdigest()
    )


def test_a_ranking_has_each_participants_best_and_the_days_usage_nothing_of_a_sealed_stage(
    daemon, client, example
):
    package = example("labels")
    package.document["stages"] = package.document["stages"][1:]
    fixtures = package.document["conformance_fixtures"]
    fixtures[:] = [fixture for fixture in fixtures if fixture["stage_key"] == "score"]
    package.upload(client)
    ann, bob, eve = (join(daemon, client, name) for name in ("ann", "bob", "eve"))
    otter = CATS.replace('"d.png": "cat"', '"d.png": "otter"')

    def submit(who, text):
        answer = {"role": "predictions", "filename": "p.json", "text": text}
        who.verifications.submit({"contract": "labels", "artifacts": [answer]}, wait=120)

    def ranking(**query):
        return [
            (each.rank, each.participant, each.score)
            for each in client.contracts.ranking("labels", **query).items
        ]

    for who, text in ((ann, CATS), (bob, CATS), (ann, otter), (eve, CATS)):
        submit(who, text)
    yesterday, today = client.tenants.usage(days=2).items
    assert yesterday.runs + today.runs == client.tokens.identity().tenant.usage.runs >= 4
    assert (today.cpu_seconds, today.memory_mb_seconds) == (0, 0)
    client.contracts.release_labels("labels")
    submit(bob, otter)
    assert ranking() == [(1, "ann", 0.75), (2, "bob", 0.5), (2, "eve", 0.5), (None, "bob", 0.75)]
    assert ranking(order="lowest", limit=1) == [(1, "ann", 0.5)]
    assert ranking(cursor=client.contracts.ranking("labels", limit=2).next_cursor) == ranking()[2:]
