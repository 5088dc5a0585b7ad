"""A tenant's own login, and the operator's credential, on a real registry."""

import base64
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.packages import package_request, read_package
from tests.support.daemon import Daemon, eventually
from tests.support.images import LOGIN, output, pack, refusal


def fresh(base=None):
    return pack({"/note": "private", "/salt": secrets.token_hex(8)}, base=base)


def last_layer(image):
    return json.loads(image.manifest)["layers"][-1]["digest"]


def demand_tokens(front, statuses, then=lambda _: None):
    """`statuses` has the token service's answer to each "user:password", and to "" for a stranger."""

    def answer(request):
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if request.path.startswith("/token"):
            who = base64.b64decode(given).decode()
            status = statuses(who) if callable(statuses) else statuses.get(who, 401)
            return (
                status,
                {"retry-after": 3600},
                json.dumps({"token": who.partition(":")[0] or "stranger"}).encode(),
            )
        if scheme != "Bearer":
            return 401, {"www-authenticate": f'Bearer realm="http://{front.address}/token",service="s"'}, b""
        return then(request)

    front.answer = answer


def bearers(front):
    return {r.headers.get("authorization", "") for r in front.seen if not r.path.startswith("/token")} - {""}


@pytest.mark.slow
def test_a_login_opens_a_private_image_to_its_tenant_alone(daemon, client, secure):
    def cli(*arguments, **options):
        return daemon.cli(*arguments, token=client.link.token, **options)

    host, publisher, other = secure.locked.address, daemon.tenant(), daemon.tenant()
    publisher.images.login(host, **LOGIN)
    source = publisher.images.upload(fresh("builtin:sh").archive()).image
    pinned = publisher.images.push(source, f"{host}/team/tool:v1").image
    publisher.images.remove(source)
    assert f"pinfold image login {host}" in refusal(client.images.pull, f"{host}/team/tool:v1").detail

    assert refusal(client.images.login, host, LOGIN["username"], "wrong").code == "login_refused"
    assert client.secrets.list().items == []
    assert (
        cli("image", "login", host, "-u", LOGIN["username"], input=LOGIN["password"] + "\n").returncode == 0
    )
    assert [secret.name for secret in client.secrets.list().items] == [f"login:{host}"]
    assert cli("run", f"{host}/team/tool:v1", "cat", "/note").stdout == "private"
    assert client.images.get(pinned).login
    kept = b"".join(path.read_bytes() for path in daemon.state_dir.glob("data/*.*"))
    assert b"s3cret" not in kept + daemon.log().encode()

    assert (
        refusal(output, other, pinned).code == refusal(other.images.pull, pinned).code == "image_not_public"
    )
    assert refusal(other.images.get, pinned.partition("@")[2]).status == 404
    assert refusal(other.images.logout, host).status == 404

    assert cli("image", "logout", host).returncode == 0
    assert refusal(client.images.pull, f"{host}/team/tool:v1").code == "image_not_public"
    assert output(client, pinned, "cat", "/note") == "private"


@pytest.mark.slow
def test_showing_a_private_images_manifest_gains_nothing_during_its_pull_or_after(
    daemon, client, front, fronts
):
    image, other, hollow, go = fresh(), daemon.tenant(), fronts[1], threading.Event()
    layer = last_layer(image)
    demand_tokens(front, {"me:pw": 200}, lambda request: layer in request.path and go.wait(60) and None)
    hollow.answer = lambda request: layer in request.path and (404, {}, b"")
    client.images.login(front.address, "me", "pw")
    copy = hollow.push(image, "copy")
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(client.images.pull, front.push(image))
        eventually(lambda: any(layer in request.path for request in front.seen))
        assert other.images.pull(copy, wait=60).state == "provisioning_failed"
        go.set()
        assert pulling.result().state == "available"
    assert refusal(other.images.pull, copy).code == "image_not_found"
    assert refusal(other.images.get, image.digest).status == 404

    same_layer = pack(base=None, layers=[image.read(layer)], compression="")
    borrowing = json.loads(same_layer.manifest) | {"layers": json.loads(image.manifest)["layers"][-1:]}
    hollow.push(same_layer, "copy")
    hollow.answer = lambda request: (
        (200, {}, json.dumps(borrowing).encode())
        if "/manifests/" in request.path
        else layer in request.path and (404, {}, b"")
    )
    assert f"has no {layer}" in other.images.pull(f"{hollow.address}/copy", wait=60).state_reason


