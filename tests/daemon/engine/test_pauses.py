"""A fault of the host before a guest is launched. On the fake worker and the mock clock."""

import errno
import io

import pytest
import trio

from pinfold.daemon.engine.setbacks import FREE_DEATHS
from pinfold.protocols.backoff import LONGEST_SECONDS
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import HostDiskFull, HostFault, HostUnavailable, SandboxLost
from pinfold.store import claims
from pinfold.store.blobs import INLINE_BYTES
from pinfold.store.runs import Report
from pinfold.store.store import StorageUnavailable
from tests.support.fake_worker import FakeSandbox

FILES = [{"filename": "a", "text": "a"}]


def reason(rig, run):
    assert rig.get(run).state == "queued"
    wait = rig.engine.waiting_for(run)
    assert wait.code == "host"
    return wait.detail


def fail(monkeypatch, owner, method, fault, when=lambda *arguments: True):
    """Gives the list of calls that failed."""
    original, calls = getattr(owner, method), []

    async def failing(*arguments):
        if not when(*arguments):
            return await original(*arguments)
        calls.append(trio.current_time())
        raise fault

    monkeypatch.setattr(owner, method, failing)
    return calls


async def test_a_queue_waits_at_the_floor_and_takes_no_lease(rig, autojump_clock):
    await rig.start("[scheduler]\nmax_leases = 1")
    first, *rest = [await rig.submit("sleep 1") for _ in range(5)]
    rig.disk.spare = -1
    await trio.sleep(100)
    assert await rig.endings(first) == ["exited"]
    assert all("disk is full" in reason(rig, run) and rig.events(run) == ["queued"] for run in rest)
    assert rig.readiness.reason_to_wait(first.tenant) is None
    rig.disk.spare = 1024 * MB
    assert [await rig.endings(run) for run in rest] == [["exited"]] * 4


@pytest.mark.parametrize("step", ["create", "put", "spawn"])
@pytest.mark.parametrize(
    "fault", [HostDiskFull("No room"), HostUnavailable("No room"), OSError(errno.EMFILE, "No room")], ids=repr
)
async def test_a_fault_before_the_launch_spends_no_attempt(rig, autojump_clock, monkeypatch, step, fault):
    await rig.start()
    fail(monkeypatch, rig.worker if step == "create" else FakeSandbox, step, fault)
    run = await rig.submit("exit 0", files=FILES)
    await trio.sleep(30.1)
    assert "(No room)" in reason(rig, run)
    assert (rig.get(run).attempts, rig.worker.sandboxes, rig.engine.queued(run.tenant)) == ((), {}, 1)
    monkeypatch.undo()
    assert await rig.endings(run) == ["exited"]
    assert set(rig.events(run)) == {"queued", "started", "finished"}


async def test_a_launch_that_the_host_had_no_process_for_spends_no_attempt(rig, autojump_clock, monkeypatch):
    async def resume(*arguments):
        monkeypatch.undo()
        return Report(Exit(Ending.FAILED_TO_START, detail="No process.", host_fault=True))

    await rig.start()
    monkeypatch.setattr(rig.engine.drivers["command"], "resume", resume)
    assert await rig.endings(await rig.submit("exit 0")) == ["exited"]


async def test_a_fault_after_the_launch_loses_the_attempt(rig, autojump_clock, monkeypatch):
    await rig.start()
    fail(monkeypatch, rig.engine.drivers["command"], "resume", HostDiskFull("No room"))
    assert await rig.endings(await rig.submit("exit 0")) == ["lost"]


