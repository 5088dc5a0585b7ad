"""Pinfold on what most users have: systemd and cgroup v2. The tests share one guest, and run in order."""

import json

import pytest

from tests.system.guest import INSTALL, boot

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

PYTEST = "/opt/pinfold/bin/python -m pytest -q -x -p no:cacheprovider --tb=short --assert=plain -p no:hypothesispytest"
LIMITS = "tests/isolation/test_limits.py"
TOKEN = "$(sudo cat /var/lib/pinfold/admin.token)"
MAIN_PID = "$(systemctl show -P MainPID pinfold)"


@pytest.fixture(scope="module")
def guest():
    with boot() as running:
        running.run(INSTALL)
        yield running


def api(guest, path, body=None):
    data = f"--json '{json.dumps(body)}'" if body else ""
    return json.loads(
        guest.run(
            f"curl -sS --fail-with-body -H \"Authorization: Bearer {TOKEN}\" {data} '127.0.0.1:7420/v1/{path}'"
        )
    )


def test_the_service_is_rootless_on_cgroup_v2_and_its_limits_hold(guest):
    status = api(guest, "status")
    assert (status["rootless"], status["cgroup_version"]) == (True, 2)
    assert guest.run(f"ps -o user= {MAIN_PID}; systemctl show -P WatchdogUSec pinfold").split() == [
        "pinfold",
        "1min",
    ]
    assert status["capacity"]["leases"] == 16
    guest.run("""sudo cp tests/isolation/limits.toml /etc/pinfold/pinfold.toml; sudo systemctl reload pinfold
        until sudo journalctl -u pinfold -o cat | grep -q message=reloaded; do sleep 1; done""")
    service = f"PINFOLD_TEST_URL=unix:/run/pinfold/pinfold.sock PINFOLD_TEST_TOKEN={TOKEN}"
    assert " passed" in guest.run(f"{service} {PYTEST} {LIMITS}")
    assert guest.run("systemctl show -P NRestarts pinfold") == "0"


def test_after_kill_9_systemd_restarts_it_and_the_interrupted_run_is_retried(guest):
    # A request that comes while the daemon is down waits in systemd's socket, so nothing here retries.
    run = api(guest, "runs", {"kind": "command", "command": ["sleep", "601"], "retries": 1})["id"]
    first = guest.run("until pgrep -fx 'sleep 601'; do sleep 1; done")
    guest.run(f"sudo kill -9 {MAIN_PID}; while [ -e /proc/{first} ]; do sleep 1; done")
    guest.run("until pgrep -fx 'sleep 601'; do sleep 1; done")
    assert [attempt["ending"] for attempt in api(guest, f"runs/{run}")["attempts"]] == ["lost", None]


def test_a_stop_drains_and_leaves_nothing(guest):
    guest.run("sudo systemctl stop pinfold.socket pinfold.service")
    assert (
        guest.run(
            "systemctl show -P Result pinfold; sudo ls /var/lib/pinfold/scratch/sandboxes; pgrep -x sleep || true"
        )
        == "success"
    )
    assert guest.attempt(f'sudo journalctl -u pinfold | grep -F -e "{TOKEN}" -e traceback').returncode == 1


def test_an_instance_is_started_by_its_socket_and_takes_its_capacity_from_its_own_cgroup(guest):
    status = guest.run("""sudo touch /etc/pinfold/small.toml
        sudo systemctl set-property pinfold@small MemoryMax=1536M CPUQuota=150%
        sudo systemctl start pinfold@small.socket
        curl -fsS -o /dev/null --unix-socket /run/pinfold/small.sock http://pinfold/healthz
        token=$(sudo cat /var/lib/pinfold-small/admin.token)
        curl -sS --unix-socket /run/pinfold/small.sock -H "Authorization: Bearer $token" http://pinfold/v1/status
        sudo systemctl stop pinfold@small.socket pinfold@small""")
    assert json.loads(status)["capacity"] == {"leases": 16, "vcpu": 1.5, "memory_mb": 1536}


def test_the_limits_hold_from_an_ordinary_users_login(guest):
    assert " passed" in guest.run(f"{PYTEST} {LIMITS}", "visitor")


def test_where_apparmor_forbids_user_namespaces_the_profile_admits_pinfold_alone(guest):
    guest.run("sudo apparmor_parser --replace tests/system/restricted.apparmor")
    restricted = "aa-exec -p restricted --"
    assert guest.attempt(f"{restricted} unshare --user true").returncode != 0
    assert "A real one ran" in guest.run(f"{restricted} env pinfold doctor")
    bare = "/opt/pinfold/bin/python -c 'from pinfold.cli import main; main()' doctor"
    refused = guest.attempt(f"{restricted} {bare}")
    assert (refused.returncode, "AppArmor forbids" in refused.stdout) == (1, True), refused.stdout
