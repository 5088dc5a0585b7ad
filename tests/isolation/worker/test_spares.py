"""Sandboxes that are made ahead of their runs."""

import os
import re
import subprocess

import pytest

from pinfold.isolation.worker.pool import MAX_SPARES
from pinfold.protocols.worker.facts import Statistics
from pinfold.protocols.worker.specs import CacheKey, CacheMount, Settings
from tests.support import leaks
from tests.support.daemon import eventually
from tests.support.guests import output, shell
from tests.support.images import entry, pack, tar
from tests.support.real_worker import FOREVER, RealWorker, run, sandbox_spec, until

OWN_NAME = "grep -o 'box_[0-9a-f]*' /proc/self/mountinfo | sort -u"


def spares(daemon, count):
    """Their names, once there are so many and no other sandbox."""

    def settled():
        found = re.findall(rb'pinfold_sandboxes{state="(\w+)"} (\d+)', operator.host.metrics())
        return {state: int(number) for state, number in found if int(number)} == {b"spare": count}

    operator = daemon.client()
    eventually(settled)
    return {name.partition(".")[0] for name in os.listdir(daemon.state_dir / "scratch/sandboxes")}


def test_spares_are_used_once_outlast_a_bad_image_and_are_gone_after_a_stop(start_daemon):
    daemon = start_daemon()
    client, other = daemon.client(), daemon.tenant()
    shell(client, "true")
    ready = spares(daemon, 2)
    unusable = other.images.upload(pack(base=None, WorkingDir="/" + "a" * 300).archive()).image
    assert shell(other, "true", image=unusable)[0].outcome.ending == "failed_to_start"
    assert spares(daemon, 2) == ready
    used = [output(shell(client, f"ls /tmp; touch /tmp/dirty; {OWN_NAME}")).split() for _ in range(4)]
    assert all(len(lines) == 1 for lines in used)
    assert used[0][0] in ready
    assert len({lines[0] for lines in used}) == 4
    assert daemon.stop() == 0
    assert not any(leaks.sandboxes(daemon).values())


@pytest.mark.parametrize(("writable", "expected"), [(False, 1), (True, 0)])
async def test_a_sandbox_with_a_cache_gets_a_spare_unless_it_may_write_there(writable, expected):
    key = CacheKey("group", "tenant", "name")
    spec = sandbox_spec(CacheMount("/cache", key, writable=writable))

    async def is_settled():
        statistics = await worker.statistics()
        return statistics == Statistics(spares=statistics.spares)

    with RealWorker() as real:
        async with real.connected() as worker:
            await worker.fill_cache(key, tar(entry("a", b"cached")))
            await worker.configure(Settings(FOREVER, spares=1))
            await worker.create("first", spec)
            worker.destroy("first")
            await until(is_settled)
            ready = {name.partition(".")[0] for name in os.listdir(real.state / "scratch/sandboxes")}
            assert len(ready) == expected
            if ready:
                said = await run(await worker.create("second", spec), f"{OWN_NAME}; cat /cache/a")
                assert said.decode().split() == [*ready, "cached"]


@pytest.mark.slow
def test_spares_are_bounded_shared_out_between_tenants_and_dropped_for_real_work(start_daemon):
    daemon = start_daemon(f"[scheduler]\nspare_sandboxes = {MAX_SPARES}")
    first, second, third = (daemon.tenant() for _ in range(3))
    shell(first, "true")
    theirs = spares(daemon, MAX_SPARES)
    assert output(shell(second, OWN_NAME)) not in theirs
    eventually(lambda: len(spares(daemon, MAX_SPARES) & theirs) == MAX_SPARES // 2)

    third.runs.list()
    used = {int(fd) for fd in os.listdir(f"/proc/{daemon.worker_pid()}/fd")}
    few_left = sorted(set(range(max(used) + 5)) - used)[3]
    limit = daemon.account.command("prlimit", f"--pid={daemon.worker_pid()}", f"--nofile={few_left}:")
    subprocess.run(limit, check=True)
    assert output(shell(third, "echo ran")) == "ran"
