"""The files of sessions and sandboxes whose remote worker is away. On fake workers and the mock clock."""

import pytest
import trio
from msgspec.structs import replace

from pinfold.daemon.areas.runs.driver import CommandDriver
from pinfold.store.runs import Report
from tests.support.engine_rig import TENANT

LEASE, WAIT = 60, 1800
SAVED = {"saved": "work"}


@pytest.fixture(autouse=True)
def commands_keep_files(monkeypatch):
    async def salvage(driver, attempt, box, spec, exit):
        await trio.sleep(30)
        return Report(exit, data={"saved": (await box.read_file("/tmp", "file", 100)).decode()})

    plain = CommandDriver.sandbox
    monkeypatch.setattr(CommandDriver, "keeps_files", True)
    monkeypatch.setattr(CommandDriver, "salvage", salvage)
    monkeypatch.setattr(CommandDriver, "sandbox", lambda *given: replace(plain(*given), keep_files=True))


async def cut_off(rig, settings=""):
    await rig.start(f"[scheduler]\nlocal_worker = false\n{settings}")
    line = rig.enrol("a")
    run = await rig.running()
    [box] = line.worker.sandboxes.values()
    box.files["/tmp/file"] = b"work"
    line.cut()
    return line, run


async def outcome(rig, run):
    report = (await rig.finished(run)).report
    assert rig.events(run).count("finished") == 1
    return report.exit.ending, report.data or None


@pytest.mark.parametrize("meanwhile", ["nothing", "reboot", "cancel", "new daemon", "clean stop"])
@pytest.mark.parametrize("away", [2 * LEASE + 20, LEASE + WAIT - 1])
async def test_a_worker_that_comes_back_in_time_gives_its_files(rig, autojump_clock, away, meanwhile):
    line, run = await cut_off(rig)
    back_at = trio.current_time() + away
    if meanwhile == "reboot":
        line.worker.crash()
    elif meanwhile == "cancel":
        await rig.cancel(run)
    await trio.sleep(LEASE + 1)
    if meanwhile == "clean stop":
        await rig.drain(1)
    if meanwhile in ("new daemon", "clean stop"):
        await rig.kill()
        await rig.start()
    await trio.sleep_until(back_at)
    wait = rig.engine.waiting_for(rig.get(run))
    assert (wait.code, "worker 'a'" in wait.detail) == ("worker_files", True)
    assert rig.engine.scheduler.statistics().used.leases == 0
    line.mend()
    assert await outcome(rig, run) == ("lost", SAVED)
    await trio.sleep(1)
    assert line.worker.sandboxes == {}


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.parametrize("seconds", [0, 100, WAIT])
async def test_a_worker_that_is_gone_for_good_is_waited_for_once(rig, autojump_clock, seconds, cancelled):
    line, run = await cut_off(rig, f"files_wait_seconds = {seconds}")
    if cancelled:
        await rig.cancel(run)
    await trio.sleep(LEASE + seconds - 1)
    assert rig.get(run).state == "running"
    await trio.sleep(2)
    assert (rig.get(run).state, rig.get(run).report.data) == ("finished", None)
    line.mend()
    await trio.sleep(1)
    assert (line.worker.sandboxes, rig.events(run).count("finished")) == ({}, 1)


async def test_a_second_outage_during_the_saving_loses_nothing(rig, autojump_clock):
    line, run = await cut_off(rig)
    await trio.sleep(2 * LEASE)
    line.mend()
    await trio.sleep(10)
    line.cut()
    await trio.sleep(WAIT / 2)
    line.mend()
    assert await outcome(rig, run) == ("lost", SAVED)


@pytest.mark.parametrize("deleted", ["worker", "work"])
async def test_removing_the_worker_or_the_work_ends_the_wait_at_once(rig, autojump_clock, deleted):
    _, run = await cut_off(rig)
    await trio.sleep(2 * LEASE)
    if deleted == "worker":
        rig.remove("a")
    else:
        await rig.store.write(lambda db: rig.engine.discard(db, TENANT, run.id))
    await trio.sleep(0.1)
    assert (rig.get(run).state, rig.get(run).report.data) == ("finished", None)
