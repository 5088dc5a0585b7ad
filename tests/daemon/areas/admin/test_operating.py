"""Config, TLS, metrics, backup and retention."""

import os
import re
import socket
import sqlite3
import subprocess
import tarfile
import tomllib
from contextlib import closing
from pathlib import Path
from select import select

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from pinfold import Problem
from pinfold.daemon.config import BadConfig, Config, load
from tests.support.daemon import LAUNCHER, Daemon, Offline, eventually
from tests.support.guests import output, request, running, shell

EXAMPLE = Path(__file__).parents[4] / "etc/pinfold/pinfold.toml"
CHECKER = 'open("/output/result.json", "w").write(\'{"result": "verified"}\')'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("[scheduler]\nmax_lease = 4", "scheduler.max_lease: is not a known key"),
        ('[scheduler]\nmax_leases = "4"', "scheduler.max_leases"),
        ("[shapes.small]\nvcpu = 1", "shapes.small.memory_mb: is required"),
        ("[scheduler]\n\nmax_leases =", "line 3"),
        ("[scheduler]\nlease_seconds = 1e12", "scheduler.lease_seconds"),
    ],
)
def test_a_mistake_in_the_config_stops_the_start_and_is_named(tmp_path, config, named):
    (tmp_path / "c.toml").write_text(config)
    command = [
        LAUNCHER,
        "serve",
        "--config",
        tmp_path / "c.toml",
        "--state-dir",
        tmp_path / "s",
        f"--listen=unix:{tmp_path}/api",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, named in done.stderr, (tmp_path / "s").exists()) == (2, True, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read_the_same(tmp_path, encoding):
    (tmp_path / "c.toml").write_bytes("# é\r\n[scheduler]\r\nmax_leases = 3\r\n".encode(encoding))
    assert load(tmp_path / "c.toml").scheduler.max_leases == 3


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (
            "max_leases = 1,000\n",
            "Expected newline or end of document after a statement (at line 2, column 15)",
        ),
        ("max_leases =", "Invalid value (at line 2, the last)"),
    ],
)
def test_a_config_that_is_not_toml_is_refused_with_the_cause_and_the_place(tmp_path, line, said):
    (tmp_path / "c.toml").write_text(f"[scheduler]\n{line}")
    with pytest.raises(BadConfig, match=re.escape(said)):
        load(tmp_path / "c.toml")


def test_a_config_in_another_encoding_is_refused_with_the_line(tmp_path):
    (tmp_path / "c.toml").write_bytes("\n# é".encode("cp1252"))
    with pytest.raises(BadConfig, match="line 2"):
        load(tmp_path / "c.toml")


@pytest.mark.slow
def test_the_example_config_boots_and_runs_a_default_check(start_daemon):
    client = start_daemon(EXAMPLE.read_text(), fresh=True).client()
    assert client.runs.submit({"kind": "check", "script": CHECKER}, wait=60).verdict.result == "verified"


def test_the_example_config_shows_every_setting_and_is_valid_with_all_of_them_on(tmp_path):
    (tmp_path / "c.toml").write_text(text := re.sub(r"^#(?=\S)", "", EXAMPLE.read_text(), flags=re.M))
    assert set(tomllib.loads(text)) == set(Config.model_fields)
    for section, settings in load(tmp_path / "c.toml"):
        if isinstance(settings, BaseModel):
            assert set(type(settings).model_fields) == settings.model_fields_set, section


def test_sighup_reloads_limits_and_keeps_the_old_config_if_the_new_one_is_bad(start_daemon):
    daemon = start_daemon("[scheduler]\nmax_leases = 1")
    client = daemon.client()
    running(client)
    waiting = client.runs.submit(request("true"))
    assert not daemon.reload("[scheduler]\nmax_lease = 2")
    assert (client.host.status().capacity.leases, client.runs.get(waiting.id).state) == (1, "queued")
    assert daemon.reload("[scheduler]\nmax_leases = 2")
    assert client.runs.get(waiting.id, wait=60).state == "finished"


@pytest.mark.slow
def test_a_listener_off_loopback_needs_tls_and_then_speaks_it():
    with Offline() as daemon:
        daemon.listen.append(f"{daemon.ADDRESS}:7420")
        refused = subprocess.run(daemon.command(), capture_output=True, text=True, cwd="/")
        assert (refused.returncode, "server.tls_certificate" in refused.stderr) == (2, True)
        pem = daemon.folder / "tls.pem"
        names = ["-subj", "/CN=pinfold", "-addext", f"subjectAltName=IP:{daemon.ADDRESS}"]
        made = subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", "-", *names],
            capture_output=True,
            check=True,
        )
        daemon.write(pem.name, made.stdout)
        daemon.write("pinfold.toml", f'[server]\ntls_certificate = "{pem}"\ntls_key = "{pem}"')
        daemon.start()

        def run(scheme, **env):
            inside = daemon.beside(LAUNCHER, "run", "builtin:python", "echo", "hi")
            env = daemon.environment() | {"PINFOLD_URL": f"{scheme}://{daemon.ADDRESS}:7420"} | env
            return subprocess.run(inside, capture_output=True, text=True, env=env)

        assert run("https", SSL_CERT_FILE=str(pem)).stdout == "hi\n"
        assert "certificate" in run("https").stderr
        assert run("http").returncode == 2


