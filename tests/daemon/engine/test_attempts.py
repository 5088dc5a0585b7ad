"""Leases, retries and cancels under one daemon. On the fake worker and the mock clock."""

import pytest
import trio

from pinfold.daemon.engine.attempt import MAIN_PROCESS
from pinfold.daemon.engine.transitions import Transitions
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.worker.errors import HostFault, StartError
from pinfold.store.runs import Report
from tests.support.guests import request


async def test_a_lease_is_renewed_for_as_long_as_its_run_takes_even_after_a_reload_shortened_it(
    rig, autojump_clock
):
    await rig.start("[scheduler]\nlease_seconds = 600")
    await rig.reload("[scheduler]\nlease_seconds = 2")
    assert await rig.endings(await rig.submit("sleep 500")) == ["exited"]


async def test_an_attempt_whose_lease_expired_in_a_pause_cannot_write_its_outcome(rig, autojump_clock):
    await rig.start()
    run = await rig.running("sleep 1")
    autojump_clock.jump(61)
    exit = (await rig.finished(run)).report.exit
    assert (exit.ending, exit.exit_code) == ("lost", None)
    assert "lease expired" in exit.detail


async def test_a_step_that_hangs_meets_its_deadline_and_frees_its_lease(rig, autojump_clock):
    await rig.start("[scheduler]\nmax_leases = 1")
    rig.worker.create_fault = trio.Event()
    hung, next_one = await rig.submit("exit 0"), await rig.submit("exit 0")
    await trio.sleep(599)
    assert rig.get(hung).state == "running"
    rig.worker.create_fault = None
    assert "deadline" in (await rig.finished(hung)).report.exit.detail
    assert await rig.endings(next_one) == ["exited"]


@pytest.mark.parametrize(
    ("retries", "deaths", "endings"), [(0, 1, ["lost"]), (1, 2, ["lost"] * 2), (2, 1, ["lost", "exited"])]
)
async def test_a_lost_command_gets_the_retries_that_it_asked_for(
    rig, autojump_clock, retries, deaths, endings
):
    await rig.start()
    run = await rig.running("sleep 10", retries=retries)
    for _ in range(deaths):
        await rig.kill_worker()
        await trio.sleep(1)
    assert await rig.endings(run) == endings
    assert rig.events(run) == ["queued", *(["started", "output", "lost"] * len(endings))[:-1], "finished"]
    assert len({sandbox for sandbox, _ in rig.worker.spawned}) == len(endings)
    assert rig.log(run) == "started\n"


@pytest.mark.parametrize(
    ("script", "ending"), [("exit 1", "exited"), ("kill -9 $$", "signaled"), ("sleep 9", "timeout")]
)
async def test_what_the_guest_did_itself_is_never_retried(rig, autojump_clock, script, ending):
    await rig.start()
    assert await rig.endings(await rig.submit(script, seconds=5, retries=2)) == [ending]


@pytest.mark.parametrize(
    ("fault", "endings"), [(StartError("No."), ["failed_to_start"]), (HostFault("No."), ["lost"] * 2)]
)
async def test_a_sandbox_that_cannot_be_made_is_retried_only_if_the_host_is_at_fault(
    rig, autojump_clock, fault, endings
):
    await rig.start()
    rig.worker.create_fault = fault
    assert await rig.endings(await rig.submit("exit 0", retries=1)) == endings


async def test_a_cancel_kills_the_guest_and_keeps_its_log(rig, autojump_clock):
    await rig.start()
    run = await rig.running(retries=1)
    await rig.cancel(run)
    assert (await rig.endings(run), rig.log(run), rig.worker.sandboxes) == (["cancelled"], "started\n", {})


async def test_a_run_that_is_cancelled_while_its_sandbox_is_made_never_starts(rig, autojump_clock):
    await rig.start()
    made = rig.worker.create_fault = trio.Event()
    await rig.cancel(run := await rig.submit("exit 0"))
    assert await rig.endings(run) == ["cancelled"]
    made.set()
    await trio.sleep(1)
    assert (rig.worker.spawned, rig.worker.sandboxes) == ([], {})


@pytest.mark.parametrize("stale", [0, 1], ids=["a lost attempt", "a finished attempt"])
async def test_the_store_refuses_the_outcome_of_an_attempt_that_no_longer_holds_the_lease(
    rig, autojump_clock, stale
):
    await rig.start()
    run = await rig.running("sleep 10", retries=1)
    await rig.kill_worker()
    await trio.sleep(20 if stale else 1)
    before, late = rig.get(run), Report(Exit(Ending.EXITED, exit_code=7))
    conclude = Transitions(None, None, None, []).conclude
    with pytest.raises(RuntimeError, match="does not hold the lease"):
        await rig.store.write(lambda db: conclude(db, before, before.attempts[stale].id, late))
    assert rig.get(run) == before
    assert (await rig.finished(run)).report.exit.exit_code == 0


async def test_a_run_whose_sandbox_never_comes_can_be_cancelled(rig, autojump_clock, monkeypatch):
    await rig.start()
    monkeypatch.setattr(rig.worker, "create", lambda *arguments: trio.sleep_forever())
    run = await rig.submit("exit 0")
    await trio.sleep(1)
    await rig.cancel(run)
    with trio.fail_after(1):
        assert await rig.endings(run) == ["cancelled"]


async def test_no_guest_starts_before_its_lease_is_committed_or_if_that_fails(rig, autojump_clock):
    await rig.start()
    await trio.sleep(1)  # The first renewal would write inside the transaction below.
    admission = await rig.admit(CommandRequest(**request("sleep 500")))
    with rig.engine.reserve_or_lease(admission):
        rig.db.hooks = []
        rig.db.execute("BEGIN")
        rig.engine.add(rig.db, admission)
        await trio.sleep(1)
        [box] = rig.worker.sandboxes.values()
        assert await box.process(MAIN_PROCESS) is None
        rig.db.rollback()
    await trio.sleep(1)
    assert (rig.worker.sandboxes, rig.engine.attempts) == ({}, {})
