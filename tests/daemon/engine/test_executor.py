"""Moments in the taking over of an attempt that are too short to hit with a real worker."""

import pytest
import trio

from pinfold.daemon.areas.runs.driver import CommandDriver
from pinfold.daemon.areas.runs.specs import CommandSpec
from pinfold.daemon.engine.attempt import MAIN_PROCESS, Attempt
from pinfold.daemon.engine.executor import Executor
from pinfold.daemon.engine.renewals import Listing
from pinfold.daemon.workers.registry import Member
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.worker.specs import ProcessSpec
from pinfold.scheduler.leases import Lease, Ticket
from pinfold.store.runs import Report, RunRecord
from tests.support.fake_link import FakeLink
from tests.support.fake_worker import FakeWorker

SHAPE = Shape("small", 1, 256, 64)
SPEC = CommandSpec(command=["sh", "-c", "sleep 5"], env={}, files={}, stdin=None, timeout_seconds=10)
RUN = RunRecord(
    id="run",
    tenant="tenant",
    kind=Kind.COMMAND,
    driver=CommandDriver.name,
    image="image",
    runner="image",
    shape=SHAPE,
    spec=SPEC.model_dump_json(),
    created_at="2026-01-01T00:00:00.000000Z",
)


def attempt_on(worker):
    lease = Lease(Ticket(RUN.id, RUN.tenant, RUN.kind, RUN.runner, SHAPE, 0, None), "pool", 60)
    member = Member(lease.worker, FakeLink(worker), frozenset(), trusted=True)
    return Attempt("attempt", lease, member, None, None, lambda: 60)


async def test_a_guest_whose_worker_dies_as_the_daemon_attaches_is_lost_and_not_started_again(
    nursery, autojump_clock
):
    worker, driver = FakeWorker(nursery), CommandDriver(None, list)
    attempt = attempt_on(worker)
    box = await worker.create(attempt.id, driver.sandbox(RUN, SPEC))
    await box.spawn(MAIN_PROCESS, ProcessSpec(tuple(SPEC.command), {}, "/", SPEC.timeout_seconds))
    [status] = await worker.renew([attempt.id])
    listing = Listing(sandboxes={attempt.id: status}, process=worker.described.id)
    listing.heard.set()
    worker.crash()
    executor = Executor(None, {driver.name: driver}, lambda: 0)
    report = await executor.perform(attempt, executor.take_over(attempt, RUN, {}, listing, listing.process))
    assert (report.exit.ending, attempt.setback, len(worker.spawned)) == ("lost", None, 1)


@pytest.mark.parametrize(("pause", "data"), [(50, {"saved": True}), (70, None)])
async def test_a_lost_runs_files_are_saved_for_as_long_as_that_makes_progress(
    nursery, autojump_clock, pause, data
):
    class Saving(CommandDriver):
        keeps_files = True

        async def salvage(self, attempt, box, spec, exit):
            for _ in range(3):
                attempt.allow(0)
                await trio.sleep(pause)
            return Report(exit, data={"saved": True})

    worker, driver = FakeWorker(nursery), Saving(None, list)
    attempt = attempt_on(worker)
    attempt.begin(RUN, {})
    attempt.launched = True
    await worker.create(attempt.id, driver.sandbox(RUN, SPEC))
    executor = Executor(None, {driver.name: driver}, lambda: 0)
    assert (await executor.abandon(attempt, Exit(Ending.LOST))).data == data
