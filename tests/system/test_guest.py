"""Pinfold on what most users have: systemd and cgroup v2. The tests share one guest, and run in order."""

import json
from contextlib import contextmanager

import pytest

from tests.support.daemon import eventually
from tests.system.guest import COMMAND_SECONDS, INSTALL, boot

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]

PYTEST = "/opt/pinfold/bin/python -m pytest -q -x -p no:cacheprovider --tb=short --assert=plain -p no:hypothesispytest"
LIMITS = "tests/isolation/test_limits.py"
TOKEN = "$(sudo cat /var/lib/pinfold/admin.token)"
WORKER = " ".join(
    f"tests/isolation/worker/test_{name}.py" for name in ("contract", "steps", "dev", "session")
)
MAIN_PID = "$(systemctl show -P MainPID pinfold)"
DAEMON_PID = f"$(pgrep -P {MAIN_PID} -f 'pinfold serve')"
#: It prints a line every 100 ms until SIGUSR1, and then says how many.
COUNT = 'trap "echo total \\$n; exit 0" USR1; while :; do echo $((n += 1)); sleep 0.1; done'


@pytest.fixture(scope="module")
def guest():
    with boot() as running:
        running.run(INSTALL)
        yield running


def fetch(guest, path, body=None):
    # A request that comes while the daemon is down waits in systemd's socket, so nothing here retries.
    data = f"--json '{json.dumps(body)}'" if body else ""
    return guest.run(
        f"curl -sS --fail-with-body -H \"Authorization: Bearer {TOKEN}\" {data} '127.0.0.1:7420/v1/{path}'"
    )


def api(guest, path, body=None):
    return json.loads(fetch(guest, path, body))


def show(guest, name, unit="pinfold"):
    return guest.run(f"systemctl show -P {name} {unit}")


@contextmanager
def a_command_goes_on(guest):
    """While the daemon, and only the daemon, is replaced."""
    main, started = show(guest, "MainPID"), api(guest, "status")["started_at"]
    command = {"kind": "command", "command": ["sh", "-c", COUNT], "limits": {"timeout_seconds": 600}}
    run = api(guest, "runs", command)["id"]
    eventually(lambda: fetch(guest, f"runs/{run}/log"), COMMAND_SECONDS)
    yield
    assert api(guest, "status")["started_at"] != started
    assert show(guest, "MainPID") == main
    guest.run("sudo kill -USR1 $(pgrep -of '^sh -c trap')")
    assert [attempt["ending"] for attempt in api(guest, f"runs/{run}?wait=120")["attempts"]] == ["exited"]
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
    guest.run("""sudo cp tests/isolation/limits.toml /etc/pinfold/pinfold.toml
        # Here a daemon may take longer to start than a lease lasts.
        sudo sed -i '/^.scheduler/a lease_seconds = 900' /etc/pinfold/pinfold.toml
        sudo systemctl reload pinfold
        until sudo journalctl -u pinfold -o cat | grep -q message=reloaded; do sleep 1; done""")
    service = f"PINFOLD_TEST_URL=unix:/run/pinfold/pinfold.sock PINFOLD_TEST_TOKEN={TOKEN}"
    assert " passed" in guest.run(f"{service} {PYTEST} {LIMITS}")
    assert guest.run("systemctl show -P NRestarts pinfold") == "0"


def test_after_kill_9_of_the_daemon_a_command_finishes_in_its_first_attempt(guest):
    with a_command_goes_on(guest):
        guest.run(f"sudo kill -9 {DAEMON_PID}")


def test_a_command_goes_on_through_pinfold_restart(guest):
    with a_command_goes_on(guest):
        guest.run(f"PINFOLD_TOKEN={TOKEN} pinfold restart")


def test_after_kill_9_of_the_main_process_systemd_restarts_all_and_the_interrupted_run_is_retried(guest):
    run = api(guest, "runs", {"kind": "command", "command": ["sleep", "601"], "retries": 1})["id"]
    first = guest.run("until pgrep -fx 'sleep 601'; do sleep 1; done")
    guest.run(f"sudo kill -9 {MAIN_PID}; while [ -e /proc/{first} ]; do sleep 1; done")
    guest.run("until pgrep -fx 'sleep 601'; do sleep 1; done")
    assert [attempt["ending"] for attempt in api(guest, f"runs/{run}")["attempts"]] == ["lost", None]


def test_an_instance_is_started_by_its_socket_and_takes_its_capacity_from_its_own_cgroup(guest):
    status = guest.run("""sudo touch /etc/pinfold/small.toml
        sudo systemctl set-property pinfold@small MemoryMax=1536M CPUQuota=150%
        sudo systemctl start pinfold@small.socket
        curl -fsS -o /dev/null --unix-socket /run/pinfold/small.sock http://pinfold/healthz
        token=$(sudo cat /var/lib/pinfold-small/admin.token)
        curl -sS --unix-socket /run/pinfold/small.sock -H "Authorization: Bearer $token" http://pinfold/v1/status""")
    assert json.loads(status)["capacity"] == {"leases": 16, "vcpu": 1.5, "memory_mb": 1536}


def test_an_upgrade_replaces_only_the_daemon_unless_the_unit_is_newer_than_the_service(guest):
    small = show(guest, "MainPID", "pinfold@small")
    guest.run("sudo touch /etc/systemd/system/pinfold@.service")
    with a_command_goes_on(guest):
        guest.run(INSTALL)
    assert show(guest, "MainPID", "pinfold@small") not in (small, "0")


def test_a_stop_drains_and_leaves_nothing(guest):
    guest.run("sudo systemctl stop pinfold.socket pinfold pinfold@small.socket pinfold@small")
    assert show(guest, "Result") == "success"
    assert guest.run("sudo ls /var/lib/pinfold/scratch/sandboxes; pgrep -x sleep || true") == ""
    assert guest.attempt("pgrep -u pinfold").returncode == 1
    faults = f'-e "{TOKEN}" -e traceback -e "daemon hangs"'
    assert guest.attempt(f"sudo journalctl -u pinfold | grep -F {faults}").returncode == 1


def test_the_worker_keeps_its_contract_and_runs_steps_on_crun_and_runc(guest):
    assert " passed" in guest.run(f"{PYTEST} {WORKER} -k 'not [fake and not [nats'", "visitor")


def test_an_ordinary_user_can_serve_from_a_login(guest):
    script = """cd; : >log; export PINFOLD_URL=unix:$PWD/api
        pinfold serve --listen $PINFOLD_URL >log 2>&1 &
        until grep -q message=ready log; do kill -0 $! || { cat log; exit 1; }; sleep 1; done
        PINFOLD_TOKEN=$(cat .local/state/pinfold/admin.token) pinfold status --json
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
    guest.run("sudo systemctl start pinfold && sudo systemctl enable pinfold@small")
    guest.run("sudo scripts/install --uninstall")
    assert guest.attempt("pgrep -u pinfold").returncode == 1
    assert guest.run("find /opt /usr/local/bin /etc/systemd/system /etc/apparmor.d -name 'pinfold*'") == ""
    guest.run("sudo ls /var/lib/pinfold/data /var/lib/pinfold-small/data /etc/pinfold/pinfold.toml")


def test_a_purge_deletes_the_state_the_config_and_the_account(guest):
    guest.run("sudo scripts/install --uninstall --purge")
    assert guest.run("sudo find /var/lib /etc -maxdepth 3 -name 'pinfold*'") == ""
    assert guest.attempt("grep ^pinfold: /etc/passwd /etc/group /etc/subuid /etc/subgid").returncode == 1
