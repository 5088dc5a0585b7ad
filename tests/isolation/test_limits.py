"""Each limit is proved by hitting it.

The systemd guest runs these again against its service, which PINFOLD_TEST_URL then names.
"""

import os
from pathlib import Path

import pytest

from pinfold.protocols.limits import MB
from tests.support.daemon import Daemon, Endpoint
from tests.support.guests import output, python, running, shell

SMALL = {"vcpu": 1, "memory_mb": 32, "disk_mb": 64}


@pytest.fixture(scope="module")
def daemon():
    if url := os.environ.get("PINFOLD_TEST_URL"):
        with Endpoint(url, os.environ["PINFOLD_TEST_TOKEN"]) as service:
            yield service
    else:
        with Daemon(Path(__file__).with_name("limits.toml").read_text()) as own:
            yield own.start()


def small(client, script):
    run, log = shell(client, script, limits=SMALL)
    assert run.shape == "small"
    return run, log


def write(path, megabytes):
    return f"dd if=/dev/zero of={path} bs=1M count={megabytes} oflag=dsync status=none"


def test_a_guest_that_wants_more_memory_than_its_shape_is_killed_and_the_next_reports_its_own_peak(client):
    hungry, tiny = (
        small(client, s)[0].outcome for s in ("dd if=/dev/zero of=/dev/null bs=48M count=1", "true")
    )
    assert hungry.ending == "out_of_memory"
    assert 0 < tiny.usage.peak_memory_bytes < 16 * MB < hungry.usage.peak_memory_bytes < 33 * MB


def test_exit_137_and_a_sigkill_are_not_taken_for_a_lack_of_memory(client):
    exited, killed = (small(client, script)[0].outcome for script in ("exit 137", "kill -9 $$"))
    assert (exited.ending, exited.exit_code) == ("exited", 137)
    assert (killed.ending, killed.signal) == ("signaled", 9)


def test_a_busy_guest_gets_only_its_share_of_cpu_and_is_stopped_at_its_time_limit(client):
    spin = "while :; do :; done"
    run, _ = shell(client, f"({spin}) & {spin}", limits={"vcpu": 0.25, "timeout_seconds": 2})
    usage = run.outcome.usage
    assert run.outcome.ending == "timeout"
    assert usage.wall_ms >= 2000
    assert 0 < usage.cpu_ms < 0.35 * usage.wall_ms


def test_a_guest_cannot_have_more_processes_than_its_shape_allows(client):
    _, log = small(client, "for n in $(seq 99); do sleep 600 & echo $n; done")
    # The init and the shell are the other two.
    assert [line for line in log.splitlines() if line.isdigit()][-1] == "30"


def test_a_guest_sees_its_own_limits_and_cannot_change_them(client):
    script = """cd /sys/fs/cgroup
        for f in memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_quota_us pids.max pids/pids.max; do
            if [ -e $f ]; then read value _ < $f; echo $value; (echo 99999 > $f) 2>&- && echo changed; fi
        done; true"""
    assert output(small(client, script)).split() == [str(32 * MB), "100000", "32"]


def test_scratch_is_disk_so_a_guest_may_write_more_than_its_memory(client):
    assert output(small(client, f"{write('/tmp/a', 56)}; stat -c %s /tmp/a")) == str(56 * MB)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(f"{write('big', 2000)}; sleep 100", id="in one file"),
        pytest.param(f"truncate -s 2T a; {write('a conv=notrunc', 70)}; sleep 100", id="in a sparse file"),
        pytest.param(f"{write('/tmp/a', 40)}; {write('b', 40)}; sleep 100", id="across folders"),
        pytest.param(f"{write('/tmp/a', 40)}; {write('b', 25)}", id="just before the exit"),
        pytest.param(
            f"{write('a', 40)}; exec 7<a; rm a; {write('b', 40)}; sleep 100", id="in a deleted file"
        ),
        pytest.param(f"{write('a', 60)}; seq 1100 | xargs touch; sleep 100", id="in empty files"),
    ],
)
def test_one_budget_covers_all_that_a_guest_writes_and_its_neighbour_is_unharmed(client, script):
    neighbour = running(client)
    assert small(client, script)[0].outcome.ending == "out_of_disk"
    assert client.runs.get(neighbour.id).state == "running"


def test_space_cannot_be_claimed_without_writing_it(client):
    source = """
        import ctypes, errno, os
        libc = ctypes.CDLL(None, use_errno=True)
        libc.fallocate(os.open("a", os.O_CREAT | os.O_WRONLY), 1, ctypes.c_long(0), ctypes.c_long(1 << 30))
        print(ctypes.get_errno() == errno.EOPNOTSUPP)
    """
    assert output(python(client, source, limits=SMALL)) == "True"
