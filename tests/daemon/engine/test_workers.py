"""Many workers, and what befalls them. On fake workers and the mock clock."""

from dataclasses import replace

import pytest
import trio

from pinfold.daemon.engine.renewals import PATIENCE_SECONDS
from pinfold.daemon.engine.setbacks import AVOID_SECONDS, FIRST_ASIDE_SECONDS, MAX_REFUSALS, MAX_STRIKES
from pinfold.daemon.workers.fetches import Fetch
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import (
    HostDiskFull,
    HostUnavailable,
    SandboxLost,
    StartError,
    WorkerError,
)
from pinfold.protocols.worker.needs import NO_NEEDS
from pinfold.store import leases
from tests.support.engine_rig import TENANT
from tests.support.fake_worker import FakeSandbox, FakeWorker
from tests.support.guests import request

REMOTE = "[scheduler]\nlocal_worker = false\n"
COUNT = ";".join(f"echo {n}; sleep 1" for n in range(100))
COUNTED = ["started", *map(str, range(100))]


def waits_for(rig, run):
    return rig.engine.waiting_for(rig.get(run)).code


async def submit(rig, script="exit 0", **changes):
    """With fields that only an area's own code can give a run."""
    new = await rig.engine.drivers["command"].plan(TENANT, CommandRequest(**request(script)))
    admission = await rig.engine.admit(TENANT, replace(new, **changes))
    return await rig.store.write(lambda db: rig.engine.add(db, admission))


async def ran_on(rig, run):
    assert await rig.endings(run) == ["exited"]
    return rig.places(run)[0]


# Where work goes


async def test_work_waits_for_a_worker_and_never_reaches_the_daemons_host(rig, autojump_clock):
    await rig.start(REMOTE)
    run = await rig.submit("sleep 5")
    await trio.sleep(100)
    assert waits_for(rig, run) == "no_worker"
    rig.enrol("a")
    await trio.sleep(1)
    assert [lease["worker"] for lease in leases.held(rig.db, None)] == ["a"]
    assert (await ran_on(rig, run), rig.worker.spawned) == ("a", [])


async def test_the_default_limits_grow_with_the_fleet_and_one_that_is_set_does_not(rig, autojump_clock):
    await rig.start()
    rig.enrol("a", vcpu=64, memory_mb=1 << 20)
    for n in range(40):
        await rig.submit("sleep 100", image=f"localhost/image{n % 4}@sha256:{'0' * 64}")
    await trio.sleep(1)
    loads = rig.engine.scheduler.statistics().workers
    assert {name: load.used.leases for name, load in loads.items()} == {"local": 16, "a": 16}
    assert rig.engine.policy.max_leases_per_runner == 16
    await rig.reload("[scheduler]\nmax_leases = 3\nmax_leases_per_runner = 2")
    await trio.sleep(100)
    assert (len(rig.engine.attempts), rig.engine.policy.max_leases_per_runner) == (3, 2)


@pytest.mark.parametrize(
    ("local", "before", "after"), [("", "local", None), ("false", None, None), ("true", "local", "local")]
)
async def test_the_daemons_host_serves_a_pool_until_that_has_workers_of_its_own(
    rig, autojump_clock, local, before, after
):
    async def place():
        run = await rig.submit("exit 0", pool="special")
        await trio.sleep(1)
        await rig.cancel(run)
        return next(iter(rig.places(run)), None)

    await rig.start('[pools.special]\nkinds = ["command"]\n' + (local and f"local = {local}"))
    assert await place() == before
    rig.enrol("a", pools=["special"]).cut()
    assert await place() == after


@pytest.mark.parametrize("reason", ["seal", "driver"])
async def test_work_that_needs_trust_waits_for_it_even_after_a_restart(
    rig, autojump_clock, monkeypatch, reason
):
    await rig.start(REMOTE)
    untrusted = rig.enrol("a")
    if reason == "driver":
        monkeypatch.setattr(type(rig.engine.drivers["command"]), "needs_trust", lambda spec: True)
    run = await submit(rig, seal="labels" if reason == "seal" else None)
    monkeypatch.undo()
    await rig.kill()
    await rig.start()
    assert await ran_on(rig, await rig.submit("exit 0")) == "a"
    assert waits_for(rig, run) == "trusted_worker"
    rig.enrol("b", trusted=True)
    assert (await ran_on(rig, run), len(untrusted.worker.spawned)) == ("b", 1)


