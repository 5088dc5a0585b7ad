"""Pinfold on what most users have: systemd and cgroup v2. The tests share one guest, and run in order."""

import json
import os
import sys
import time
from contextlib import contextmanager
from functools import cache

import pytest

from pinfold.protocols.limits import MB
from tests.support.daemon import Daemon, Endpoint
from tests.support.guests import output, request
from tests.support.real_worker import busybox
from tests.system.guest import COMMAND_SECONDS, INSTALL, boot, free_port
from tests.system.wheels import CHECKOUT, call

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]

PYTEST = "-m pytest -q -x -p no:cacheprovider --tb=short --assert=plain -p no:hypothesispytest"
CONFIG = "/etc/pinfold/pinfold.toml"
#: These ways to fill the disk depend on neither the cgroups nor the unit, so they run only on the host.
HOST_LIMITS = ("sparse", "across", "before", "empty")
#: The worker's tests that depend on the cgroup version, or on a login's cgroups and ids. The host runs them all.
WORKER = {
    "contract": (
        "test_each_process_of_a_sandbox_has_its_own_ending[crun]",
        "test_an_exit_kills_the_others_unless_told_not_to[crun]",
        "test_a_late_process_times_out_and_its_sandbox_runs_another[crun]",
        "test_a_lease_that_runs_out_ends_the_guest[crun]",
        "test_a_destroyed_sandbox_is_gone[crun]",
        "test_a_low_weight_is_a_hundredth_of_the_usual_and_the_guest_cannot_raise_it[crun]",
        "test_only_the_kept_files_of_a_sandbox_that_ran_something_outlast_the_worker[crun]",
        "test_each_process_of_a_sandbox_has_its_own_ending[runc]",
        "test_a_destroyed_sandbox_is_gone[runc]",
        "test_a_low_weight_is_a_hundredth_of_the_usual_and_the_guest_cannot_raise_it[runc]",
    ),
    "steps": (
        "test_every_process_of_a_step_is_dead_before_the_next",
        "test_what_a_step_leaves_in_shared_memory_takes_nothing_from_the_next",
        "test_a_step_has_no_privilege_and_cannot_leave_its_cgroup_or_harm_the_init",
        "test_each_limit_ends_its_step_alone",
        "test_a_step_may_use_all_of_the_sandboxs_memory_and_write_exactly_its_limit",
        "test_a_peak_is_the_steps_own_and_leaves_out_files",
        "test_an_interactor_talks_with_its_step_which_cannot_reach_it",
    ),
    "dev": ("test_a_sandbox_outlives_its_processes_and_another_starts_from_its_layer",),
    "session": ("test_processes_come_and_go_beside_the_agent_as_its_user_and_die_with_it",),
}
MAIN_PID = "$(systemctl show -P MainPID pinfold)"
DAEMON_PID = f"$(pgrep -P {MAIN_PID} -f 'pinfold serve')"
#: It prints a line every 3 s until SIGUSR1, and then says how many.
COUNT = 'trap "echo total \\$n; exit 0" USR1; while :; do echo $((n += 1)); sleep 3; done'
#: Whatever a test does in the guest slows down what it is waiting for.
POLL_SECONDS = 3


@pytest.fixture(scope="module")
def guest():
    with boot() as running:
        running.run(INSTALL)
        yield running


@pytest.fixture(scope="module")
def hub(guest):
    """A daemon on the host. Its only NATS server and its only worker are to be in the guest."""
    server = f"127.0.0.1:{free_port()}"
    guest.forward(server, server)
    config = f'[scheduler]\nlocal_worker = false\nlease_seconds = 900\n[fleet]\nservers = ["{server}"]'
    with Daemon(config) as own:
        yield own.start()


@cache
def token(guest):
    return guest.run("sudo cat /var/lib/pinfold/admin.token")


def fetch(guest, path, body=None):
    # A request that comes while the daemon is down waits in systemd's socket, so nothing here retries.
    method = "POST" if body else "GET"
    with Endpoint(guest.url("127.0.0.1:7420"), token(guest)) as service:
        reply = service.http().request(method, f"/v1/{path}", json=body, timeout=COMMAND_SECONDS)
    assert reply.is_success, reply.text
    return reply.text


def api(guest, path, body=None):
    return json.loads(fetch(guest, path, body))


def until(look):
    deadline = time.monotonic() + COMMAND_SECONDS / 2
    while not look():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(POLL_SECONDS)


def finished(guest, run):
    until(lambda: api(guest, f"runs/{run}?wait=120")["state"] == "finished")
    return api(guest, f"runs/{run}")


def show(guest, name, unit="pinfold"):
    return guest.run(f"systemctl show -P {name} {unit}")


