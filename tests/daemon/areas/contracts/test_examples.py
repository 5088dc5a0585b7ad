"""People copy the example checkers, so each must judge an answer however an editor saved it."""

import json
import shutil

import pytest

from pinfold.packages import STARTER
from tests.daemon.areas.contracts.conftest import Package
from tests.support import images

pytestmark = pytest.mark.slow


def saved(text):
    windows = text.replace("\n", "\r\n")
    return {
        "no final newline": text.rstrip().encode(),
        "spaces and empty lines": ("\n " + text.replace("\n", " \t\n\n")).encode(),
        "Notepad": windows.encode("utf-8-sig"),
        "PowerShell": windows.encode("utf-16"),
    }


def misjudged(client, package, answers):
    """Those of `answers`, each a content and its result, that the package's first stage judges otherwise."""
    model = package.document["conformance_fixtures"][0]
    [role] = model["artifacts"]
    package.document["conformance_fixtures"] = fixtures = []
    for number, (name, (content, result)) in enumerate(answers.items()):
        (package.folder / f"{number}.txt").write_bytes(content)
        artifacts = {role: f"{number}.txt"}
        fixtures.append(model | {"name": name, "artifacts": artifacts, "expected": {"result": result}})
    [checker] = package.upload(client).implementations
    [conformance] = checker.conformance
    assert len(conformance.fixtures) == len(answers)
    return [fixture for fixture in conformance.fixtures if not fixture.agreed]


def test_sorting_judges_the_numbers_and_not_how_they_were_saved(client, example):
    package = example("sorting")
    files = {"/check.sh": package.folder / "checker/check.sh"}
    image = images.pack(files, base="builtin:sh", Cmd=["sh", "/check.sh"])
    package.document["stages"][0]["implementation"] = client.images.upload(image.archive()).image
    (package.folder / "reference/numbers.txt").write_bytes(saved("30\n4\n100\n7\n")["Notepad"])
    answers = {name: (content, "verified") for name, content in saved("4\n7\n30\n100\n").items()}
    answers |= {
        "one is missing": (b"4\n7\n30\n", "refuted"),
        "two are joined": (b"47\n30\n100\n", "refuted"),
        "no numbers": (b"4\n7\n3\x000\n100\n", "inconclusive"),
    }
    assert misjudged(client, package, answers) == []


def test_the_starter_refutes_no_right_answer(client, tmp_path):
    shutil.copytree(STARTER, tmp_path / "starter")
    answers = {name: (content, "verified") for name, content in saved("[83,\n97]\n").items()}
    answers |= {"points": (b"[83.0, 97.0]", "inconclusive"), "text": (b'["83", "97"]', "inconclusive")}
    assert misjudged(client, Package(tmp_path / "starter"), answers) == []


def test_labels_scores_no_right_answer_as_wrong(client, example):
    example("labels").upload(client)

    def judged(name):
        predictions = {"a.png": name, "b.png": "heron", "c.png": "cat", "d.png": "otter"}
        artifact = {"role": "predictions", "filename": "p.json", "text": json.dumps(predictions)}
        return client.verifications.submit({"contract": "labels", "artifacts": [artifact]}, wait=120)

    assert judged(" Cat ").score == 1
    for name in ("cat.", None):
        [stage, *_] = judged(name).stages
        assert (stage.result, "a.png" in stage.reason) == ("refuted", True)
