"""Checkers that are images, in a real registry."""

import hashlib
import json
import subprocess
import threading

import pytest

from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.problems import Problem
from tests.support import images
from tests.support.daemon import Daemon, eventually
from tests.support.faulty_registry import FaultyRegistry

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with images.registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="module")
def front(registry):
    with FaultyRegistry(registry) as running:
        yield running


@pytest.fixture(scope="module")
def daemon(registry, front):
    with Daemon(f"[images]\nplain_http = {[registry.address, front.address]}") as own:
        yield own.start()


def sorting_image(package, mark):
    files = {"/checker/check.sh": package.folder / "checker/check.sh", "/mark": mark}
    return images.pack(files, base="builtin:sh", Cmd=["sh", "/checker/check.sh"])


def submit_sorted(client, package):
    artifact = {
        "role": "answer",
        "filename": "a",
        "text": (package.folder / "fixtures/sorted.txt").read_text(),
    }
    return client.verifications.submit({"contract": "sorting", "artifacts": [artifact]})


def test_a_multi_platform_harness_image_goes_from_upload_to_verdict_to_label_release(
    daemon, client, registry, example, tmp_path
):
    package = example("labels")
    files = {"/tfp/harness": "#!/bin/sh\nexit 9\n", "/checker/score.py": package.folder / "score.py"}
    native = images.pack(
        files, Entrypoint=["/tfp/harness"], Cmd=["python3", "score.py"], WorkingDir="/checker"
    )
    foreign = images.pack({"/other": ""}, base=None, architecture="s390x")
    index = images.index({"linux/s390x": foreign, f"linux/{ARCHITECTURE}": native})
    source = f"oci-archive:{index.save(tmp_path / 'image.tar')}"
    target, digest = f"{registry.address}/me/scorer", tmp_path / "digest"
    options = ["--all", "--preserve-digests", "--dest-tls-verify=false", f"--digestfile={digest}"]
    subprocess.run(
        ["skopeo", "--insecure-policy", "copy", *options, source, f"docker://{target}:v1"], check=True
    )
    reference = package.document["stages"][1]["implementation"] = f"{target}@{digest.read_text()}"

    def cli(*arguments):
        done = daemon.cli("verifier", *arguments, "--json", token=client.link.token)
        assert done.returncode == 0, done.stderr + done.stdout
        return json.loads(done.stdout)

    cli("upload", package.save())
    (scorer,) = cli("status", reference)["implementations"]
    assert (scorer["implementation"], scorer["runtime_digest"]) == (reference, native.digest)
    assert scorer["state"] == "conformance_passed"
    answer = package.folder / "fixtures/all-cats.json"
    verdict = cli("submit", "labels", "--artifact", f"predictions={answer}", "--wait")
    assert (verdict["result"], verdict["score"]) == ("verified", 0.5)
    with pytest.raises(Problem, match="withheld"):
        client.verifications.log(verdict["id"], "score")
    cli("release-labels", "labels")
    assert (
        "b.png: expected heron" in cli("log", f"tfp://verifications/{verdict['id']}/stages/score/log")["log"]
    )
    payload = client.verifications.receipt(verdict["id"], "score").payload
    assert payload["runtime_digest"] == native.digest
    assert payload["artifacts"][0]["content_hash"][7:] == hashlib.sha256(answer.read_bytes()).hexdigest()
    with pytest.raises(Problem) as refusal:
        client.images.remove(reference)
    assert refusal.value.code == "image_in_use"


def test_a_submission_waits_for_its_image_without_a_lease(client, front, example):
    package, go = example("sorting"), threading.Event()
    image = sorting_image(package, "slow")
    layer = json.loads(image.manifest)["layers"][-1]["digest"]
    package.document["stages"][0]["implementation"] = front.push(image)
    front.answer = lambda request: layer in request.path and go.wait(60) and None
    assert package.upload(client, wait=0).implementations[0].state == "provisioning"
    view = client.verifications.get(submit_sorted(client, package).id, wait=0.5)
    assert (view.state, client.host.leases().items) == ("running", [])
    go.set()
    assert client.verifications.get(view.id, wait=120).result == "verified"


def test_a_failed_pull_is_an_error_that_fails_no_implementation(daemon, client, front, example):
    package = example("sorting")
    image = sorting_image(package, "missing")
    layer = json.loads(image.manifest)["layers"][-1]["digest"]
    package.document["stages"][0]["implementation"] = front.push(image)
    front.answer = lambda request: (404, {}, b"") if layer in request.path else None
    (stalled,) = package.upload(client).implementations
    assert (stalled.state, stalled.conformance[0].state) == ("provisioning_failed", "pending")
    view = client.verifications.get(submit_sorted(client, package).id, wait=120)
    assert view.result == "error"
    assert stalled.state_reason in view.stages[0].reason

    front.reset()
    daemon.client().images.retry(stalled.runtime_digest)
    eventually(lambda: client.contracts.implementation(stalled.id).current)
    assert client.verifications.get(submit_sorted(client, package).id, wait=120).result == "verified"
    assert client.verifications.get(view.id) == view


def test_an_image_without_a_command_is_an_error(client):
    image = client.images.upload(
        images.pack({"/a": ""}, base=None, Entrypoint=["/tfp/harness"]).archive()
    ).image
    run = client.runs.submit({"kind": "check", "implementation": image}, wait=120)
    assert (run.outcome.ending, run.verdict.result) == ("failed_to_start", "error")
    assert "CMD" in run.verdict.reason
