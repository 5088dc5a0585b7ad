import pytest

from pinfold.protocols.problems import Problem

ALWAYS = 'open("/output/result.json", "w").write(\'{"result": "verified"}\')'
CATS = '{"a.png": "cat", "b.png": "cat", "c.png": "cat", "d.png": "cat"}'


def submit(client, wait=120):
    artifact = {"role": "predictions", "filename": "p.json", "text": CATS}
    return client.verifications.submit({"contract": "labels", "artifacts": [artifact]}, wait=wait)


def standing(view, stage):
    return [(i.version, i.state, i.current) for i in view.implementations if i.stage_key == stage]


@pytest.mark.slow
def test_the_current_implementation_is_the_highest_that_passed_and_is_not_yanked(client, example):
    package = example("labels")
    first = package.upload(client)
    assert package.upload(client) == first

    package.document["stages"][0]["limits"] = {"timeout_seconds": 30}
    second = package.upload(client)
    assert (second.contract_hash, second.revision) == (first.contract_hash, 1)

    (package.folder / "format.py").write_text(ALWAYS)
    third = package.upload(client)
    assert standing(third, "format") == [
        (3, "conformance_failed", False),
        (2, "conformance_passed", True),
        (1, "conformance_passed", False),
    ]
    failed, current, oldest = third.implementations[:3]
    (wrong,) = [each for each in failed.conformance[0].fixtures if not each.agreed]
    assert (wrong.name, wrong.expected.result, wrong.result) == ("one missing", "refuted", "verified")
    judged = submit(client)
    assert judged.stages[0].implementation_id == current.id

    client.contracts.yank(current.id)
    assert submit(client).stages[0].implementation_id == oldest.id
    client.contracts.yank(oldest.id)
    unjudged = submit(client)
    assert unjudged.result == "error"
    assert "passed conformance" in unjudged.stages[0].reason

    again = client.contracts.rerun(failed.id, wait=120)
    assert client.contracts.implementation(failed.id).conformance == [again, *failed.conformance]
    assert (again.state, client.verifications.get(judged.id)) == ("failed", judged)
    with pytest.raises(Problem, match="only a failed one"):
        client.contracts.rerun(oldest.id)


def test_a_fixture_is_told_its_own_run_id_and_an_error_fails_conformance(client, example):
    package = example("labels")
    (package.folder / "format.py").write_text("print(open('/input/manifest.json').read()); exit(3)")
    failed = package.upload(client).implementations[0]
    fixture = failed.conformance[0].fixtures[0]
    assert (failed.state, fixture.result, fixture.run_id[:4]) == ("conformance_failed", "error", "cfx_")
    assert f'"run_id": "{fixture.run_id}"'.encode() in client.runs.log(fixture.run_id)


@pytest.mark.parametrize(("tolerance", "state"), [(0.2, "passed"), (0.05, "failed")])
def test_a_trial_applies_the_tolerance_and_registers_nothing(client, example, tolerance, state):
    package = example("labels")
    package.document["conformance_fixtures"][2]["expected"] |= {"score": 0.6, "tolerance": tolerance}
    record = client.contracts.test(package.request(client), wait=120)
    assert (record.state, record.fixtures[2].reason) == (state, None)
    assert client.contracts.list().items == client.contracts.implementations().items == []


def test_the_daemon_lints_for_itself_and_stores_nothing(client, example):
    request = example("labels").request(client)
    del request["files"]["score.py"], request["contract"]["stages"][0]["reference_input_slots"]
    request["contract"]["stages"][1]["evidence_schema"] = {"type": 7}
    with pytest.raises(Problem) as refusal:
        client.contracts.upload(request)
    assert {error.field for error in refusal.value.errors} >= {
        "stages[0].reference_input_slots",
        "stages[1].implementation",
        "stages[1].evidence_schema",
    }
    assert client.contracts.list().items == []


def test_deleting_a_contract_ends_its_work_and_its_tokens(daemon, client, example):
    package = example("labels")
    (package.folder / "format.py").write_text("import time; time.sleep(100)")
    pending = package.upload(client, wait=0).implementations[0].conformance[0]
    participant = daemon.client(client.contracts.add_participant("labels", {"name": "p"}).token)
    submit(participant, wait=0)
    client.contracts.delete("labels")
    assert "cancelled" in client.contracts.conformance(pending.id, wait=60).state_reason
    assert client.verifications.list().items == client.contracts.list().items == []
    with pytest.raises(Problem, match="revoked"):
        participant.verifications.list()
