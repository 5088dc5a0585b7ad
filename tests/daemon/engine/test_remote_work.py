"""Each kind of work on real workers over NATS, with no guest on the daemon's host."""

import json
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import npm
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import WORKER_ACCOUNTS, Daemon, eventually
from tests.support.guests import output, request, running, shell
from tests.support.images import entry, pack, tar
from tests.support.nats import free_addresses
from tests.support.providers import Provider
from tests.support.remote_worker import WorkerHost
from tests.support.repositories import Repository, round_of
from tests.support.sandboxes import LIMITS, Box, refusal

pytestmark = pytest.mark.system

WORKERS = {"plain": {}, "trusted": {"trusted": True, "pools": ["default", "builders"]}}
CALL_MODEL = """
import urllib.request
body = json.dumps({'model': 'any', 'messages': [{'role': 'user', 'content': 'hi'}]}).encode()
headers = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}
call = urllib.request.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, headers)
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    registry = npm.Registry()
    registry.certificate = registry.serve_tls(tmp_path_factory.mktemp("tls"))
    with npm.serving(registry):
        yield registry


@pytest.fixture(scope="module")
def fleet(registry):
    with ExitStack() as hosts, Daemon() as daemon:
        config = f"""
            [fleet]
            listen = "{free_addresses(1)[0]}"
            [scheduler]
            local_worker = false
            [pools.builders]
            kinds = ["build"]
            [gate]
            registry = "{registry.url}"
            ca_file = "{daemon.write("ca.pem", registry.certificate.read_bytes())}"
        """
        daemon.write("pinfold.toml", config)
        client = daemon.start().client()
        daemon.hosts = {
            name: hosts.enter_context(
                WorkerHost(client.workers.add({"name": name, **terms}).join, account=account)
            )
            for (name, terms), account in zip(WORKERS.items(), WORKER_ACCOUNTS, strict=False)
        }
        eventually(lambda: all(client.workers.get(name).state == "ready" for name in WORKERS), 120)
        client.secrets.set("key", "hush")
        yield daemon


@pytest.fixture(scope="module")
def client(fleet):
    return fleet.client()


@pytest.fixture(scope="module")
def profile(client):
    return verified_profile(client, release_of(SCRIPTED_AGENT))


@contextmanager
def reconfigured(fleet, section, lines):
    before = fleet.config.read_text()
    assert fleet.reload(
        before.replace(section, f"{section}\n{lines}")
        if section in before
        else f"{before}\n{section}\n{lines}"
    )
    try:
        yield
    finally:
        assert fleet.reload(before)


@contextmanager
def without(client, name):
    client.workers.drain(name)
    try:
        yield
    finally:
        client.workers.undrain(name)


def worker_of(client, run_id):
    return client.runs.get(run_id).attempts[-1].worker


def test_a_builtin_checker_reaches_the_worker_that_its_receipt_names(client):
    body = {
        "kind": "check",
        "implementation": "tfp-builtin/json-schema-check:1",
        "artifacts": [{"role": "document", "filename": "a", "text": "1"}],
        "reference": [{"key": "document_schema", "filename": "r", "text": json.dumps({"type": "integer"})}],
    }
    with without(client, "trusted"):
        run = client.runs.submit(body, wait=200)
    assert run.verdict.result == "verified", run
    assert client.verifications.run_receipt(run.id).payload["worker"] == "plain"


def test_a_build_stays_pending_until_its_pool_has_a_worker_and_its_image_runs_on_another(client):
    client.images.upload(pack({}, base="builtin:sh").archive(), name="base")
    dockerfile = b"FROM localhost/base\nRUN --mount=type=secret,id=key wc -c < /run/secrets/key > /length\n"
    folder = client.blobs.upload(tar(entry("Dockerfile", dockerfile))).blob
    with without(client, "trusted"):
        build = client.builds.submit({"folder": folder, "secrets": {"key": "key"}})
        wait = eventually(lambda: (w := client.builds.get(build.id).waiting_for) and w.code != "image" and w)
        assert (client.builds.get(build.id).state, wait.code) == ("pending", "no_worker")
    build = client.builds.get(build.id, wait=280)
    assert build.state == "succeeded", build
    with without(client, "trusted"):
        assert output(shell(client, "cat /length", image=build.image)) == "4"


def test_a_sandbox_with_a_secret_waits_for_a_trusted_worker(client):
    with without(client, "trusted"):
        made = client.sandboxes.create({"limits": LIMITS, "secrets": {"KEY": "key"}})
        eventually(lambda: client.sandboxes.get(made.id).waiting_for.code == "trusted_worker")
    assert worker_of(client, client.sandboxes.get(made.id, wait=120).run) == "trusted"
    assert client.sandboxes.exec(made.id, {"command": ["printenv", "KEY"]}).stdout.text == "hush\n"
    client.sandboxes.remove(made.id)


def test_a_drained_workers_idle_sandbox_moves_with_its_files_and_its_runs_go_on(client):
    with without(client, "trusted"):
        box, run = Box(client), running(client)
        box.sh("echo kept > /mark")
    first = box.get().run
    with without(client, "plain"):
        eventually(lambda: (now := box.get()).run != first and now.state == "running", 120)
        assert (worker_of(client, box.get().run), box.sh("cat /mark")) == ("trusted", "kept")
        assert (client.runs.get(run.id).state, worker_of(client, run.id)) == ("running", "plain")
        assert sorted(lease.worker for lease in client.host.leases().items) == ["plain", "trusted"]
    client.runs.cancel(run.id)
    box.remove()


def test_a_terminal_and_a_port_work_on_a_remote_worker(client):
    box = Box(client)
    server = """import os, socket