def test_metrics_count_runs_and_leases(daemon, client):
    name = client.tokens.identity().tenant.name
    shell(client, "true")
    running(client)
    families = text_string_to_metric_families(daemon.client().host.metrics().decode())
    own = {s.name: s.value for family in families for s in family.samples if s.labels.get("tenant") == name}
    assert (own["pinfold_runs_total"], own["pinfold_tenant_leases"], own["pinfold_queued"]) == (1, 1, 0)


@pytest.mark.slow
def test_a_backup_of_a_busy_daemon_restores_with_its_tokens_runs_blobs_and_key(start_daemon):
    daemon, large = start_daemon(), os.urandom(300_000)
    client = daemon.tenant()
    blob, (finished, _), busy = client.blobs.upload(large).blob, shell(client, "echo kept"), running(client)
    with Daemon(fresh=True) as copy:
        archive = copy.folder / "backup.tar"
        assert daemon.cli("backup", archive).returncode == 0
        assert archive.stat().st_mode & 0o777 == 0o600
        copy.account.give(archive)

        def restore(file):
            argv = copy.account.command(LAUNCHER, "restore", file, "--state-dir", copy.state_dir)
            return subprocess.run(argv, capture_output=True, text=True, cwd="/")

        with tarfile.open(archive) as tar:
            last = tar.getmembers()[-1]
        for size in (0, last.offset, last.offset_data + 5000):
            assert (
                "not a whole Pinfold backup"
                in restore(copy.write("cut.tar", archive.read_bytes()[:size])).stderr
            )
        assert restore(archive).returncode == 0
        assert "is not empty" in restore(archive).stderr
        restored = copy.start().client(client.link.token)
        assert (restored.runs.get(finished.id), restored.runs.log(finished.id)) == (finished, b"kept\n")
        assert restored.runs.get(busy.id, wait=60).outcome.ending == "lost"
        assert output(shell(restored, "wc -c", stdin={"blob": blob})) == str(len(large))
        assert restored.host.signing_key() == client.host.signing_key()
    eventually(lambda: not list(daemon.state_dir.glob("data/.backup-*")))


@pytest.mark.slow
def test_a_backup_that_is_given_up_leaves_no_snapshot(start_daemon):
    daemon = start_daemon()
    head = f"POST /v1/backup HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {daemon.token}\r\n\r\n"
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(daemon.url.removeprefix("unix:"))
        caller.sendall(head.encode())
        while not list(daemon.state_dir.glob("data/.backup-*")) and not select([caller], [], [], 0)[0]:
            pass
    eventually(lambda: not list(daemon.state_dir.glob("data/.backup-*")), 20)


@pytest.mark.slow
def test_retention_deletes_old_runs_and_their_blobs_but_nothing_that_live_work_needs(start_daemon):
    daemon = start_daemon(
        f"[retention]\ndays = {1 / 86400}\nsweep_seconds = 0.1\n[scheduler]\nmax_leases = 1"
    )
    client, data = daemon.client(), daemon.state_dir / "data"
    old = client.idempotent("k").runs.submit(request("echo old", stdin={"text": "o" * 100_000}), wait=60)
    holder = running(client)
    queued = client.runs.submit(request("wc -c", stdin={"blob": client.blobs.upload(b"q" * 100_000).blob}))

    def files():
        """Each is also made older than its grace period."""
        found = list(data.glob("blobs/" + "?" * 64))
        subprocess.run(["touch", "--no-create", "--date=2 hours ago", data / "none", *found], check=True)
        return len(found)

    eventually(lambda: files() == 1)
    with pytest.raises(Problem, match="no run"):
        client.runs.get(old.id)
    client.runs.cancel(holder.id)
    assert [e.data["text"] for e in client.runs.events(queued.id) if e.type == "output"] == ["100000\n"]
    eventually(lambda: not client.runs.list().items and not files())
    assert client.tokens.identity().tenant.usage.stored_bytes == 0
    with closing(sqlite3.connect(f"file:{data}/pinfold.db?mode=ro", uri=True)) as db:
        tables = ("events", "attempts", "blobs", "blob_refs", "idempotency")
        assert [table for table in tables if db.execute(f"SELECT 1 FROM {table}").fetchone()] == []


@pytest.mark.slow
def test_a_daemon_that_never_lives_long_still_deletes_old_runs(start_daemon):
    daemon = start_daemon("[retention]\ndays = 1e-9")
    shell(daemon.client(), "true")
    daemon.kill()
    client = daemon.start().client()
    eventually(lambda: not client.runs.list().items, 20)


@pytest.mark.slow
def test_reset_empties_what_subordinate_ids_own_and_the_daemon_then_works_as_before(start_daemon):
    daemon = start_daemon()
    run, _ = shell(daemon.client(), "true")
    reset = daemon.account.command(LAUNCHER, "reset", "--state-dir", daemon.state_dir)
    assert subprocess.run(reset, capture_output=True, cwd="/").returncode == 2
    daemon.kill()
    assert subprocess.run(reset, capture_output=True, cwd="/").returncode == 0
    assert {path.name for path in daemon.state_dir.glob("[cs]*/*")} <= {".pinfold"}
    assert shell(daemon.start().client(), "true")[0].runtime_digest == run.runtime_digest
