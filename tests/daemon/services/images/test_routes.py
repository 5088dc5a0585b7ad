"""Import, export, removal and the command line."""

import gzip
import json
import secrets
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import eventually
from tests.support.images import LOGIN, entry, output, pack, podman, refusal, tar


def unique(**options):
    text = secrets.token_hex(8)
    return pack({"/note": text}, **{"base": "builtin:sh"} | options), text


def stored(daemon, image):
    return [digest for digest in image.blobs if (daemon.state_dir / "data/images" / digest[7:]).exists()]


def skopeo(*arguments):
    subprocess.run(["skopeo", "--insecure-policy", "copy", "-q", *arguments], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["oci-archive", "oci", "docker-archive", "gzip", "stdin"])
def test_each_form_that_tools_save_is_imported_and_runs(daemon, client, tmp_path, form):
    image, text = unique(Entrypoint=["cat"], Cmd=["/note"])
    source, path, options = image.save(tmp_path / "source.tar"), tmp_path / "my image é", {}
    if form == "gzip":
        path.write_bytes(gzip.compress(source.read_bytes(), 1))
    elif form == "stdin":
        path, options = "-", {"input": source.read_bytes(), "text": False}
    else:
        skopeo(f"oci-archive:{source}", f"{form}:{path}:localhost/test:latest")
    done = daemon.cli("image", "import", path, "--json", token=client.link.token, **options)
    reference = json.loads(done.stdout)["image"]
    assert reference.startswith("localhost/test@sha256:")
    assert output(client, reference) == text


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "image"),
        (b"hello" * 500, "not a usable image"),
        (tar(entry("a", b"1")), "no index.json"),
        (pack({"/a": "1"}, base=None).archive()[:2600], "image"),
        (pack({"/a": "1"}, base=None, architecture="s390x").archive(), "--platform"),
    ],
    ids=["empty", "text", "a plain tar", "cut short", "another platform"],
)
def test_what_is_no_usable_image_is_refused_and_leaves_nothing(daemon, client, content, said):
    problem = refusal(client.images.upload, content)
    assert problem.status == 422
    assert said in problem.detail
    assert [view for view in client.images.list().items if view.source != "builtin"] == []
    eventually(lambda: not list(daemon.state_dir.glob("data/images/.*")))


@pytest.mark.slow
def test_an_import_is_the_tenants_own_even_to_one_who_knows_its_manifest(daemon, client, front):
    image, text = unique()
    view, other = client.images.upload(image.archive()), daemon.tenant()
    for ask in (other.images.get, other.images.remove, lambda name: list(other.images.export(name))):
        assert refusal(ask, view.image).status == refusal(ask, view.runtime_digest).status == 404
    assert refusal(output, other, view.image).code == "image_not_found"

    layer = json.loads(image.manifest)["layers"][-1]["digest"]
    hollow = tar(*(entry(name, data) for name, data in image.files("a") if layer[7:] not in name))
    assert "lacks" in refusal(other.images.upload, hollow).detail

    reference = front.push(image)
    front.answer = lambda request: layer in request.path and (404, {}, b"")
    assert refusal(other.images.pull, reference).code == "image_not_found"
    front.reset()
    assert output(other, reference, "cat", "/note") == text


@pytest.mark.slow
def test_layers_stay_until_the_last_tenant_removes_the_image(daemon, client):
    (image, text), other = unique(), daemon.tenant()
    reference = client.images.upload(image.archive()).image
    other.images.upload(image.archive())
    assert output(client, reference, "cat", "/note") == text
    assert daemon.cli("image", "remove", reference, token=client.link.token).returncode == 0
    assert refusal(output, client, reference).code == "image_not_found"
    assert output(other, reference, "cat", "/note") == text
    other.images.remove(reference)
    eventually(lambda: len(stored(daemon, image)) <= 1)  # The shell's layer is shared.


@pytest.mark.slow
def test_a_run_keeps_the_image_that_is_removed_under_it(client):
    image, text = unique()
    reference = client.images.upload(image.archive()).image
    command = ["sh", "-c", "sleep 1; cat /note"]
    run = client.runs.submit({"kind": "command", "image": reference, "command": command})
    client.images.remove(reference)
    client.runs.get(run.id, wait=60)
    assert client.runs.log(run.id).decode() == text