async def test_an_outcome_keeps_its_files_however_long_it_waits_for_the_disk(
    rig, autojump_clock, monkeypatch
):
    async def resume(attempt, *arguments):
        is_full.append(True)
        evidence = attempt.keep("a", folder.stage(io.BytesIO(bytes(INLINE_BYTES + 1))))
        return Report(Exit(Ending.EXITED, exit_code=0), evidence=(evidence,))

    await rig.start()
    folder, is_full = rig.blobs.folder, []
    monkeypatch.setattr(claims, "GRACE_SECONDS", 0)
    monkeypatch.setattr(rig.engine.drivers["command"], "resume", resume)
    fail(monkeypatch, rig.store, "write", StorageUnavailable("No room"), lambda _: is_full)
    run = await rig.submit("exit 0")
    await trio.sleep(5)
    [digest] = folder.digests()
    assert folder.claims.condemn([digest]) == []
    is_full.clear()
    assert (await rig.finished(run)).report.evidence[0].content_hash == digest
    await trio.sleep(1)
    assert folder.claims.condemn([digest]) == [digest]


async def test_a_fault_that_will_not_pass_is_not_waited_out(rig, autojump_clock, monkeypatch):
    await rig.start()
    fail(monkeypatch, FakeSandbox, "put", HostFault("The blob's file is gone"))
    assert await rig.endings(await rig.submit("exit 0", files=FILES)) == ["lost"]


async def test_a_long_queue_is_tried_only_a_few_runs_at_a_time(rig, autojump_clock, monkeypatch):
    await rig.start("[scheduler]\nmax_leases = 2")
    tries = fail(monkeypatch, rig.worker, "create", HostUnavailable("No"))
    queue = [await rig.submit("exit 0") for _ in range(40)]
    await trio.sleep(60)
    tries.clear()
    await trio.sleep(10 * LONGEST_SECONDS)
    assert len(tries) == 10 * 2
    assert all(reason(rig, run) for run in queue)
    monkeypatch.undo()
    assert [await rig.endings(run) for run in queue] == [["exited"]] * 40


async def test_one_tenants_faults_hold_up_no_other(rig, autojump_clock, monkeypatch):
    await rig.start("[scheduler]\nmax_leases = 1")
    other = await rig.tenant("other")
    fail(monkeypatch, rig.worker, "create", HostDiskFull("No"), lambda _, spec: spec.tenant != other)
    stuck = await rig.submit("exit 0")
    await trio.sleep(60)
    assert (await rig.submit("exit 0", other)).state == "running"
    assert reason(rig, stuck)


async def test_a_run_that_waits_for_the_host_can_be_cancelled_and_outlasts_a_restart(rig, autojump_clock):
    await rig.start()
    rig.worker.create_fault = HostUnavailable("No")
    cancelled, kept = await rig.submit("exit 0"), await rig.submit("exit 0")
    await trio.sleep(30.1)
    await rig.cancel(cancelled)
    assert (await rig.finished(cancelled)).report.exit.ending == "cancelled"
    assert rig.engine.queued(kept.tenant) == 1
    await rig.kill()
    rig.worker.create_fault = None
    await rig.kill_worker()
    await rig.start()
    assert await rig.endings(kept) == ["exited"]


@pytest.mark.parametrize(("deaths", "endings"), [(FREE_DEATHS, ["exited"]), (FREE_DEATHS + 1, ["lost"])])
async def test_a_few_workers_may_die_before_the_launch(rig, autojump_clock, monkeypatch, deaths, endings):
    await rig.start()
    seen = fail(monkeypatch, FakeSandbox, "put", SandboxLost("It died."), lambda *_: len(seen) < deaths)
    assert await rig.endings(await rig.submit("exit 0", files=FILES)) == endings


async def test_results_cannot_take_the_headroom_from_other_tenants(rig, autojump_clock):
    await rig.start("[scheduler]\nmax_leases = 1")
    other = await rig.tenant("other")
    queue = [await rig.submit(f"sleep 1; echo {'x' * 50_000}") for _ in range(5)]
    rig.disk.spare = MB
    await trio.sleep(60)
    assert [rig.get(run).state for run in queue] == ["finished"] * 3 + ["queued"] * 2
    assert "its share" in reason(rig, queue[-1])
    with pytest.raises(StorageUnavailable):
        await rig.submit("exit 0")
    assert await rig.endings(await rig.submit("exit 0", other)) == ["exited"]
    rig.disk.spare = 1024 * MB
    assert await rig.endings(queue[-1]) == ["exited"]
