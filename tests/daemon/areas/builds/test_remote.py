import base64
import json
import time

import pytest
import trio
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from pinfold.daemon.areas.builds import remote
from pinfold.daemon.areas.builds.credentials import bound
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.services.outbound import Outbound
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.problems import Problem
from tests.support.git_host import git_host, private_pem

REFS = "/info/refs?service=git-upload-pack"


@pytest.fixture
def host(tmp_path):
    with git_host(tmp_path / "host") as host:
        yield host


async def resolve(host, url, ref="HEAD", tenant="acme", also=(), **settings):
    return await remote.resolve(
        Outbound(), BuildSettings(**settings), AllowList([host.address, *also]), tenant, url, ref
    )


async def refusal(*arguments, **settings):
    with pytest.raises(Problem) as caught:
        await resolve(*arguments, **settings)
    return caught.value.status, caught.value.code, caught.value.detail


def bind(tmp_path, url, token):
    (tmp_path / "token").write_text(token + "\n")
    return [{"tenant": "acme", "repository": url, "token_file": tmp_path / "token"}]


def redirect(host, name, url):
    host.pages[f"/git/{name}/info/refs"] = lambda request: request.reply(301, Location=url + REFS)
    return f"{host.url}/git/{name}"


@pytest.mark.parametrize("style", ["git", "plain"])
async def test_head_a_branch_and_an_annotated_tag_resolve_to_their_commits(host, style):
    repository = host.repository("one", {"a": "1"})
    repository.git("tag", "--annotate", "--message=first", "v1")
    newest = repository.commit({"a": "2"})
    url = f"{host.url}/{style}/one"
    found = [(await resolve(host, url, ref)).commit for ref in ("HEAD", "main", "v1")]
    assert found == [newest, newest, repository.head]


async def test_private_and_missing_look_the_same_to_all_but_the_bound_tenant(host, tmp_path):
    private = host.repository("private", {}, token="s3cret")
    sibling = host.repository("private-2", {}, token="s3cret")
    credentials = bind(tmp_path, private.url + ".git", "s3cret")
    missing = await refusal(host, f"{host.url}/git/missing", credentials=credentials)
    assert missing[:2] == (422, "repository_not_found")
    assert await refusal(host, private.url, tenant="other", credentials=credentials) == missing
    assert await refusal(host, sibling.url, credentials=credentials) == missing
    assert not any(header for _, header in host.requests)
    found = await resolve(host, private.url, credentials=credentials)
    assert (found.commit, found.private) == (private.head, True)


async def test_a_redirect_is_followed_only_to_a_listed_host_and_without_the_credential(host, tmp_path):
    with git_host(tmp_path / "other") as other:
        moved = other.repository("new", {})
        url = redirect(host, "renamed", moved.url)
        assert (await refusal(host, url))[1] == "git_host_not_listed"
        assert other.requests == []
        found = await resolve(host, url, also=[other.address], credentials=bind(tmp_path, url, "s3cret"))
        assert found == remote.Resolved(moved.url, moved.head, private=False)
        assert host.requests[-1][1]
        assert other.requests == [(f"/git/new{REFS}", None)]


async def test_a_host_that_misbehaves_is_named_as_the_cause(host, monkeypatch):
    host.pages["/git/page/info/refs"] = lambda r: r.reply(200, b"<p>", **{"Content-Type": "text/html"})
    host.pages["/git/broken/info/refs"] = lambda request: request.reply(503)
    host.pages["/git/rude/info/refs"] = lambda request: None
    redirect(host, "loop", f"{host.url}/git/loop")
    redirect(host, "local", "ftp://127.0.0.1/repository")
    host.repository("large", {})
    monkeypatch.setattr(remote, "MAX_ANSWER_BYTES", 100)
    expected = {
        **dict.fromkeys(("page", "local"), "not_a_repository"),
        **dict.fromkeys(("broken", "rude", "loop"), "git_host_unavailable"),
        "large": "source_too_large",
    }
    assert {name: (await refusal(host, f"{host.url}/git/{name}"))[1] for name in expected} == expected


async def test_a_host_that_never_answers_meets_a_deadline(monkeypatch):
    monkeypatch.setattr(remote, "RESOLVE_SECONDS", 0.1)
    [silent] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with silent:
        address = f"127.0.0.1:{silent.socket.getsockname()[1]}"
        with pytest.raises(Problem, match="did not answer within"):
            await remote.resolve(
                Outbound(), BuildSettings(), AllowList([address]), "acme", f"http://{address}/a", "HEAD"
            )


async def test_a_certificate_must_come_from_a_trusted_authority(tmp_path):
    with git_host(tmp_path, tls=True) as host:
        repository = host.repository("one", {})
        assert "certificate that the daemon does not trust" in (await refusal(host, repository.url))[2]
        assert (await resolve(host, repository.url, ca_file=host.ca_file)).commit == repository.head


async def test_a_github_app_asks_for_a_token_that_only_reads_that_repository(host, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    (tmp_path / "app.pem").write_bytes(private_pem(key))
    repository, asked = host.repository("agent", {}, token="ghs_minted"), []

    def mint(request):
        asked.append((request.headers["Authorization"].removeprefix("Bearer "), json.loads(request.body)))
        request.reply(201, b'{"token": "ghs_minted"}')

    host.pages["/api/app/installations/7/access_tokens"] = mint
    app = {"app_id": 42, "installation_id": 7, "private_key_file": tmp_path / "app.pem"}
    binding = {
        "tenant": "acme",
        "repository": repository.url,
        "github_app": app | {"api_url": f"{host.url}/api"},
    }
    assert (await resolve(host, repository.url, credentials=[binding])).commit == repository.head
    [(assertion, body)] = asked
    assert body == {"repositories": ["agent"], "permissions": {"contents": "read"}}
    header, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in assertion.split("."))
    signed = assertion.rpartition(".")[0].encode()
    key.public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
    header, claims = json.loads(header), json.loads(claims)
    assert (header["alg"], claims["iss"]) == ("RS256", "42")
    assert claims["iat"] < time.time() < claims["exp"] <= claims["iat"] + 600


async def test_a_credential_that_cannot_be_read_keeps_its_path_from_the_tenant(host, tmp_path):
    credentials = bind(tmp_path, url := f"{host.url}/git/one", "s3cret")
    (tmp_path / "token").unlink()
    _, code, detail = await refusal(host, url, credentials=credentials)
    assert code == "credential_unavailable"
    assert str(tmp_path) not in detail


@pytest.mark.parametrize(("host_name", "is_bound"), [("github.com", True), ("git.example.org", False)])
def test_only_github_ignores_the_case_of_a_path(host_name, is_bound):
    binding = {"tenant": "acme", "repository": f"https://{host_name}/Acme/Agent", "token_file": "token"}
    settings = BuildSettings(credentials=[binding])
    assert bool(bound(settings, "acme", f"https://{host_name}/acme/AGENT.git")) is is_bound
    assert not bound(settings, "acme", f"https://{host_name}/acme/agent2")
    assert not bound(settings, "other", f"https://{host_name}/Acme/Agent")