def test_images_count_against_the_storage_quota_until_removed(daemon):
    client = daemon.tenant(max_stored_mb=5)
    first, second = (pack({"/a": secrets.token_bytes(2 << 20)}, base=None).archive() for _ in range(2))
    view = client.images.upload(first)
    assert refusal(client.images.upload, second).code == "storage_quota"
    client.images.remove(view.image)
    assert client.images.upload(second).state == "available"


@pytest.mark.slow
def test_an_export_is_loaded_by_podman_and_imports_to_the_same_digest(daemon, client, tmp_path):
    image, _ = unique()
    view = client.images.upload(image.archive(), name="tools/checker")
    file = tmp_path / "out.tar"
    assert daemon.cli("image", "export", view.image, file, token=client.link.token).returncode == 0
    with tempfile.TemporaryDirectory() as folder:
        assert "localhost/tools/checker:latest" in podman(Path(folder), "load", "-i", file)
        podman(Path(folder), "rmi", "--all")
    assert daemon.tenant().images.upload(file.read_bytes()).image == view.image


@pytest.mark.slow
def test_a_failed_export_leaves_the_file_as_it_was(daemon, tmp_path):
    (file := tmp_path / "out.tar").write_text("precious")
    done = daemon.cli("image", "export", f"localhost/none@sha256:{'0' * 64}", file)
    assert (done.returncode, file.read_text(), len(list(tmp_path.iterdir()))) == (2, "precious", 1)


def test_a_push_gives_a_reference_that_another_tenant_can_run(daemon, client, registry):
    image, text = unique()
    pushed = client.images.push(client.images.upload(image.archive()).image, f"{registry.address}/mine:v1")
    assert (pushed.image, pushed.public) == (f"{registry.address}/mine@{image.digest}", True)
    assert output(daemon.tenant(), pushed.image, "cat", "/note") == text


def test_a_push_logs_in_and_says_that_the_image_is_not_public(daemon, client, secure):
    image = client.images.upload(unique(base=None)[0].archive()).image
    target = f"{secure.locked.address}/mine:v1"
    for login in ({}, LOGIN | {"password": "wrong"}):
        assert refusal(client.images.push, image, target, **login).code == "push_denied"
    pushed = client.images.push(image, target, **LOGIN)
    assert not pushed.public
    assert refusal(daemon.tenant().images.pull, pushed.image).code == "image_not_public"
    kept = b"".join(path.read_bytes() for path in daemon.state_dir.glob("data/*.*"))
    assert b"s3cret" not in kept + daemon.log().encode()


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, type=kind, linkname=str(target))


HOSTILE = {
    "a path that climbs": lambda out: [entry("../" * 12 + f"{out}/new", b"x")],
    "a write through a link": lambda out: [link("door", out), entry("door/new", b"x")],
    "a hard link out": lambda out: [link("copy", "../" * 12 + f"{out}/kept", tarfile.LNKTYPE)],
    "a whiteout through a link": lambda out: [link("door", out), entry("door/.wh.kept")],
    "a device": lambda _: [entry("disk", type=tarfile.BLKTYPE, devmajor=8)],
    "too many bytes": lambda _: [entry("zeros", bytes(101 << 20))],
    "too many files": lambda _: [entry(f"f{number}") for number in range(5001)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_layer_is_refused_with_nothing_written_outside(daemon, client, registry, name):
    (outside := daemon.folder / secrets.token_hex(4)).mkdir()
    (outside / "kept").write_text("kept")
    for path in (outside, outside / "kept"):
        daemon.account.give(path)
    image = pack(base=None, layers=[tar(*HOSTILE[name](outside))])
    assert refusal(client.images.upload, image.archive()).code == "invalid_image"
    view = client.images.pull(registry.push(image), wait=60)
    assert view.state == "provisioning_failed"
    assert "refused" in view.state_reason
    assert [(path.name, path.stat().st_nlink) for path in outside.iterdir()] == [("kept", 1)]
    eventually(lambda: not list(daemon.state_dir.glob("cache/layers/.*")) and not stored(daemon, image))
