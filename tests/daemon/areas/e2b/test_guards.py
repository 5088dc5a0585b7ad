import gzip
import json
import re

import e2b
import httpx
import pytest
from e2b_code_interpreter import Sandbox

from tests.support.daemon import eventually

STREAM = {"Content-Type": "application/connect+json"}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.fixture
def http(environment, sandbox):
    """Raw requests into the sandbox."""
    headers = sandbox.connection_config.sandbox_headers
    with httpx.Client(base_url=environment["E2B_API_URL"], headers=headers, trust_env=False) as made:
        yield made


def new_token(daemon, client, *scopes):
    tenant = client.tokens.identity().token.tenant
    return daemon.client().tokens.create({"tenant": tenant, "name": "other", "scopes": scopes})


def test_another_tenant_finds_nothing(daemon, sandbox):
    key, name = daemon.tenant().link.token, sandbox.sandbox_id
    assert (Sandbox.list(api_key=key).next_items(), Sandbox.kill(name, api_key=key)) == ([], False)
    for call in (Sandbox.connect, Sandbox.get_info, Sandbox.pause):
        with pytest.raises(e2b.SandboxNotFoundException):
            call(name, api_key=key)
    with pytest.raises(e2b.AuthenticationException, match="E2B_API_KEY"):
        Sandbox.create(api_key="unknown")
    assert sandbox.is_running()


def test_a_token_that_only_reads_cannot_get_in(daemon, client, sandbox):
    key = new_token(daemon, client, "read").token
    assert Sandbox.get_info(sandbox.sandbox_id, api_key=key).memory_mb == 128
    for call in (Sandbox.connect, Sandbox.pause, Sandbox.kill):
        with pytest.raises(e2b.SandboxException, match="scope"):
            call(sandbox.sandbox_id, api_key=key)


def test_an_access_token_opens_one_sandbox_and_is_stored_nowhere(daemon, sandbox, http):
    key = http.headers["X-Access-Token"]
    other = Sandbox.create(memory_mb=128)
    assert http.get("/health").status_code == 204
    for wrong in (
        {"E2b-Sandbox-Id": other.sandbox_id},
        {"X-Access-Token": ""},
        {"X-Access-Token": b"\xff"},
        {"X-Access-Token": sandbox.traffic_access_token},
    ):
        assert http.get("/health", headers=wrong).status_code == 401
    assert http.get("/v2/sandboxes", headers={"X-API-Key": key}).status_code == 401
    stored = b"".join(path.read_bytes() for path in (daemon.state_dir / "data").glob("pinfold.db*"))
    assert sandbox.sandbox_id.encode() in stored
    assert key.partition(".")[2].encode() not in stored + daemon.log().encode()


def test_an_access_token_and_its_streams_end_with_the_token_that_made_it(daemon, client, sandbox):
    token = new_token(daemon, client, "write")
    borrowed = Sandbox.connect(sandbox.sandbox_id, api_key=token.token)
    echo = borrowed.commands.run("cat", background=True, stdin=True)
    daemon.client().tokens.revoke(token.id)
    sandbox.commands.send_stdin(echo.pid, "too late")
    for call in (echo.wait, lambda: borrowed.files.read("/etc/passwd")):
        with pytest.raises(e2b.AuthenticationException, match="revoked"):
            call()


def test_a_body_that_is_held_open_ends_with_its_token_on_both_listeners(daemon, client, sandbox, http):
    def held(token, name, first, rest):
        yield first
        eventually(lambda: sandbox.files.exists(name))
        daemon.client().tokens.revoke(token.id)
        yield rest

    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n' + b"x" * 100 + b"\r\n"
    token = new_token(daemon, client, "write")
    borrowed = Sandbox.connect(sandbox.sandbox_id, api_key=token.token).connection_config.sandbox_headers
    body = held(token, "early", part % b"early", part % b"late" + b"--b--\r\n")
    assert "revoked" in http.post("/files", headers=FORM | borrowed, content=body).text

    token = new_token(daemon, client, "write")
    shell = client.sandboxes.start(sandbox.sandbox_id, {"command": ["sh"], "stdin": True, "cwd": "~"})
    at = f"/v1/sandboxes/{sandbox.sandbox_id}/processes/{shell.id}/input"
    body = held(token, "typed", b"touch typed\n", b"touch late\n")
    assert "revoked" in daemon.http(token.token).post(at, content=body).text
    client.sandboxes.input(sandbox.sandbox_id, shell.id, b"", close=True)
    list(client.sandboxes.events(sandbox.sandbox_id, shell.id))
    assert not sandbox.files.exists("late")