@contextmanager
def a_command_goes_on(guest):
    """While the daemon, and only the daemon, is replaced."""
    main, started = show(guest, "MainPID"), api(guest, "status")["started_at"]
    command = {"kind": "command", "command": ["sh", "-c", COUNT], "limits": {"timeout_seconds": 600}}
    run = api(guest, "runs", command)["id"]
    until(lambda: fetch(guest, f"runs/{run}/log"))
    yield
    assert api(guest, "status")["started_at"] != started
    assert show(guest, "MainPID") == main
    guest.run("sudo kill -USR1 $(pgrep -of '^sh -c trap')")
    assert [attempt["ending"] for attempt in finished(guest, run)["attempts"]] == ["exited"]
    *lines, _, total = fetch(guest, f"runs/{run}/log").split()
    assert lines == [str(n + 1) for n in range(int(total))]


def test_the_service_is_rootless_on_cgroup_v2_and_its_limits_hold(guest):
    status = api(guest, "status")
    assert (status["rootless"], status["cgroup_version"]) == (True, 2)
    assert guest.run(f"ps -o user= {MAIN_PID}; systemctl show -P WatchdogUSec pinfold").split() == [
        "pinfold",
        "25s",
    ]
    assert status["capacity"]["leases"] == 16
    guest.run(f"""sudo cp tests/isolation/limits.toml {CONFIG}
        # Here a daemon may take longer to start than a lease lasts.
        sudo sed -i '/^.scheduler/a lease_seconds = 900' {CONFIG}
        sudo systemctl reload pinfold""")
    until(lambda: api(guest, "status")["capacity"]["leases"] == 5)
    assert api(guest, "images/builtin:python")["state"] == "available"
    # These tests need only a client, so they run on the host's processor.
    service = {"PINFOLD_TEST_URL": guest.url("/run/pinfold/pinfold.sock"), "PINFOLD_TEST_TOKEN": token(guest)}
    limits = ["tests/isolation/test_limits.py", "-k", f"not (budget and ({' or '.join(HOST_LIMITS)}))"]
    assert " passed" in call(sys.executable, *PYTEST.split(), *limits, cwd=CHECKOUT, env=os.environ | service)
    assert guest.run("systemctl show -P NRestarts pinfold") == "0"


def test_after_kill_9_of_the_daemon_a_command_finishes_in_its_first_attempt(guest):
    with a_command_goes_on(guest):
        guest.run(f"sudo kill -9 {DAEMON_PID}")


def test_after_kill_9_of_the_main_process_systemd_restarts_all_and_the_interrupted_run_is_retried(guest):
    command = {"kind": "command", "command": ["sh", "-c", "echo up; exec sleep 601"], "retries": 1}
    run = api(guest, "runs", command)["id"]
    until(lambda: fetch(guest, f"runs/{run}/log"))
    first = guest.run("until pgrep -fx 'sleep 601'; do sleep 1; done")
    guest.run(f"sudo kill -9 {MAIN_PID}; while [ -e /proc/{first} ]; do sleep 1; done")
    until(lambda: [attempt["ending"] for attempt in api(guest, f"runs/{run}")["attempts"]] == ["lost", None])
    guest.run("until pgrep -fx 'sleep 601'; do sleep 1; done")


def test_an_instance_is_started_by_its_socket_and_takes_its_capacity_from_its_own_cgroup(guest):
    status = guest.run("""sudo touch /etc/pinfold/small.toml
        sudo systemctl set-property pinfold@small MemoryMax=1536M CPUQuota=75%
        sudo systemctl start pinfold@small.socket
        curl -fsS -o /dev/null --unix-socket /run/pinfold/small.sock http://pinfold/healthz
        token=$(sudo cat /var/lib/pinfold-small/admin.token)
        curl -sS --unix-socket /run/pinfold/small.sock -H "Authorization: Bearer $token" http://pinfold/v1/status""")
    assert json.loads(status)["capacity"] == {"leases": 16, "vcpu": 0.75, "memory_mb": 1536}


def test_an_upgrade_replaces_only_the_daemon_unless_the_unit_is_newer_than_the_service(guest):
    small = show(guest, "MainPID", "pinfold@small")
    guest.run("sudo touch /etc/systemd/system/pinfold@.service")
    with a_command_goes_on(guest):
        guest.run(INSTALL)
    assert show(guest, "MainPID", "pinfold@small") not in (small, "0")


def test_a_command_goes_on_through_the_pinfold_restart_that_starts_a_fleet(guest):
    fleet = '[fleet]\nlisten = "127.0.0.1:7422"'
    guest.run(f"echo '{fleet}' | sudo tee -a {CONFIG}")
    with a_command_goes_on(guest):
        guest.run(f"PINFOLD_TOKEN={token(guest)} pinfold restart")
    assert guest.run("ps -o user= -C nats-server") == "pinfold"


def test_a_stop_drains_and_leaves_nothing(guest):
    guest.run("sudo systemctl stop pinfold.socket pinfold")
    assert show(guest, "Result") == "success"
    assert guest.run("sudo ls /var/lib/pinfold/scratch/sandboxes; pgrep -x sleep || true") == ""
    assert guest.attempt("test -e /sys/fs/cgroup/pinfold.slice/pinfold.service").returncode == 1
    faults = f"-e {token(guest)} -e traceback -e 'daemon hangs'"
    found = guest.attempt(f"sudo journalctl -u pinfold | grep -F {faults}")
    assert found.returncode == 1, found.stdout