async def test_a_new_daemon_knows_which_worker_has_the_image(rig, autojump_clock):
    await rig.start(REMOTE)
    rig.enrol("a"), rig.enrol("b")
    assert await ran_on(rig, await submit(rig, worker="b")) == "b"
    await rig.kill()
    await rig.start()
    assert await ran_on(rig, await rig.submit("exit 0")) == "b"


@pytest.mark.parametrize("size", [{"vcpu": float("nan")}, {"vcpu": 1e300}, {"memory_mb": -1}], ids=str)
async def test_a_worker_that_claims_an_absurd_size_gets_nothing(rig, autojump_clock, size):
    await rig.start()
    rig.enrol("a", **size)
    assert await ran_on(rig, await submit(rig, worker="a", pinned=True)) == "local"


async def test_a_shape_that_no_one_worker_holds_is_refused(rig, autojump_clock):
    await rig.start(REMOTE)
    rig.enrol("a", memory_mb=600), rig.enrol("b", memory_mb=600)
    with pytest.raises(Problem, match="the largest worker for it has 2 vCPU and 600 MB"):
        await rig.submit("exit 0")


# A slow link


def fetches_slowly(monkeypatch, kind, method, pause):
    """The call takes 200 ranges, with a pause before each."""
    plain = getattr(kind, method)

    async def slow(*arguments):
        fetch = Fetch(NO_NEEDS)
        for _ in range(200):
            await trio.sleep(pause)
            fetch.on_progress()
        return await plain(*arguments)

    monkeypatch.setattr(kind, method, slow)


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize(
    ("kind", "method"), [(FakeWorker, "create"), (FakeSandbox, "put"), (FakeSandbox, "spawn")]
)
async def test_a_start_may_take_many_steps_while_its_fetch_goes_on(
    rig, autojump_clock, monkeypatch, kind, method, queued
):
    await rig.start(REMOTE + "step_seconds = 60")
    fetches_slowly(monkeypatch, kind, method, 5)
    if not queued:
        rig.enrol("a")
    run = await rig.submit("sleep 500", files=[{"filename": "a", "text": "a"}])
    if queued:
        rig.enrol("a")
    assert (await ran_on(rig, run), rig.events(run).count("started")) == ("a", 1)


async def test_a_fetch_that_only_trickles_does_not_hold_an_attempt(rig, autojump_clock, monkeypatch):
    await rig.start(REMOTE)
    fetches_slowly(monkeypatch, FakeWorker, "create", 300)
    rig.enrol("a")
    run = await rig.submit("exit 0")
    await trio.sleep(900)
    assert rig.get(run).report.exit.ending == "lost"


# Absence


@pytest.mark.parametrize("noticed", [True, False])
async def test_an_absence_within_the_lease_loses_nothing(rig, autojump_clock, noticed):
    await rig.start(REMOTE)
    line = rig.enrol("a")
    run = await rig.running(COUNT)
    await trio.sleep(11.9)
    line.cut(noticed)
    await trio.sleep(53)
    waiting = await rig.submit("exit 0")
    assert waits_for(rig, waiting) == "no_worker"
    line.mend()
    assert (await ran_on(rig, run), await ran_on(rig, waiting)) == ("a", "a")
    assert rig.log(run).split() == COUNTED


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("noticed", [True, False])
async def test_a_silent_workers_attempt_is_lost_at_the_deadline_and_its_late_outcome_refused(
    rig, autojump_clock, noticed, retries
):
    await rig.start(REMOTE)
    line = rig.enrol("a")
    run = await rig.running("sleep 10; echo done", retries=retries)
    line.cut(noticed)
    rig.enrol("b")
    await trio.sleep(59.9)
    assert rig.get(run).attempts[0].ending is None
    await trio.sleep(0.2)
    assert rig.get(run).attempts[0].ending == "lost"
    line.mend()
    assert await rig.endings(run) == ["lost", "exited"][: 1 + retries]
    await trio.sleep(1)
    assert (rig.places(run), rig.log(run).count("done")) == (["a", "b"][: 1 + retries], retries)
    assert (line.worker.sandboxes, rig.workers.get("a").availability) == ({}, "ready")


