"""Images by name, on a real registry."""

import secrets

import pytest

from tests.support.images import output, pack, refusal


def saying(text, base="builtin:sh"):
    return pack({"/note": text, "/salt": secrets.token_hex(8)}, base=base)


def note(client, name):
    return output(client, name, "cat", "/note")


def names(client):
    return {view.image: view.names for view in client.images.list().items if view.source != "builtin"}


@pytest.mark.slow
def test_a_tag_means_what_it_did_at_the_tenants_last_pull(daemon, client, registry, front):
    name, old, new = f"{front.address}/moving:v1", saying("old"), saying("new")
    registry.push(old, "moving", "v1")
    assert "pinfold image pull" in refusal(note, client, name).detail
    assert front.seen == []
    first = client.images.pull(name, wait=60)
    assert (first.image, first.names) == (f"{front.address}/moving@{old.digest}", [name])

    registry.push(new, "moving", "v1")
    other = daemon.tenant()
    assert refusal(note, other, name).code == "image_not_pinned"
    assert other.images.pull(name, wait=60).runtime_digest == new.digest
    front.reset()
    run = client.runs.submit({"kind": "command", "image": name, "command": ["cat", "/note"]}, wait=60)
    assert (run.image, run.runtime_digest, client.runs.log(run.id)) == (first.image, old.digest, b"old")
    assert front.seen == []

    second = client.images.pull(name, wait=60)
    assert note(client, name) == "new"
    assert names(client) == {first.image: [], second.image: [name]}
    client.images.remove(name)
    assert refusal(note, client, name).code == "image_not_pinned"
    assert names(client) == {first.image: []}


def test_a_tag_keeps_its_image_if_the_next_pull_fails(client, registry, front):
    name, good, broken = f"{front.address}/kept", saying("good", None), saying("broken", None)
    registry.push(good, "kept")
    client.images.pull(name, wait=60)
    registry.push(broken, "kept")
    front.answer = lambda request: "/blobs/" in request.path and (404, {}, b"")
    assert client.images.pull(name, wait=60).state == "provisioning_failed"
    assert client.images.get(f"{name}:latest").runtime_digest == good.digest


@pytest.mark.slow
def test_run_pulls_a_tag_only_if_it_lacks_it(daemon, client, registry, front):
    def run(name):
        return daemon.cli("run", name, "--", "cat", "/note", token=client.link.token)

    registry.push(saying("first"), "lacking", "1.0")
    assert run(f"{front.address}/lacking:1.0").stdout == "first"
    registry.push(saying("second"), "lacking", "1.0")
    front.reset()
    again = run(f"{front.address}/lacking:1.0")
    assert (again.stdout, again.stderr, front.seen) == ("first", "", [])
    for missing, said in (
        (f"{front.address}/lacking:2.0", "has no 2.0"),
        ("localhost/none", "Import or build"),
    ):
        done = run(missing)
        assert (done.returncode, said in done.stderr) == (2, True)


def test_an_import_is_known_by_the_name_that_it_was_given_or_saved_with(client):
    def meaning(name):
        return client.images.get(name).image

    one = client.images.upload(saying("1", None).archive("docker.io/library/gcc:13")).image
    two = client.images.upload(saying("2", None).archive(), name="gcc:14").image
    assert {meaning(name) for name in ("gcc:13", "docker.io/library/gcc:13", "localhost/gcc:13")} == {one}
    assert {meaning(name) for name in ("gcc:14", "gcc", "localhost/gcc:latest")} == {two}
    for unknown in ("gcc:15", "gcc:latest", "docker.io/gcc:14", "docker.io/gcc", "ghcr.io/gcc:13"):
        assert refusal(meaning, unknown).status == 404
    three = client.images.upload(saying("3", None).archive(), name="gcc:13").image
    assert (meaning("gcc:13"), meaning("docker.io/gcc:13")) == (three, one)


def test_removing_one_of_several_tags_leaves_the_image(client):
    archive = saying("both", None).archive()
    client.images.upload(archive, name="tool:a")
    image = client.images.upload(archive, name="tool:b").image
    client.images.remove("tool:a")
    assert names(client) == {image: ["localhost/tool:b"]}
    client.images.remove("tool:b")
    assert names(client) == {}


def test_a_checker_and_a_harness_take_no_name_even_one_that_the_tenant_has(client):
    client.images.upload(saying("mine", None).archive(), name="mine:v1")
    stage = {"key": "only", "kind": "sandbox", "implementation": "localhost/mine:v1"}
    contract = {
        "name": "named",
        "result_kind": "pass_fail",
        "submission_requirements": {"required_artifacts": [{"role": "answer"}]},
        "stages": [stage],
    }
    for refused in (
        refusal(client.runs.submit, {"kind": "check", "implementation": "mine:v1"}),
        refusal(client.releases.create, {"image": "mine:v1", "entrypoint": "a"}),
        refusal(client.contracts.upload, {"contract": contract, "files": {}}),
    ):
        assert "Pin the image by its digest" in refused.detail