def assert_the_worker_runs_a_command(hub):
    client = hub.client()
    # builtin:python would take minutes to cross an emulated TLS connection.
    image = client.images.upload(busybox().archive()).image
    run = client.runs.submit(request("cat /sys/fs/cgroup/memory.max", image=image))
    until(lambda: client.runs.get(run.id).state == "finished")
    run = client.runs.get(run.id)
    assert output((run, client.runs.log(run.id).decode())) == str(1024 * MB)
    assert [attempt.worker for attempt in run.attempts] == ["west"]


def test_a_worker_installed_with_a_join_token_joins_through_the_nats_unit_and_runs_a_command(
    guest, hub, tmp_path
):
    assert hub.cli("fleet", "config", tmp_path / "fleet").returncode == 0
    (tmp_path / "west.join").write_text(hub.cli("worker", "add", "west", check=True).stdout)
    guest.receive(tmp_path)
    guest.run(f"""sudo cp -r ~/fleet/* /var/lib/pinfold.nats
        sudo systemctl enable --now pinfold-nats
        {INSTALL} --worker --join-file ~/west.join""")
    assert_the_worker_runs_a_command(hub)
    assert guest.run("ps -o user= $(systemctl show -P MainPID pinfold-worker)") == "pinfold"


def test_the_worker_joins_again_after_a_restart_of_its_unit(guest, hub):
    guest.run("sudo systemctl restart pinfold-worker")
    assert_the_worker_runs_a_command(hub)
    assert [show(guest, "NRestarts", unit) for unit in ("pinfold-worker", "pinfold-nats")] == ["0", "0"]
    found = guest.attempt("sudo journalctl -u pinfold-worker | grep -e pinfold-join- -e Traceback -e Failed")
    assert found.returncode == 1, found.stdout


def test_uninstalling_the_worker_removes_its_unit_its_state_and_its_token(guest, hub):
    guest.run("sudo scripts/install --uninstall --worker --purge")
    assert guest.attempt("pgrep -f '[/]var/lib/pinfold[.]worker'").returncode == 1
    left = "-name 'pinfold?worker*' -o -name worker.join"
    assert guest.run(f"sudo find /etc/systemd /etc/pinfold /var/lib -maxdepth 3 {left}") == ""
    until(lambda: hub.client().workers.get("west").state == "away")


def test_the_worker_keeps_its_contract_and_runs_steps_on_crun_and_runc(guest):
    tests = [f"'tests/isolation/worker/test_{file}.py::{name}'" for file in WORKER for name in WORKER[file]]
    report = guest.run(f"/opt/pinfold/bin/python {PYTEST} {' '.join(tests)}", "visitor")
    assert f"{len(tests)} passed" in report


def test_an_ordinary_user_can_serve_from_a_login(guest):
    script = """cd; : >log; export PINFOLD_URL=unix:$PWD/api
        pinfold serve --listen $PINFOLD_URL >log 2>&1 &
        until grep -q message=ready log; do kill -0 $! || { cat log; exit 1; }; sleep 3; done
        token=$(cat .local/state/pinfold/admin.token)
        curl -sS --unix-socket api -H "Authorization: Bearer $token" http://pinfold/v1/status
        kill $!; wait $!"""
    status = json.loads(guest.run(script, "visitor"))
    assert (status["rootless"], status["cgroup_version"]) == (True, 2)


def test_where_apparmor_forbids_user_namespaces_the_profile_admits_pinfold_alone(guest):
    guest.run("sudo apparmor_parser --replace tests/system/restricted.apparmor")
    restricted = "aa-exec -p restricted --"
    assert guest.attempt(f"{restricted} unshare --user true").returncode != 0
    assert "A real one ran" in guest.run(f"{restricted} env pinfold doctor")
    bare = "/opt/pinfold/bin/python -c 'from pinfold.cli import main; main()' doctor"
    refused = guest.attempt(f"{restricted} {bare}")
    assert (refused.returncode, "AppArmor forbids" in refused.stdout) == (1, True), refused.stdout


def test_an_uninstall_stops_and_removes_every_service_and_keeps_the_state(guest):
    guest.run("sudo systemctl enable pinfold@small; systemctl is-active pinfold@small; pgrep -u nats")
    guest.run("sudo scripts/install --uninstall")
    assert guest.attempt("pgrep -u pinfold,nats").returncode == 1
    assert guest.run("find /opt /usr/local/bin /etc/systemd/system /etc/apparmor.d -name 'pinfold*'") == ""
    guest.run("sudo ls /var/lib/pinfold/data /var/lib/pinfold-small/data /etc/pinfold/pinfold.toml")


def test_a_purge_deletes_the_state_the_config_and_the_account(guest):
    guest.run("sudo scripts/install --uninstall --purge")
    assert guest.run("sudo find /var/lib /etc -maxdepth 3 -name 'pinfold*'") == ""
    assert guest.attempt("grep ^pinfold: /etc/passwd /etc/group /etc/subuid /etc/subgid").returncode == 1
