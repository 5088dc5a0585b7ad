"""Enrolling and operating real workers, through a real daemon and its own NATS server."""

import json
import shutil
import subprocess
from contextlib import closing

import pytest
import trio

from pinfold.protocols.fleet.join import JoinToken
from pinfold.protocols.problems import Problem
from pinfold.protocols.proxies import Proxy, parse_proxy
from pinfold.protocols.version import VERSION
from pinfold.protocols.worker import wire
from tests.support.daemon import LAUNCHER, Account, Daemon, eventually
from tests.support.guests import output, request, running, shell
from tests.support.nats import Node, free_addresses
from tests.support.remote_worker import WorkerHost
from tests.support.scripted_worker import scripted_worker

pytestmark = pytest.mark.slow

OWN, OTHER = free_addresses(2)
ONLY_WORKERS = '[scheduler]\nlocal_worker = false\n[pools.builders]\nkinds = ["build"]\n'
CONFIG = f'{ONLY_WORKERS}[fleet]\nlisten = "{OWN}"\n'


@pytest.fixture(scope="module")
def fleet():
    with Daemon(CONFIG) as own:
        yield own.start()


@pytest.fixture
def operator(fleet):
    return fleet.client()


def becomes(client, name, state):
    return eventually(lambda: (worker := client.workers.get(name)).state == state and worker)


@pytest.fixture(scope="module")
def west(fleet):
    added = fleet.cli("worker", "add", "west")
    assert added.returncode == 0, added.stderr
    with WorkerHost(added.stdout) as host:
        becomes(fleet.client(), "west", "ready")
        yield host


def refusal(call, *arguments):
    with pytest.raises(Problem) as caught:
        call(*arguments)
    return caught.value


def test_a_worker_that_has_joined_runs_work_and_is_shown_with_its_use(fleet, operator, west):
    run = running(operator)
    [worker] = operator.host.status().workers
    assert (worker.name, worker.used.leases, worker.contact.version) == ("west", 1, VERSION)
    assert worker.contact.memory_mb >= worker.used.memory_mb > 0
    metrics = operator.host.metrics().decode()
    assert 'pinfold_worker_state{state="ready",worker="west"} 1.0' in metrics
    assert 'pinfold_worker_used{resource="leases",worker="west"} 1.0' in metrics
    assert 'pinfold_worker_last_contact_timestamp_seconds{worker="west"}' in metrics
    assert fleet.tenant().host.status().workers == []
    operator.runs.cancel(run.id)


