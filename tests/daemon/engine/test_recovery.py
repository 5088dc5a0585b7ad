"""What a new daemon makes of the last one's work. On the fake worker and the mock clock."""

import pytest
import trio

from pinfold.store import runs

ONE_LEASE = "[scheduler]\nmax_leases = 1"
COUNT = ";".join(f"echo {n}; sleep 1" for n in range(20))


@pytest.mark.parametrize("away", [0, 5, 39], ids=["no time", "while it prints", "until it has ended"])
async def test_it_attaches_and_no_output_is_lost_or_repeated(rig, autojump_clock, away):
    await rig.start(ONE_LEASE)
    run, queued = await rig.submit(COUNT), await rig.submit("exit 0")
    await trio.sleep(4.5)
    await rig.kill()
    await trio.sleep(away)
    await rig.start()
    assert (await rig.endings(run), await rig.endings(queued)) == (["exited"], ["exited"])
    assert rig.log(run).split() == [str(n) for n in range(20)]
    assert rig.get(run).report.exit.usage.wall_ms == 20_000
    assert (len(rig.worker.spawned), rig.worker.sandboxes) == (2, {})


async def test_an_attached_run_keeps_its_lease_and_its_time_limit(rig, autojump_clock):
    await rig.start(ONE_LEASE)
    run, queued = await rig.running("sleep 2000"), await rig.submit("exit 0")
    await rig.kill()
    await trio.sleep(30)
    await rig.start()
    await trio.sleep(560)
    assert (rig.get(run).state, rig.get(queued).state) == ("running", "queued")
    exit = (await rig.finished(run)).report.exit
    assert (exit.ending, exit.usage.wall_ms) == ("timeout", 600_000)


async def test_a_daemon_that_hands_over_gives_the_next_a_whole_lease(rig, autojump_clock):
    await rig.start()
    run = await rig.running()
    await trio.sleep(19)
    await rig.engine.hand_over()
    await rig.kill()
    await trio.sleep(59)
    await rig.start()
    assert await rig.endings(run) == ["exited"]


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("cause", ["lease", "worker"])
async def test_an_attempt_that_did_not_last_until_then_is_lost(rig, autojump_clock, cause, retries):
    await rig.start()
    run = await rig.running(retries=retries)
    await rig.kill()
    await (trio.sleep(61) if cause == "lease" else rig.kill_worker())
    await rig.start()
    assert await rig.endings(run) == ["lost", "exited"][: 1 + retries]
    assert not rig.worker.sandboxes


async def test_an_attempt_whose_guest_had_not_started_goes_on_and_costs_no_retry(rig, autojump_clock):
    await rig.start()
    rig.worker.create_fault = trio.Event()
    run = await rig.submit("echo once")
    await trio.sleep(1)
    await rig.kill()
    rig.worker.create_fault = None
    await rig.start()
    assert (await rig.endings(run), rig.log(run)) == (["exited"], "once\n")


@pytest.mark.parametrize("worker_died", [False, True])
async def test_a_cancel_that_was_stored_but_not_carried_out_holds(rig, autojump_clock, worker_died):
    await rig.start(ONE_LEASE)
    both = await rig.running(retries=1), await rig.submit("exit 0")
    await rig.kill()
    for run in both:
        runs.mark_cancelled(rig.db, run.tenant, run.id)
    if worker_died:
        await rig.kill_worker()
    await rig.start()
    assert [(await rig.finished(run)).report.exit.ending for run in both] == ["cancelled"] * 2
    assert (len(rig.worker.spawned), rig.worker.sandboxes) == (1, {})


@pytest.mark.parametrize("state", ["queued", "running"])
@pytest.mark.parametrize(
    "change", ["spec = '{}'", "spec = 'no JSON'", "spec_version = 99", "driver = 'withdrawn'", "shape = '[]'"]
)
async def test_a_stored_run_that_cannot_be_read_fails_alone(rig, autojump_clock, change, state):
    await rig.start(ONE_LEASE)
    stored = {"running": await rig.running(), "queued": await rig.submit("exit 0")}
    broken, last = stored.pop(state), await rig.submit("exit 0")
    await rig.kill()
    rig.db.execute(f"UPDATE runs SET {change} WHERE id = ?", [broken.id])
    await rig.start()
    exit = (await rig.finished(broken)).report.exit
    assert exit.ending == {"queued": "failed_to_start", "running": "lost"}[state]
    assert "cannot read the stored run" in exit.detail
    assert [await rig.endings(run) for run in (*stored.values(), last)] == [["exited"]] * 2
    assert not rig.worker.sandboxes