async def test_a_silent_worker_that_is_full_holds_up_nobody(rig, autojump_clock):
    await rig.start(REMOTE)
    line = rig.enrol("a")
    for _ in range(8):
        await rig.running()
    line.cut()
    rig.enrol("b")
    long = await rig.running("sleep 200")
    assert (await ran_on(rig, long)) == "b"


@pytest.mark.parametrize("another", [True, False])
async def test_a_run_that_had_not_started_on_a_silent_worker_spends_no_attempt(rig, autojump_clock, another):
    await rig.start(REMOTE)
    line = rig.enrol("a")
    line.cut(noticed=False)
    run = await rig.submit("exit 0")
    if another:
        rig.enrol("b")
    await trio.sleep(30 if another else 200)
    assert rig.get(run).state == ("finished" if another else "queued")
    line.mend()
    assert await ran_on(rig, run) == ("b" if another else "a")
    assert len(line.worker.spawned) == (not another)


async def test_a_run_on_a_silent_worker_can_be_cancelled(rig, autojump_clock):
    await rig.start(REMOTE)
    line = rig.enrol("a")
    run = await rig.running(retries=2)
    line.cut()
    await rig.cancel(run)
    await trio.sleep(61)
    assert rig.get(run).report.exit.ending == "cancelled"


async def test_the_local_workers_files_are_waited_for_past_the_deadline(rig, autojump_clock, monkeypatch):
    async def hang(*arguments):
        await trio.sleep_forever()

    await rig.start("[scheduler]\nfiles_wait_seconds = 0")
    monkeypatch.setattr(rig.engine.drivers["command"], "keeps_files", True)
    run = await rig.running()
    monkeypatch.setattr(rig.worker, "renew", hang)
    monkeypatch.setattr(rig.worker, "attach", hang)
    rig.worker.crash()
    await trio.sleep(120)
    assert rig.get(run).state == "running"


# Operating


async def test_a_draining_worker_finishes_what_it_has_and_takes_no_more(rig, autojump_clock):
    await rig.start(REMOTE)
    rig.enrol("a")
    first = await rig.running("sleep 200")
    rig.workers.drain("a")
    second = await rig.submit("exit 0")
    assert await ran_on(rig, first) == "a"
    assert waits_for(rig, second) == "no_worker"
    rig.workers.drain("a", False)
    assert await ran_on(rig, second) == "a"


@pytest.mark.parametrize("while_stopped", [False, True])
async def test_a_removed_workers_attempts_are_lost_at_once(rig, autojump_clock, while_stopped):
    await rig.start(REMOTE)
    line = rig.enrol("a")
    once, twice = await rig.running("sleep 5"), await rig.running("sleep 5", retries=1)
    rig.enrol("b")
    line.cut()
    if while_stopped:
        await rig.kill()
    rig.remove("a")
    if while_stopped:
        await rig.start()
    await trio.sleep(6)
    assert rig.get(once).report.exit.detail == "Its worker was removed."
    assert (rig.get(twice).state, rig.places(twice)) == ("finished", ["a", "b"])


@pytest.mark.parametrize(("away", "endings"), [(0, ["exited"]), (40, ["exited"]), (70, ["lost", "exited"])])
async def test_a_new_daemon_serves_while_a_worker_is_away_and_attaches_when_it_is_back(
    rig, autojump_clock, away, endings
):
    await rig.start(REMOTE)
    line, other = rig.enrol("a"), rig.enrol("b")
    run = await rig.running(COUNT, retries=1)
    beside = await submit(rig, "sleep 20", worker="b")
    await trio.sleep(1.5)
    await rig.kill()
    line.cut()
    began = trio.current_time()
    await rig.start()
    assert trio.current_time() - began == pytest.approx(PATIENCE_SECONDS)
    await trio.sleep(away)
    line.mend()
    assert (await rig.endings(run), await ran_on(rig, beside)) == (endings, "b")
    assert len(endings) > 1 or rig.log(run).split() == COUNTED
    await trio.sleep(10)
    assert line.worker.sandboxes == other.worker.sandboxes == {}


async def test_a_cancel_reaches_a_guest_whose_worker_comes_back_after_the_daemon(rig, autojump_clock):
    await rig.start(REMOTE)
    line = rig.enrol("a")
    run = await rig.running()
    await rig.kill()
    line.cut()
    await rig.start()
    await rig.cancel(run)
    line.mend()
    await trio.sleep(1)
    assert (rig.get(run).report.exit.ending, line.worker.sandboxes) == ("cancelled", {})


