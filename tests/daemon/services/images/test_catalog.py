"""Pulls from a real registry, and the life of an image."""

import base64
import json
import secrets
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.oci.manifests import digest_of
from tests.support.daemon import LAUNCHER, eventually
from tests.support.images import entry, index, output, pack, refusal, tar


def fresh(**options):
    return pack({"/note": secrets.token_hex(8)}, **{"base": None} | options)


def last_layer(image):
    return json.loads(image.manifest)["layers"][-1]["digest"]


def pull(client, reference):
    view = client.images.pull(reference, wait=60)
    return view.state_reason or view.state


def hold_back(front, digest):
    """Answer for `digest` only once the event is set."""
    go = threading.Event()
    front.answer = lambda request: digest in request.path and go.wait(60) and None
    return go


def submit(client, reference):
    return client.runs.submit({"kind": "command", "image": reference, "command": ["true"]})


@pytest.mark.slow
@pytest.mark.parametrize("form", ["oci", "v2s2"])
def test_an_index_that_skopeo_pushed_resolves_to_this_hosts_image(client, registry, tmp_path, form):
    native = pack({"/note": form}, base="builtin:sh")
    both = index({"linux/s390x": fresh(architecture="s390x"), f"linux/{ARCHITECTURE}": native})
    name, digest = f"{registry.address}/multi/{form}", tmp_path / "digest"
    options = ["--all", f"--format={form}", "--dest-tls-verify=false", f"--digestfile={digest}"]
    places = [f"oci-archive:{both.save(tmp_path / 'both.tar')}", f"docker://{name}"]
    subprocess.run(["skopeo", "--insecure-policy", "copy", "-q", *options, *places], check=True)
    reference = f"{name}@{digest.read_text()}"
    assert output(client, reference, "cat", "/note") == form
    view = client.images.get(reference)
    assert view.image == reference
    assert view.runtime_digest != digest.read_text()
    assert client.images.get(view.runtime_digest) == view


def test_an_index_without_this_platform_is_refused_with_those_that_it_has(client, registry):
    problem = refusal(pull, client, registry.push(index({"linux/s390x": fresh(architecture="s390x")})))
    assert (problem.code, "linux/s390x" in problem.detail) == ("wrong_platform", True)


@pytest.mark.parametrize("compression", ["", "+gzip", "+zstd"])
def test_owners_links_and_whiteouts_come_out_right(client, registry, compression):
    lower = tar(entry("d/old", b"1"), entry("gone", b"1"), entry("far", b"far", uid=172761424, gid=172761424))
    upper = tar(
        entry("d/new", b"2", uid=1000),
        entry("d/.wh..wh..opq"),
        entry(".wh.gone"),
        entry("d/twin", type=tarfile.LNKTYPE, linkname="d/new"),
    )
    image = pack(base="builtin:sh", layers=[lower, upper], compression=compression)
    script = "cd /; stat -c '%n %u %h' d/*; test -e gone || cat far"
    assert output(client, registry.push(image), "sh", "-c", script) == "d/new 1000 2\nd/twin 1000 2\nfar"


@pytest.mark.slow
def test_simultaneous_references_to_one_digest_download_it_once(daemon, front):
    image = fresh()
    wrapped = index({f"linux/{ARCHITECTURE}": image})
    references = [front.push(image, "one"), front.push(image, "two"), front.push(wrapped, "three")] * 2
    with ThreadPoolExecutor(6) as pool:
        views = list(pool.map(lambda name: daemon.tenant().images.pull(name, wait=60), references))
    assert {(view.runtime_digest, view.state) for view in views} == {(image.digest, "available")}
    assert sum(last_layer(image) in request.path for request in front.seen) == 1
    front.reset()
    assert pull(daemon.tenant(), references[2]) == "available"
    assert front.seen == []


@pytest.mark.slow
def test_images_share_a_layer_that_they_have_in_common(client, front):
    common = tar(entry("common", secrets.token_bytes(100)))
    first, second = fresh(layers=[common]), fresh(layers=[common])
    assert pull(client, front.push(first)) == pull(client, front.push(second)) == "available"
    shared = json.loads(first.manifest)["layers"][0]["digest"]
    assert sum(shared in request.path for request in front.seen) == 1


@pytest.mark.slow
def test_a_run_waits_for_its_image_without_a_lease_and_the_pull_shows_progress(daemon, client, front):
    image = fresh(base="builtin:sh")
    go, reference = hold_back(front, last_layer(image)), front.push(image)
    run = submit(client, reference)
    assert (run.state, run.waiting_for.code, run.attempts) == ("queued", "image", [])
    eventually(lambda: client.images.get(reference).progress.unpacked_bytes > 1 << 20)
    assert client.images.get(reference).state == "provisioning"
    command, env = [LAUNCHER, "image", "pull", reference], daemon.environment(client.link.token)
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as pull:
        shown = any("% unpacked" in line for line in pull.stderr)
        go.set()
        pull.communicate()
    assert shown
    assert pull.returncode == 0
    assert client.runs.get(run.id, wait=60).outcome.exit_code == 0


