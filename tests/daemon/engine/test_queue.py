"""Who gets a lease, and when. On the fake worker and the mock clock."""

import pytest
import trio

from pinfold import Problem
from tests.support.engine_rig import VCPU

ONE_LEASE = "[scheduler]\nmax_leases = 1"


def started(rig):
    """The script of each guest, in the order of their starts."""
    return [spec.argv[2] for _, spec in rig.worker.spawned]


@pytest.mark.parametrize(
    ("setting", "code"),
    [
        ("max_leases = 2", "host_leases"),
        ("max_leases_per_runner = 2", "runner_leases"),
        (f"cpu_overcommit = {0.5 / VCPU}", "cpu"),
    ],
)
async def test_leases_never_pass_their_cap(rig, autojump_clock, setting, code):
    await rig.start(f"[scheduler]\n{setting}")
    runs = [await rig.submit("sleep 10") for _ in range(6)]
    assert rig.engine.waiting_for(runs[2]).code == code
    await trio.sleep(5)
    for done in (0, 2, 4):
        states = ["finished"] * done + ["running"] * 2 + ["queued"] * (4 - done)
        assert [rig.get(run).state for run in runs] == states
        assert len(rig.worker.sandboxes) == 2
        await trio.sleep(10)
    assert [await rig.endings(run) for run in runs] == [["exited"]] * 6
    assert not rig.worker.sandboxes


async def test_a_reload_that_raises_the_cap_starts_what_waits(rig, autojump_clock):
    await rig.start(ONE_LEASE)
    holder, waiting = await rig.running(), await rig.submit("exit 0")
    await rig.reload("")
    assert await rig.endings(waiting) == ["exited"]
    assert rig.get(holder).state == "running"


async def test_a_second_tenant_takes_the_next_free_lease_past_a_long_queue(rig, autojump_clock):
    await rig.start(ONE_LEASE)
    greedy, modest = await rig.tenant("greedy"), await rig.tenant("modest")
    for _ in range(100):
        await rig.submit("sleep 10", greedy)
    await rig.finished(await rig.submit("exit 0", modest))
    assert started(rig)[:2] == ["sleep 10", "exit 0"]


async def test_busy_tenants_share_the_host_by_their_weights(rig, autojump_clock):
    await rig.start("[scheduler]\nmax_leases = 4")
    for name, weight in (("light", 1), ("heavy", 3)):
        await rig.tenant(name, weight=weight)
        for _ in range(50):
            await rig.submit(f"sleep 10; echo {name}", name)
    await trio.sleep(115)
    assert started(rig).count("sleep 10; echo heavy") == pytest.approx(36, abs=3)
    assert len(started(rig)) == 48


async def test_a_higher_priority_goes_first(rig, autojump_clock):
    await rig.start()
    tenant = await rig.tenant("narrow", max_leases=1)
    await rig.running(tenant=tenant)
    low, *_ = [await rig.submit(f"exit {priority}", tenant, priority=priority) for priority in (0, 9, 5)]
    await rig.finished(low)
    assert started(rig)[1:] == ["exit 9", "exit 5", "exit 0"]


async def test_a_full_queue_refuses_and_a_cancel_gives_its_place_back(rig, autojump_clock):
    await rig.start(f"{ONE_LEASE}\nmax_queued_per_tenant = 1")
    await rig.running()
    dropped = await rig.submit("exit 1")
    with pytest.raises(Problem) as refused:
        await rig.submit("exit 2")
    assert (refused.value.status, refused.value.code) == (429, "queue_full")
    await rig.cancel(dropped)
    dropped = await rig.finished(dropped)
    assert (dropped.report.exit.ending, dropped.attempts) == ("cancelled", ())
    await rig.finished(await rig.submit("exit 3"))
    assert started(rig)[1:] == ["exit 3"]


async def test_a_drain_lets_short_runs_finish_refuses_new_ones_and_keeps_the_queue(rig, autojump_clock):
    await rig.start("[scheduler]\nmax_leases = 2")
    long, short, queued = await rig.running(), await rig.running("sleep 19"), await rig.submit("exit 0")
    await rig.drain(20)
    with pytest.raises(Problem) as refused:
        await rig.submit("exit 0")
    assert (refused.value.status, refused.value.code) == (503, "draining")
    assert [rig.get(run).state for run in (long, short, queued)] == ["finished", "finished", "queued"]
    assert not rig.worker.sandboxes
    await rig.kill()
    await rig.start()
    assert [await rig.endings(run) for run in (long, short, queued)] == [["lost"], ["exited"], ["exited"]]