# A worker that fails


FAULTS = [
    HostUnavailable("No runtime"),
    StartError("No runtime"),
    WorkerError("No runtime"),
    SandboxLost("No runtime"),
]


@pytest.mark.parametrize("fault", FAULTS, ids=repr)
async def test_a_worker_that_cannot_start_sandboxes_is_set_aside_and_tried_again(rig, autojump_clock, fault):
    await rig.start(REMOTE)
    bad, _ = rig.enrol("bad"), rig.enrol("good")
    bad.worker.create_fault = fault
    queue = [await rig.submit("sleep 1") for _ in range(40)]
    await trio.sleep(5.1)
    assert [(rig.get(run).state, rig.places(run)) for run in queue] == [("finished", ["good"])] * 40
    assert "No runtime" in rig.workers.get("bad").set_aside

    await trio.sleep(FIRST_ASIDE_SECONDS)
    assert await ran_on(rig, await submit(rig, worker="bad", pinned=True)) == "good"
    await trio.sleep(FIRST_ASIDE_SECONDS + 1)
    assert rig.workers.get("bad").availability == "set aside"
    bad.worker.create_fault = None
    await trio.sleep(FIRST_ASIDE_SECONDS)
    assert await ran_on(rig, await submit(rig, worker="bad")) == "bad"


async def test_a_run_that_starts_nowhere_fails_and_sets_no_worker_aside(rig, autojump_clock):
    await rig.start(REMOTE)
    for name in "abcde":
        rig.enrol(name).worker.create_fault = StartError("No such user.")
    for _ in range(5):
        run = await rig.submit("exit 0")
        assert (await rig.endings(run), rig.get(run).report.exit.detail) == (
            ["failed_to_start"],
            "No such user.",
        )
        assert rig.events(run).count("started") == MAX_REFUSALS
    assert [worker.name for worker in rig.workers if worker.set_aside] == []


async def test_inputs_that_fit_on_no_worker_set_none_aside(rig, autojump_clock, monkeypatch):
    async def put(*arguments):
        raise HostDiskFull("No room")

    await rig.start(REMOTE)
    rig.enrol("a"), rig.enrol("b")
    monkeypatch.setattr(FakeSandbox, "put", put)
    for _ in range(8):
        await rig.submit("exit 0", files=[{"filename": "a", "text": "a"}])
    for _ in range(20):
        await trio.sleep(5)
        assert [worker.name for worker in rig.workers if worker.set_aside] == []


async def test_a_worker_that_hangs_on_every_sandbox_loses_no_run_and_is_set_aside(rig, autojump_clock):
    await rig.start(REMOTE + "step_seconds = 10")
    rig.enrol("bad").worker.create_fault = trio.Event()
    queue = [await rig.submit("sleep 500") for _ in range(MAX_STRIKES)]
    rig.enrol("good")
    await trio.sleep(90)
    assert [(rig.get(run).state, rig.places(run)) for run in queue] == [("running", ["good"])] * MAX_STRIKES
    assert rig.workers.get("bad").availability == "set aside"


async def test_a_run_goes_back_to_a_worker_that_failed_it_if_the_others_stay_full(rig, autojump_clock):
    await rig.start(REMOTE)
    rig.enrol("full", memory_mb=1024)
    await rig.running()
    flaky = rig.enrol("flaky").worker
    flaky.create_fault = StartError("Not now.")
    run = await rig.submit("exit 0")
    await trio.sleep(5 * AVOID_SECONDS + 1)
    assert rig.get(run).state == "queued"
    flaky.create_fault = None
    assert await ran_on(rig, run) == "flaky"


async def test_a_fault_in_one_pool_pauses_none_of_the_tenants_other_work(rig, autojump_clock):
    await rig.start('[pools.default]\nkinds = ["command"]\n[pools.special]\nkinds = ["command"]')
    rig.enrol("bad", pools=["special"]).worker.create_fault = HostUnavailable("No")
    stuck = await rig.submit("exit 0", pool="special")
    await trio.sleep(60.1)
    other = await rig.submit("exit 0")
    await trio.sleep(0.01)
    assert rig.get(other).state == "finished"
    assert waits_for(rig, stuck) == "host"
