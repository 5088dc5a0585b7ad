"""What idle sessions cost a host that has the default caps."""

import pytest

from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.guests import output, shell

SHAPE = "[shapes.small]\nvcpu = 1\nmemory_mb = 128\ndisk_mb = 64"
WEIGHT = "cat /sys/fs/cgroup/cpu.weight /sys/fs/cgroup/cpu/cpu.shares 2>&- || true"


@pytest.mark.slow
def test_more_sessions_than_either_default_cap_stay_open_and_give_way_to_a_short_run(start_daemon):
    client = start_daemon(SHAPE).client()
    agent = published(client, verified_profile(client, release_of(SCRIPTED_AGENT)))
    talks = [Talk(client, session=s) for s in [client.sessions.create({"agent": agent}) for _ in range(17)]]
    usual = output(shell(client, WEIGHT, limits={"vcpu": 1, "memory_mb": 128, "disk_mb": 64}))
    low = talks[0].value(f"subprocess.getoutput({WEIGHT!r})", before="import subprocess")
    assert (usual, low) in (("1024", "10"), ("100", "1"))
    status = client.host.status()
    assert (status.used.leases, status.capacity.leases) == (17, 16 + 17)
    assert (status.used.vcpu, status.used.memory_mb) == (0, 17 * 128)
    assert [(pool.sandboxes, "sandbox" in pool.kinds) for pool in status.pools] == [(True, False)]
