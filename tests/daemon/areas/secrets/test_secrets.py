import base64
import hashlib
import json
import shutil
import subprocess

import pytest

from pinfold import Problem
from pinfold.cli.secret import value_of
from pinfold.daemon.services.secrets import Secrets, decrypt, encrypt
from pinfold.daemon.state import CannotStart, StateDir
from pinfold.protocols.api.secrets import MAX_SECRET_BYTES, MAX_SECRETS
from pinfold.store import tenants
from pinfold.store.secrets import Stored
from pinfold.store.store import open_store
from tests.support.daemon import LAUNCHER, Daemon

KEY, OTHER_KEY = b"k" * 32, b"o" * 32


def test_a_value_opens_only_with_its_key_tenant_and_name():
    stored = Stored("a", "b.c", encrypt(KEY, "a", "b.c", b"value"), "", "")
    assert decrypt(KEY, stored) == b"value"
    assert decrypt(OTHER_KEY, stored) is None
    for moved in ({"tenant": "x"}, {"name": "x"}, {"tenant": "ab", "name": ".c"}):
        assert decrypt(KEY, stored._replace(**moved)) is None
    assert encrypt(KEY, "a", "b.c", b"value") != stored.encrypted


async def test_work_reads_the_newest_value_or_is_told_what_to_set(tmp_path):
    async with open_store(tmp_path / "db") as store:
        secrets = Secrets(store, KEY)
        await store.write(lambda db: tenants.create(db, "a", {}))
        await store.write(lambda db: secrets.set(db, "a", "npm", b"old"))
        await store.write(lambda db: secrets.set(db, "a", "npm", b"\0\xffnew\n"))
        assert await secrets.read("a", "npm") == b"\0\xffnew\n"
        for reader, tenant, code in (
            (secrets, "b", "secret_not_found"),
            (Secrets(store, OTHER_KEY), "a", "secret_unusable"),
        ):
            with pytest.raises(Problem, match="pinfold secret set npm") as refused:
                await reader.read(tenant, "npm")
            assert refused.value.code == code


@pytest.mark.parametrize(
    ("given", "value"),
    [
        (b"token\n", b"token"),
        (b"token\n\n\n", b"token"),
        (b"token\r\n\r\n", b"token"),
        (b"two\nlines\n\n", None),
        (b" to ken \r\n", b" to ken "),
        ("pässword\r\n".encode("utf-16"), "pässword".encode()),
        ("token".encode("utf-8-sig"), b"token"),
        (b"-----BEGIN\nkey\n", None),
        (b"\xff\x01\n", None),
        (b"a\0b\0\n", None),
    ],
)
def test_one_line_of_stdin_loses_its_wrapping_and_anything_else_is_exact(given, value):
    assert value_of(given) == (value or given)


@pytest.mark.parametrize("text", ["", "not hex", "abcd"])
def test_a_damaged_key_stops_the_start_and_is_not_replaced(tmp_path, text):
    (tmp_path / "secrets.key").write_text(text)
    with pytest.raises(CannotStart, match=r"secrets\.key is damaged"):
        StateDir(tmp_path).secrets_key()
    assert (tmp_path / "secrets.key").read_text() == text


def test_secrets_are_set_listed_and_removed_by_their_tenant_alone(daemon, client):
    first = client.secrets.set("b", "one")
    again = client.secrets.set("b", b"two")
    assert (again.created_at, again.updated_at > first.updated_at) == (first.created_at, True)
    client.secrets.set("a", "x")
    page = client.secrets.list(limit=1)
    assert [s.name for s in page.items + client.secrets.list(cursor=page.next_cursor).items] == ["a", "b"]
    stranger = daemon.tenant()
    assert stranger.secrets.list().items == []
    with pytest.raises(Problem, match="no secret"):
        stranger.secrets.remove("b")
    stranger.secrets.set("b", "theirs")
    assert client.secrets.remove("b") == again
    assert [[s.name for s in c.secrets.list().items] for c in (client, stranger)] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        ("a", {"text": ""}, 422),
        ("a", {}, 422),
        ("a", {"text": "hunter2", "base64": "aA=="}, 422),
        ("a", {"base64": "hunter2!"}, 422),
        ("a", {"text": ["hunter2"]}, 422),
        ("a", {"blob": "sha256:" + "0" * 64}, 422),
        ("a", {"text": "é" * (MAX_SECRET_BYTES // 2 + 1)}, 413),
        ("a b", {"text": "hunter2"}, 422),
        ("login:docker.io", {"text": "hunter2"}, 422),
    ],
)
def test_a_bad_secret_is_refused_without_being_repeated(daemon, client, name, body, status):
    kept = client.secrets.set("a", "x" * MAX_SECRET_BYTES)
    refused = daemon.http(client.link.token).put(f"/v1/secrets/{name}", json=body)
    assert (refused.status_code, "hunter2" in refused.text) == (status, False)
    assert client.secrets.list().items == [kept]


def test_a_tenant_that_has_its_most_secrets_can_still_replace_one(client):
    for number in range(MAX_SECRETS):
        client.secrets.set(f"s{number}", "x")
    with pytest.raises(Problem, match="Remove one"):
        client.secrets.set("more", "x")
    client.secrets.set("s0", "y")
    assert len(client.secrets.list(limit=1000).items) == MAX_SECRETS


@pytest.mark.slow
def test_a_value_is_in_no_file_and_a_restore_without_the_key_names_what_to_set_again(start_daemon):
    daemon, value = start_daemon(), b"correct-horse-battery"
    assert daemon.cli("secret", "set", "npm", input=value.decode() + "\n").returncode == 0
    body = json.dumps({"text": value.decode()}).encode()
    assert (
        daemon.http()
        .put("/v1/secrets/pip", content=body, headers={"Idempotency-Key": "once-only"})
        .is_success
    )
    key = daemon.state_dir / "secrets.key"
    assert key.stat().st_mode & 0o777 == 0o600
    with Daemon(fresh=True) as copy:
        archive = copy.folder / "backup.tar"
        assert daemon.cli("backup", archive).returncode == 0
        copy.account.give(archive)
        written = archive.read_bytes() + daemon.log().encode()
        hashed = hashlib.sha256(value).hexdigest().encode()
        for trace in (value, base64.b64encode(value), hashed, b"once-only", key.read_bytes().strip()):
            assert trace not in written

        def restore(*options):
            argv = copy.account.command(LAUNCHER, "restore", archive, "--state-dir", copy.state_dir, *options)
            return subprocess.run(argv, capture_output=True, text=True, cwd="/", check=True).stdout

        assert "pinfold secret set npm" in restore()
        restored = copy.start().client(daemon.token)
        assert restored.secrets.set("pip", "new").usable
        assert [(s.name, s.usable) for s in restored.secrets.list().items] == [("npm", False), ("pip", True)]
        assert "pinfold secret set npm" in copy.cli("secret", "list").stdout
        assert copy.stop() == 0
        shutil.rmtree(copy.state_dir / "data")
        assert [s["name"] for s in json.loads(restore("--json"))["secrets_to_set"]] == ["npm", "pip"]
        shutil.rmtree(copy.state_dir / "data")
        shutil.copyfile(key, copy.state_dir / "secrets.key")
        assert json.loads(restore("--json"))["secrets_to_set"] == []