@pytest.mark.slow
def test_a_wrong_digest_fails_provisioning_and_its_runs_until_an_operator_retries(daemon, client, front):
    image = fresh(base="builtin:sh")
    layer, reference = last_layer(image), front.push(image)
    front.answer = lambda request: layer in request.path and (200, {}, bytes(len(image.read(layer))))
    outcome = client.runs.get(submit(client, reference).id, wait=60).outcome
    assert (outcome.ending, f"does not match {layer}" in outcome.detail) == ("failed_to_start", True)
    front.reset()
    assert daemon.cli("image", "status", reference, token=client.link.token).returncode == 1
    assert refusal(client.images.retry, reference).status == 403
    assert daemon.cli("image", "retry", reference).returncode == 0
    assert output(client, reference, "echo", "up") == "up\n"


def test_a_manifest_that_is_not_the_pinned_one_is_refused(client, front):
    reference = front.push(fresh())
    front.answer = lambda _: (200, {}, fresh().manifest)
    assert refusal(pull, client, reference).code == "digest_mismatch"


@pytest.mark.slow
@pytest.mark.parametrize(("status", "wait", "tries"), [(429, 3600, 1), (429, 0, 4)])
def test_a_busy_registry_is_unavailable_after_bounded_retries(client, front, status, wait, tries):
    reference = front.push(fresh())
    front.answer = lambda _: (status, {"retry-after": wait}, b"")
    problem = refusal(pull, client, reference)
    assert (problem.status, problem.code, problem.retry_after) == (503, "registry_unavailable", wait)
    assert len(front.seen) == tries


def test_a_pull_that_failed_on_a_busy_registry_is_tried_again_when_it_is_named(client, front):
    reference = front.push(fresh())
    front.answer = lambda request: "/blobs/" in request.path and (503, {"retry-after": 3600}, b"")
    assert "unavailable" in pull(client, reference)
    front.reset()
    assert pull(client, reference) == "available"


@pytest.mark.slow
def test_a_download_that_is_cut_resumes_where_it_stopped(client, front):
    image = pack({"/big": secrets.token_bytes(3 << 20)}, base=None)
    layer = last_layer(image)
    cut = (200, {"content-length": len(image.read(layer))}, image.read(layer)[: 5 << 19])
    front.answer = lambda request: layer in request.path and "range" not in request.headers and cut
    assert pull(client, front.push(image)) == "available"
    assert any("range" in request.headers for request in front.seen)