def test_json_that_is_large_or_that_javascript_cannot_read_stays_text(http):
    code = """
class Shown(str):
    _repr_mimebundle_ = lambda self, **_: {"application/json": str(self)}
    __repr__ = lambda self: "shown"
display(*map(Shown, ["[1]", "[NaN]", "[1e999]", "[" + "[]," * 400_000 + "0]"]))"""
    *results, _ = map(json.loads, http.post("/execute", json={"code": code}).text.splitlines())
    assert [each.get("json") for each in results] == [[1], None, None, None]
    assert [list(each["extra"]) for each in results] == [[]] + [["application/json"]] * 3


def test_streams_count_against_the_tenants_cap_on_both_listeners(client, sandbox):
    held = [sandbox.commands.run("sleep 600", background=True) for _ in range(8)]
    with pytest.raises(e2b.RateLimitException, match="max_streams"):
        sandbox.commands.run("true")
    with pytest.raises(Exception, match="max_streams"):
        list(client.sandboxes.read_file(sandbox.sandbox_id, "/etc/passwd"))
    for each in held:
        each.disconnect()


def test_bad_bodies_are_refused_with_their_cause(http):
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nunfinished'
    zipped = {"Content-Encoding": "gzip"}
    for path, headers, body, words in (
        ("/process.Process/Start", STREAM, b"\0\0\0\0\7{}", "whole Connect messages"),
        ("/process.Process/Start", STREAM, b"\0\0\0\0\2{}", "process: is required"),
        ("/process.Process/StreamInput", STREAM, b"\0\xff\xff\xff\xff", "Send smaller"),
        ("/process.Process/StreamInput", STREAM, b"\0\0\0\0\1{", "Invalid JSON"),
        ("/filesystem.Filesystem/Stat", {}, b'{"path": "\\u0000"}', "NUL"),
        ("/filesystem.Filesystem/Stat", {"Authorization": b"Basic \xff"}, b"{}", "must be ASCII"),
        ("/files", FORM, part, "whole multipart"),
        ("/files", FORM, b"--b\r\n" + b"x" * 2_000_000, "whole multipart"),
        ("/files?path=f", zipped, gzip.compress(b"data")[:-3], "whole gzip"),
        ("/files?path=f", zipped, b"plain", "whole gzip"),
        ("/files?path=f&signature=v1_x", {}, b"", "signed URLs"),
    ):
        assert words in http.post(path, headers=headers, content=body).text


def test_a_refused_upload_always_gets_its_reason(sandbox):
    for size in (0, 400_000) * 20:
        with pytest.raises(e2b.SandboxException, match="metadata on files"):
            sandbox.files.write("a", bytes(size), metadata={"a": "b"})


@pytest.mark.system
def test_a_sandbox_and_its_access_token_outlast_a_restart(start_daemon, monkeypatch):
    daemon = start_daemon('[e2b]\nlisten = "127.0.0.1:0"')
    url = re.search(r'e2b_url="?([^\s"]+)', daemon.log())[1]
    daemon.write("pinfold.toml", f'[e2b]\nlisten = "{url.removeprefix("http://")}"')
    for name, value in {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": daemon.token}.items():
        monkeypatch.setenv(name, value)
    sandbox = Sandbox.create(memory_mb=128)
    sandbox.run_code("x = 42")
    daemon.restart()
    eventually(lambda: daemon.log().count("e2b_url") == 2)
    assert sandbox.run_code("x").text == "42"
