"""Each limit is proved by hitting it. They use the default shapes, so they also run against an installed service."""

import pytest

from pinfold.protocols.limits import MB
from tests.support.guests import LITE, QUICK, output, python, running, shell

pytestmark = pytest.mark.limits


def test_a_guest_that_wants_more_memory_than_its_shape_is_killed_and_the_next_reports_its_own_peak(client):
    run, _ = shell(client, "dd if=/dev/zero of=/dev/null bs=1500M count=1")
    assert (run.shape, run.outcome.ending) == ("basic", "out_of_memory")
    assert 900 * MB < run.outcome.usage.peak_memory_bytes <= 1024 * MB
    tiny, _ = shell(client, "true")
    assert 0 < tiny.outcome.usage.peak_memory_bytes < 20 * MB


def test_exit_137_and_a_sigkill_are_not_taken_for_a_lack_of_memory(client):
    exited, killed = (shell(client, script)[0].outcome for script in ("exit 137", "kill -9 $$"))
    assert (exited.ending, exited.exit_code) == ("exited", 137)
    assert (killed.ending, killed.signal) == ("signaled", 9)


def test_a_busy_guest_gets_only_its_share_of_cpu_and_is_stopped_at_its_time_limit(client):
    spin = "while :; do :; done"
    run, _ = shell(client, f"({spin}) & {spin}", limits={"timeout_seconds": 2})
    usage = run.outcome.usage
    assert run.outcome.ending == "timeout"
    assert usage.wall_ms >= 2000
    assert 0 < usage.cpu_ms < 0.35 * usage.wall_ms


def test_a_guest_cannot_have_more_processes_than_its_shape_allows(client):
    source = """
        import _thread, time
        _thread.stack_size(1 << 16)
        count = 0
        try:
            while count < 2000:
                _thread.start_new_thread(time.sleep, (600,))
                count += 1
        except RuntimeError:
            print(count, flush=True)
    """
    assert 490 < int(output(python(client, source, limits=QUICK))) < 512


def test_a_guest_sees_its_own_limits_and_cannot_change_them(client):
    script = """cd /sys/fs/cgroup
        for f in memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_quota_us pids.max pids/pids.max; do
            if [ -e $f ]; then read value _ < $f; echo $value; (echo 99999 > $f) 2>&- && echo changed; fi
        done; true"""
    assert output(shell(client, script, limits=LITE)).split() == [str(256 * MB), "6250", "512"]


def test_a_file_larger_than_the_disk_ends_the_run_and_harms_no_neighbour(client):
    neighbour = running(client)
    run, _ = shell(client, "exec dd if=/dev/zero of=big bs=1M seek=2000 count=1", limits=LITE)
    assert run.outcome.ending == "out_of_disk"
    assert client.runs.get(neighbour.id).state == "running"