@pytest.mark.slow
def test_a_registry_that_sends_a_byte_at_each_try_runs_out_of_tries(client, front):
    image = fresh()
    layer = last_layer(image)

    def one_byte(request):
        start = int(request.headers.get("range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        return 206, {}, image.read(layer)[start : start + 1]

    front.answer = lambda request: layer in request.path and one_byte(request)
    assert "unavailable" in pull(client, front.push(image))
    assert sum(layer in request.path for request in front.seen) == 4


@pytest.mark.slow
def test_an_image_over_a_limit_is_refused_by_that_setting(client, registry, front):
    halves = [tar(*(entry(f"{half}{n}") for n in range(2600))) for half in "ab"]
    assert "images.max_files" in pull(client, registry.push(pack(base=None, layers=halves)))
    manifest = json.loads(fresh().manifest)
    manifest["layers"][0]["size"] = 101 << 20
    text = json.dumps(manifest).encode()
    front.answer = lambda _: (200, {}, text)
    problem = refusal(pull, client, f"{front.address}/large@{digest_of(text)}")
    assert (problem.status, "images.max_size_mb" in problem.detail) == (413, True)


@pytest.mark.slow
def test_a_stalled_registry_is_given_up_and_holds_no_image_back_from_others(start_daemon, front, registry):
    listed = [front.address, registry.address]
    daemon = start_daemon(f"[images]\nplain_http = {listed}\nstall_seconds = 1")
    squatter, other = daemon.tenant(), daemon.tenant()
    wanted, stalled = fresh(), fresh()
    go = hold_back(front, "/blobs/")
    for number in range(20):
        squatter.images.pull(front.push(wanted, f"copy{number}"))
    squatter.images.pull(reference := front.push(stalled))
    # In turn, the squatter's references alone would take longer than this waits.
    assert pull(other, registry.push(wanted)) == "available"
    assert "stalled for 1 second" in pull(squatter, reference)
    go.set()


def demand_tokens(front, realm, grant=lambda _: True, then=lambda _: None):
    def answer(request):
        authorization = request.headers.get("authorization")
        if request.path.startswith("/token"):
            token = json.dumps({"token": "operator" if authorization else "stranger"}).encode()
            return (200, {}, token) if grant(authorization) else (401, {}, b"")
        if not (authorization or "").startswith("Bearer "):
            return 401, {"www-authenticate": f'Bearer realm="http://{realm.address}/token",service="s"'}, b""
        return then(request)

    front.answer = answer


def redirect_blobs(target):
    return lambda r: "/blobs/" in r.path and (307, {"location": f"http://{target.address}{r.path}"}, b"")


def test_a_redirect_to_another_host_is_followed_without_the_token(client, front, fronts):
    demand_tokens(front, front, then=redirect_blobs(fronts[1]))
    assert pull(client, front.push(fresh())) == "available"
    assert [request.headers.get("authorization") for request in fronts[1].seen] == [None, None]


def test_no_reference_realm_or_redirect_leads_to_an_unlisted_private_address(client, front, fronts):
    unlisted = fronts[2]
    assert refusal(pull, client, unlisted.push(fresh())).code == "registry_not_allowed"
    demand_tokens(front, unlisted)
    assert refusal(pull, client, front.push(fresh())).code == "registry_not_allowed"
    front.answer = redirect_blobs(unlisted)
    assert "images.plain_http" in pull(client, front.push(fresh()))
    assert unlisted.seen == []


def test_a_listed_tls_registry_is_pulled_from_only_if_its_certificate_is_trusted(client, secure):
    assert pull(client, secure.public.push(fresh())) == "available"
    problem = refusal(pull, client, secure.stranger.push(fresh()))
    assert (problem.code, "SSL_CERT_FILE" in problem.detail) == ("registry_not_allowed", True)


@pytest.mark.slow
def test_a_tenant_has_only_so_many_pulls_at_once(client, front):
    go = hold_back(front, "/blobs/")
    references = [front.push(fresh()) for _ in range(4)]
    for reference in references[:3]:
        client.images.pull(reference)
    assert refusal(client.images.pull, references[3]).code == "too_many_images"
    go.set()
    assert [pull(client, reference) for reference in references] == ["available"] * 4


@pytest.mark.slow
def test_the_operators_credential_is_used_for_public_images_only(start_daemon, front):
    daemon = start_daemon()
    password = daemon.write("password", "\ufeffs3cret\r\n")
    login = f'{{username = "op", password_file = "{password}"}}'
    assert daemon.reload(
        f'[images]\nplain_http = ["{front.address}"]\ncredentials."{front.address}" = {login}'
    )
    demand_tokens(front, front)
    assert pull(daemon.client(), front.push(fresh())) == "available"
    assert front.seen[-1].headers["authorization"] == "Bearer operator"
    basic = "Basic " + base64.b64encode(b"op:s3cret").decode()
    assert basic in [request.headers.get("authorization") for request in front.seen]
    demand_tokens(front, front, grant=lambda authorization: authorization == basic)
    assert "public images only" in refusal(pull, daemon.client(), front.push(fresh())).detail


@pytest.mark.slow
def test_a_crash_in_a_pull_leaves_it_to_finish_and_builtins_are_not_assembled_again(start_daemon, front):
    daemon = start_daemon(f'[images]\nplain_http = ["{front.address}"]', fresh=True)
    builtin = daemon.client().images.get("builtin:python")
    image = fresh(base="builtin:sh")
    go = hold_back(front, last_layer(image))
    run = submit(daemon.client(), front.push(image))
    eventually(lambda: any(last_layer(image) in request.path for request in front.seen))
    daemon.kill()
    go.set()
    client = daemon.start().client()
    assert client.runs.get(run.id, wait=60).outcome.exit_code == 0
    eventually(lambda: not list(daemon.state_dir.glob("data/images/.*")))
    written = (daemon.state_dir / "data/images").stat().st_mtime_ns
    assert output(client, "builtin:python", "python3", "-c", "print(1)") == "1\n"
    assert client.images.get("builtin:python") == builtin
    assert (daemon.state_dir / "data/images").stat().st_mtime_ns == written


@pytest.mark.slow
def test_a_lost_cache_is_filled_again_and_only_unused_pulls_expire(start_daemon, registry):
    config = f'[retention]\nsweep_seconds = 0.2\n[images]\nplain_http = ["{registry.address}"]\n'
    daemon = start_daemon(config, fresh=True)
    imported = daemon.client().images.upload(pack({"/a": "kept"}, base="builtin:sh").archive()).image
    image = fresh()
    assert pull(daemon.client(), registry.push(image)) == "available"
    daemon.stop()
    subprocess.run(daemon.account.command(LAUNCHER, "reset", "--state-dir", daemon.state_dir), check=True)
    assert not list(daemon.state_dir.glob("cache/layers/*"))
    daemon.write("pinfold.toml", config + "keep_unused_days = 0.000001")
    client = daemon.start().client()
    eventually(lambda: not (daemon.state_dir / "data/images" / last_layer(image)[7:]).exists())
    assert [view.image for view in client.images.list().items] == [imported]
    assert output(client, imported, "cat", "/a") == "kept"
