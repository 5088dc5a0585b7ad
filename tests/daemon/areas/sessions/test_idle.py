"""What idle sessions cost a host that has the default config."""

import pytest

from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.guests import output, shell

WEIGHT = "cat /sys/fs/cgroup/cpu.weight /sys/fs/cgroup/cpu/cpu.shares 2>&- || true"


@pytest.mark.slow
def test_forty_sessions_of_one_harness_stay_open_and_give_way_to_a_short_run(start_daemon):
    client = start_daemon("").client()
    agent = published(client, verified_profile(client, release_of(SCRIPTED_AGENT)), shape="lite")
    talks = [Talk(client, session=s) for s in [client.sessions.create({"agent": agent}) for _ in range(40)]]
    usual = output(shell(client, WEIGHT))
    low = talks[0].value(f"subprocess.getoutput({WEIGHT!r})", before="import subprocess")
    assert (usual, low) in (("1024", "10"), ("100", "1"))
    status = client.host.status()
    assert (status.used.leases, status.capacity.leases) == (40, 16 + 40)
    assert (status.used.vcpu, status.used.memory_mb) == (0, 40 * 256)
    assert [(pool.sandboxes, "sandbox" in pool.kinds) for pool in status.pools] == [(True, False)]