listener = socket.create_server(("127.0.0.1", 8000)); print(input(), *os.get_terminal_size())
peer = listener.accept()[0]; peer.sendall(peer.makefile("rb").read()[::-1])"""
    process = box.start({"command": ["python3", "-c", server], "terminal": {"columns": 100, "rows": 30}}).id
    box.resize(process, 50, 20)
    box.input(process, b"size\n")
    events, seen = box.events(process), ""
    while "size 50 20" not in seen:
        seen += next(events).data["text"]
    connection, data = box.connect(8000).id, bytes(range(256)) * 4000
    box.send(connection, data, close=True)
    assert b"".join(box.receive(connection)) == data[::-1]
    box.remove()


def test_a_remote_session_reaches_its_model_and_the_key_stays_with_the_daemon(fleet, client, profile):
    with Provider() as provider:
        route = f"""
            dialects = ["openai-chat"]
            base_url = "{provider.base_url}"
            model = "admitted"
            api_key_file = "{fleet.write("key", "sk-of-the-provider")}"
        """
        with reconfigured(fleet, "[models.primary]", route):
            talk = Talk(client, published(client, profile, model="primary"))
            assert talk.value("urllib.request.urlopen(call).status", CALL_MODEL) == 200
            assert "sk-of-the-provider" not in talk.value("str(os.environ)")
            talk.close()
    assert [each.headers["authorization"] for each in provider.requests] == ["Bearer sk-of-the-provider"]


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_worker_that_is_down_for_more_than_a_lease_brings_back_its_files(fleet, client, profile, end):
    host = fleet.hosts["plain"]
    with without(client, "trusted"):
        box, talk = Box(client), Talk(client, published(client, profile))
    box.sh("echo kept > /mark")
    talk.turn("open('work', 'w').write('done')")
    try:
        with reconfigured(fleet, "[scheduler]", "lease_seconds = 8"):
            box.sh("true")  # This gives the worker time to have its leases renewed at that length.
            getattr(host, end)()
            eventually(lambda: client.workers.get("plain").used.leases == 0, 120)
        views = [box.get(), client.sessions.get(talk.id)]
        assert [(view.state, view.waiting_for.code) for view in views] == [
            ("queued", "worker_files"),
            ("closing", "worker_files"),
        ]
        assert "wait for their files on it: 2." in client.workers.get("plain").trouble
        assert refusal(box.resume) == (409, "sandbox_not_ready")
    finally:
        host.start()
    assert box.sh("cat /mark") == "kept"
    assert client.sessions.get(talk.id, wait=60).end.reason == "lost"
    resumed = Talk(client, resume=talk.id)
    assert resumed.value("open('work').read()") == "done"
    resumed.close()
    box.remove()


def test_a_session_talks_through_a_remote_worker(client, profile):
    talk = Talk(client, published(client, profile))
    talk.turn("open('work', 'w').write('done')")
    talk.close()
    run = client.runs.get(talk.id, wait=60)
    assert (run.attempts[0].worker in WORKERS, bool(run.evidence)) == (True, True)


def test_a_round_that_spills_to_another_worker_has_its_dependencies_installed_there(
    client, registry, tmp_path
):
    def gate():
        made = repository.submit(client, base)
        assert made.outcome.result == "pass", made
        runs = reversed(client.runs.list(job=made.id).items)
        return [(run.step.split()[0], run.attempts[-1].worker, run.outcome.ending) for run in runs]

    record = registry.publish("library", {"index.js": "module.exports = 7"})
    manifest = {"name": "entry", "dependencies": {"library": "1.0.0"}}
    lockfile = {"lockfileVersion": 3, "packages": {"": manifest, "node_modules/library": record}}
    check = round_of(
        """report({ works: cp.execFileSync("node", ["-p", "require('library')"]) == "7\\n" });"""
    )
    repository = Repository(tmp_path / "repository")
    base = repository.commit(check | {"package.json": manifest, "package-lock.json": lockfile})
    with without(client, "trusted"):
        assert gate()[1:] == [("install", "plain", "exited"), ("round", "plain", "exited")]
    assert gate() == [("round", "plain", "exited")]

    with without(client, "trusted"):
        vcpu = client.workers.get("plain").contact.vcpu
        limits = {"exact": True, "vcpu": vcpu / 16, "memory_mb": 16, "disk_mb": 16}
        fillers = [client.runs.submit(request("sleep 600", limits=limits)) for _ in range(16)]
        eventually(lambda: client.workers.get("plain").used.leases == 16)
    assert gate() == [
        ("round", "trusted", "failed_to_start"),
        ("install", "trusted", "exited"),
        ("round", "trusted", "exited"),
    ]
    for run in fillers:
        client.runs.cancel(run.id)
