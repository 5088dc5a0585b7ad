import json

import pytest

from pinfold.protocols.problems import Problem
from tests.support.daemon import eventually

ECHO = """\
import json, os
manifest = json.load(open("/input/manifest.json"))
text = manifest["submission"]["summary_md"]
seen = [manifest, os.listdir("/input/reference") if manifest["reference"] else []]
result = {"result": "refuted" if text == "bad" else "verified", "findings": seen}
json.dump(result, open("/output/result.json", "w"))
"""


def essay(client, *stages, wait=120, labels="1"):
    """A text-only, scored contract."""
    sandbox = [stage["key"] for stage in stages if "implementation" in stage]
    contract = {
        "name": "essay",
        "result_kind": "score",
        "reference_inputs": [
            {"key": "rules", "file": "rules"},
            {"key": "labels", "file": "labels", "sealed": True},
        ],
        "stages": stages,
        "conformance_fixtures": [
            {"name": "fine", "stage_key": key, "summary_md": "fine", "expected": {"result": "verified"}}
            for key in sandbox
        ],
    }
    files = {"echo.py": {"text": ECHO}, "rules": {"text": "none"}, "labels": {"text": labels}}
    return client.contracts.upload({"contract": contract, "files": files}, wait=wait)


def echo(key, *slots):
    return {
        "key": key,
        "implementation": "echo.py",
        "result_kind": "pass_fail",
        "reference_input_slots": slots,
    }


REVIEW = {"key": "review", "kind": "review"}


def submit(client, text, wait=0):
    return client.verifications.submit({"contract": "essay", "summary_md": text}, wait=wait)


def awaited(client, view):
    eventually(lambda: client.verifications.get(view.id).state == "awaiting_result")
    return view


def test_stages_run_in_order_and_each_is_told_of_those_before_it(client):
    contract = essay(client, echo("first", "rules"), REVIEW, echo("last"), wait=0)
    view = awaited(client, submit(client, "good"))
    assert essay(client, echo("other"), REVIEW, labels="2").revision == 2
    client.verifications.post_result(
        view.id, "review", {"result": "verified", "score": 7, "reason": "Sound."}
    )
    view = client.verifications.get(view.id, wait=120)
    first, review, last = view.stages
    assert (view.result, view.score, review.reason) == ("verified", 7, "Sound.")
    assert (first.findings[1], last.findings[1]) == (["rules"], [])
    manifest = last.findings[0]
    assert manifest["prior_stage_results"] == [
        {"stage_key": "first", "kind": "sandbox", "result": "verified"},
        {"stage_key": "review", "kind": "review", "result": "verified"},
    ]
    assert manifest["submission"] == {
        "id": view.submission_id,
        "summary_md": "good",
        "summary_included": True,
    }
    assert (manifest["run_id"], manifest["verifier_contract_id"]) == (view.id, contract.id)
    assert (manifest["problem_revision_id"], manifest["result_kind"]) == (contract.revision_id, "pass_fail")
    assert last.log.resource_uri == f"tfp://verifications/{view.id}/stages/last/log"
    types = [event.type for event in client.verifications.events(view.id)]
    assert types == ["stage", "awaiting_result", "stage", "stage", "finished"]


def test_the_first_stage_that_does_not_verify_gives_the_result(client):
    essay(client, echo("first"), REVIEW)
    view = submit(client, "bad", wait=120)
    assert (view.result, view.score, len(view.stages)) == ("refuted", None, 1)


def test_a_result_is_posted_once_at_its_own_stage_and_under_the_rules(client):
    essay(client, REVIEW, {"key": "lab", "kind": "external"})
    view, post = awaited(client, submit(client, "good")), client.verifications.post_result
    with pytest.raises(Problem, match="not waiting"):
        post(view.id, "lab", {"result": "verified"})
    with pytest.raises(Problem, match="only a verified"):
        post(view.id, "review", {"result": "refuted", "score": 1})
    post(view.id, "review", {"result": "verified"})
    awaited(client, view)
    with pytest.raises(Problem, match="not waiting"):
        post(view.id, "review", {"result": "refuted"})
    cancelled = client.verifications.cancel(view.id)
    assert (cancelled.state, cancelled.result) == ("cancelled", None)
    with pytest.raises(Problem, match="not waiting"):
        post(view.id, "lab", {"result": "verified"})


@pytest.mark.parametrize(
    ("fields", "field"),
    [({}, "summary_md"), ({"artifacts": [{"role": "extra", "filename": "a", "text": ""}]}, "artifacts")],
)
def test_a_submission_must_be_what_the_contract_asks_for(client, fields, field):
    essay(client, REVIEW)
    with pytest.raises(Problem) as refusal:
        client.verifications.submit({"contract": "essay", **fields})
    assert (refusal.value.errors[0].field, client.verifications.list().items) == (field, [])


@pytest.mark.slow
def test_a_verification_goes_on_after_a_crash_and_repeats_no_stage(start_daemon):
    daemon = start_daemon()
    client = daemon.client()
    essay(client, echo("first"), REVIEW, echo("last"))
    view = client.verifications.get(awaited(client, submit(client, "good")).id)
    daemon.kill()
    client = daemon.start().client()
    client.verifications.post_result(view.id, "review", {"result": "verified"})
    finished = client.verifications.get(view.id, wait=120)
    assert (finished.result, finished.stages[0]) == ("verified", view.stages[0])
    assert len(client.runs.list(job=view.id).items) == 2
    assert json.dumps([e.data for e in client.verifications.events(view.id)]).count('"first"') == 1
