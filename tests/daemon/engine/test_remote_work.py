"""Each kind of work on real workers over NATS, with no guest on the daemon's host."""

import json
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import npm
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Daemon, eventually
from tests.support.guests import output, request, running, shell
from tests.support.images import entry, pack, tar
from tests.support.nats import free_addresses
from tests.support.remote_worker import WorkerHost
from tests.support.repositories import Repository, round_of
from tests.support.sandboxes import LIMITS, Box

pytestmark = pytest.mark.system

WORKERS = {"plain": {}, "trusted": {"trusted": True, "pools": ["default", "builders"]}}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    registry = npm.Registry()
    registry.certificate = registry.serve_tls(tmp_path_factory.mktemp("tls"))
    with npm.serving(registry):
        yield registry


@pytest.fixture(scope="module")
def client(registry):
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
        for name, terms in WORKERS.items():
            hosts.enter_context(WorkerHost(client.workers.add({"name": name, **terms}).join))
        eventually(lambda: all(client.workers.get(name).state == "ready" for name in WORKERS), 120)
        client.secrets.set("key", "hush")
        yield client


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


def test_a_session_talks_through_a_remote_worker(client):
    talk = Talk(client, published(client, verified_profile(client, release_of(SCRIPTED_AGENT))))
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