def test_doctor_shows_the_server_and_each_worker(fleet, operator, west):
    operator.workers.add({"name": "absent"})
    options = ("--json", "--config", fleet.config, "--state-dir", fleet.state_dir)
    with closing(Account()) as account:
        command = account.command(LAUNCHER, "doctor", *options)
        done = subprocess.run(command, capture_output=True, text=True, cwd="/", env=fleet.environment())
    operator.workers.remove("absent")
    found = {finding["topic"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert [found[topic]["status"] for topic in ("nats-server", "fleet", "worker west")] == ["ok"] * 3
    assert f"Pinfold {VERSION}" in found["worker west"]["detail"]
    assert OWN in found["worker absent"]["fix"]
    assert done.returncode == 0


def test_a_join_token_is_shown_once_and_stored_nowhere(fleet, operator):
    first, again = (
        operator.idempotent("k").workers.add({"name": "once", "pools": ["builders"]}) for _ in "12"
    )
    assert (first.state, first.contact, again.join) == ("away", None, None)
    files = [
        *fleet.state_dir.glob("data/pinfold.db*"),
        *fleet.state_dir.glob("nats/accounts/*"),
        fleet.folder / "log",
    ]
    for secret in (first.join[-100:], JoinToken.decode(first.join).seed):
        assert not [path for path in files if secret.encode() in path.read_bytes()]
    operator.workers.remove("once")


@pytest.mark.parametrize(
    ("asked", "status", "said"),
    [
        ({"name": "west"}, 409, "remove it and add it again"),
        ({"name": "local"}, 422, "the daemon's own host"),
        ({"name": "a b"}, 422, "name"),
        ({"name": "a", "pools": []}, 422, "pools"),
        ({"name": "a", "pools": ["builder"]}, 422, "no pool 'builder', only builders, default"),
    ],
)
def test_a_worker_that_cannot_be_added_is_refused_with_the_fix(operator, west, asked, status, said):
    problem = refusal(operator.workers.add, asked)
    assert problem.status == status
    assert said in problem.detail


@pytest.mark.parametrize("trusted", [False, True])
async def test_only_a_trusted_worker_gets_the_proxys_login_at_first_and_after_a_reload(
    fleet, operator, trusted
):
    async def configured(port):
        url = f"http://me:hush@127.0.0.1:{port}"
        assert await trio.to_thread.run_sync(fleet.reload, f'{CONFIG}[network]\nproxy = "{url}"')
        return parse_proxy(url) if trusted else Proxy("127.0.0.1", port)

    async def given():
        call = await worker.next_call("configure")
        worker.reply(call.id, None)
        return wire.METHODS[wire.interface_of(())]["configure"].arguments.decode(call.arguments)[0].proxy

    wanted = await configured(1)
    join = operator.workers.add({"name": "curious", "pools": ["builders"], "trusted": trusted}).join
    try:
        async with scripted_worker(JoinToken.decode(join)) as worker:
            del worker.answers["configure"]
            assert await given() == wanted
            await worker.called("logs")
            assert await configured(2) == await given()
    finally:
        operator.workers.remove("curious")
        assert fleet.reload(CONFIG)


def test_a_daemon_with_no_fleet_has_no_workers_and_says_how_to_get_some(daemon):
    assert daemon.client().workers.list().items == []
    assert "[fleet]" in refusal(daemon.client().workers.add, {"name": "a"}).detail
    assert not (daemon.state_dir / "data/fleet.key").exists()


def test_a_drain_outlasts_a_restart_and_holds_new_work_until_it_is_ended(fleet, operator, west):
    run = running(operator)
    assert operator.workers.drain("west").state == "draining"
    fleet.restart()
    waiting = operator.runs.submit(request("true"))
    eventually(lambda: operator.workers.get("west").contact.at > operator.host.status().started_at)
    assert operator.workers.get("west").state == "draining"
    assert (operator.runs.get(run.id).state, operator.runs.get(waiting.id).state) == ("running", "queued")
    operator.runs.cancel(run.id)
    drained = fleet.cli("worker", "drain", "west", "--wait", "--json")
    assert json.loads(drained.stdout)["used"]["leases"] == 0
    operator.workers.undrain("west")
    assert operator.runs.get(waiting.id, wait=120).attempts[0].worker == "west"


def test_a_token_still_works_after_a_restore_from_a_backup(fleet, west):
    backup = fleet.write("backup.tar", b"".join(fleet.client().host.backup()))
    assert fleet.stop() == 0
    for folder in ("data", "nats"):
        shutil.rmtree(fleet.state_dir / folder)
    restore = fleet.account.command(LAUNCHER, "restore", backup, "--state-dir", fleet.state_dir)
    subprocess.run(restore, check=True, cwd="/")
    assert output(shell(fleet.start().client(), "echo back")) == "back"


def test_a_removed_worker_loses_its_run_and_exits_and_its_name_is_free(fleet, operator, west):
    becomes(operator, "west", "ready")
    run = running(operator)
    operator.workers.remove("west")
    assert operator.runs.get(run.id, wait=60).outcome.ending == "lost"
    assert west.process.wait(60) == 2
    assert refusal(operator.workers.get, "west").status == 404
    operator.workers.add({"name": "west"})
    assert west.start().process.wait(60) == 2, "the old token works for the new worker"
    operator.workers.remove("west")


def test_a_worker_that_is_added_while_the_operators_server_is_down_joins_once_it_is_up(fleet, tmp_path):
    fleet.write("pinfold.toml", f'{ONLY_WORKERS}[fleet]\nservers = ["{OTHER}"]')
    fleet.restart()
    added = fleet.cli("worker", "add", "east", "--pool", "builders", "--json")
    assert "No NATS server answers" in added.stderr
    [written] = json.loads(fleet.cli("fleet", "config", tmp_path, "--json").stdout)["items"]
    node = Node(written["folder"])
    try:
        node.start()
        with WorkerHost(json.loads(added.stdout)["join"]):
            assert becomes(fleet.client(), "east", "ready").pools == ["builders"]
    finally:
        node.kill()