@pytest.mark.slow
def test_a_checker_is_never_an_image_that_only_a_login_opens(client, front, tmp_path):
    reference = front.push(fresh("builtin:sh"))
    demand_tokens(front, {"me:pw": 200})
    client.images.login(front.address, "me", "pw")
    check = {"kind": "check", "implementation": reference}
    contract = {
        "name": "private",
        "result_kind": "pass_fail",
        "submission_requirements": {"required_artifacts": [{"role": "answer"}]},
        "stages": [{"key": "only", "kind": "sandbox", "implementation": reference}],
        "conformance_fixtures": [
            {
                "name": "a",
                "stage_key": "only",
                "artifacts": {"answer": "a"},
                "expected": {"result": "verified"},
            }
        ],
    }
    (tmp_path / "a").write_text("a")
    (tmp_path / "verifier-contract.json").write_text(json.dumps(contract))
    package = package_request(read_package(tmp_path), client.blobs.upload)
    for _ in ("before it is pulled", "after"):
        for refused in (refusal(client.runs.submit, check), refusal(client.contracts.upload, package)):
            assert (refused.code, "checker is never" in refused.detail) == ("image_not_public", True)
        for _ in range(2):
            assert output(client, reference, "cat", "/note") == "private"
    demand_tokens(front, {"": 200})
    assert client.runs.submit(check).runtime_digest == reference.partition("@")[2]
    assert not client.images.get(reference).login


def test_a_login_is_used_only_when_a_stranger_is_turned_away(client, front):
    demand_tokens(front, {"": 200, "me:pw": 200})
    client.images.login(front.address, "me", "pw")
    front.seen.clear()
    assert not client.images.pull(front.push(fresh()), wait=60).login
    assert bearers(front) == {"Bearer stranger"}
    demand_tokens(front, {"": 429, "me:pw": 200})
    assert client.images.pull(front.push(fresh())).login
    demand_tokens(front, {})
    expired = refusal(client.images.pull, front.push(fresh()))
    assert (expired.code, "pinfold image login" in expired.detail) == ("login_refused", True)


def test_a_private_pull_that_fails_or_is_over_the_quota_leaves_nothing(daemon, front):
    client, image = daemon.tenant(max_stored_mb=1), fresh()
    demand_tokens(front, {"me:pw": 200}, lambda request: last_layer(image) in request.path and (404, {}, b""))
    client.images.login(front.address, "me", "pw")
    assert refusal(client.images.pull, front.push(image)).code == "image_not_found"
    eventually(lambda: not (daemon.state_dir / "data/images" / image.digest[7:]).exists())
    large = pack({"/a": secrets.token_bytes(2 << 20)}, base=None)
    assert refusal(client.images.pull, front.push(large)).code == "storage_quota"
    assert not any(last_layer(large) in request.path for request in front.seen)
    assert [view for view in client.images.list().items if view.source != "builtin"] == []


def test_a_login_goes_only_to_a_registry_that_is_allowed(client, front, fronts):
    assert refusal(client.images.login, fronts[2].address, "me", "pw").code == "registry_not_allowed"
    assert fronts[2].seen == []
    for host in ("localhost", f"{front.address}/team", f"http://{front.address}", "a b"):
        assert refusal(client.images.login, host, "me", "pw").errors[0].field == "registry"
    assert refusal(client.images.login, front.address, "m:e", "pw").errors[0].field == "username"
    front.answer = lambda _: (404, {}, b"")
    assert "no registry" in refusal(client.images.login, front.address, "me", "pw").detail


@pytest.fixture(scope="module")
def credited(registry, fronts):
    """A daemon whose operator has a credential for the first front."""
    with Daemon() as own:
        host, password = fronts[0].address, own.write("password", "pw")
        login = f'{{username = "op", password_file = "{password}"}}'
        own.write(
            "pinfold.toml",
            f'[images]\nplain_http = {[host, registry.address]}\ncredentials."{host}" = {login}',
        )
        yield own.start()


def state(daemon, reference):
    view = daemon.client().images.pull(reference, wait=60)
    return view.state_reason or view.state


@pytest.mark.slow
@pytest.mark.parametrize("refuser", ["the token service", "the registry"])
def test_an_expired_credential_is_logged_and_public_images_still_come(credited, front, refuser):
    if refuser == "the registry":
        demand_tokens(
            front, lambda _: 200, lambda r: r.headers["authorization"] == "Bearer op" and (403, {}, b"")
        )
    else:
        demand_tokens(front, {"": 200})
    warning = f"{front.address} refused the credential in images.credentials"
    before = credited.log().count(warning)
    assert state(credited, front.push(fresh())) == "available"
    assert credited.log().count(warning) > before


@pytest.mark.slow
def test_a_password_file_that_cannot_be_read_is_logged_and_public_images_still_come(credited, front):
    demand_tokens(front, {"": 200})
    (credited.folder / "password").unlink()
    try:
        assert state(credited, front.push(fresh())) == "available"
    finally:
        credited.write("password", "pw")
    assert "password cannot be read (No such file" in credited.log()


@pytest.mark.slow
def test_a_limit_on_strangers_is_passed_by_the_credential_only_once_the_image_is_known_to_be_public(
    credited, front, registry
):
    strangers = iter([200])
    demand_tokens(front, lambda who: 200 if who else next(strangers, 429))
    assert state(credited, front.push(fresh())) == "available"

    # That a digest is public elsewhere says nothing of this repository.
    image = fresh()
    assert state(credited, registry.push(image, "elsewhere")) == "available"
    front.seen.clear()
    for unknown in (front.push(fresh()), front.push(image), f"{front.address}/test/image:latest"):
        assert refusal(state, credited, unknown).code == "registry_unavailable"
    assert {request.headers.get("authorization") for request in front.seen} == {None}
