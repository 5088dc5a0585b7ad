"""However much a tenant stores or loses at once, each transaction is short."""

import pytest
import trio

from pinfold.daemon.engine.engine import ENDINGS_PER_TURN
from pinfold.daemon.services import bulk
from pinfold.daemon.services.retention import Retention
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.problems import Problem
from pinfold.store import events, tenants
from pinfold.store.events import NewEvent
from tests.support.engine_rig import TENANT
from tests.support.guests import request

#: A blob takes a row, a reference, and a charge or refund.
MOST_ROWS = 4 * bulk.STEP_BLOBS
TABLES = ("runs", "events", "blob_refs", "leftovers")


def rows_of_commits(rig):
    """A list that gains the number of rows that each commit changes."""
    found, before = [], rig.db.total_changes

    def trace(statement):
        nonlocal before
        if statement == "COMMIT":
            found.append(rig.db.total_changes - before)
            before = rig.db.total_changes

    rig.db.set_trace_callback(trace)
    return found


def remains(rig):
    return [table for table in TABLES if rig.db.one(f"SELECT 1 FROM {table}")], tenants.stored_bytes(
        rig.db, TENANT
    )


async def admissions(rig, runs=20, files=25, size=1, tenant=TENANT):
    bodies = (
        request("exit 0", files=[{"filename": f"f{n}", "text": f"{run} {n} " * size} for n in range(files)])
        for run in range(runs)
    )
    return [await rig.admit(CommandRequest(**body), tenant) for body in bodies]


async def sweep(rig):
    settings = rig.config.retention.model_copy(update={"days": 1e-12})
    retention = Retention(rig.store, rig.blobs, lambda: settings)
    await retention.recover()
    await retention._delete_old()


async def test_a_batchs_files_go_ahead_in_short_commits_and_its_runs_come_together(autojump_clock, rig):
    await rig.start()
    batch, commits = await admissions(rig), rows_of_commits(rig)
    async with rig.engine.storing_inputs(batch):
        assert rig.db.value("SELECT count(*) FROM runs") == 0
        runs = await rig.store.write(lambda db: [rig.engine.add(db, each) for each in batch])
    assert max(commits) <= MOST_ROWS
    assert {(await rig.finished(run)).report.exit.exit_code for run in runs} == {0}
    assert (rig.db.value("SELECT count(*) FROM blob_refs"), rig.db.all("SELECT * FROM leftovers")) == (
        500,
        [],
    )


async def test_a_batch_that_passes_the_quota_half_way_leaves_nothing(autojump_clock, rig):
    await rig.start()
    tenant = await rig.tenant("small", max_stored_mb=1)
    with pytest.raises(Problem, match="quota"):
        async with rig.engine.storing_inputs(await admissions(rig, size=1000, tenant=tenant)):
            pytest.fail("they fit")
    assert (remains(rig)[0], tenants.stored_bytes(rig.db, tenant)) == ([], 0)


async def test_the_files_of_a_batch_that_a_crash_cut_short_are_swept(autojump_clock, rig):
    await rig.start()
    storing = rig.engine.storing_inputs(await admissions(rig))
    await storing.__aenter__()
    assert remains(rig)[0] == ["blob_refs", "leftovers"]
    await sweep(rig)
    assert remains(rig) == ([], 0)
    await storing.__aexit__(None, None, None)


async def test_a_long_log_and_many_files_are_swept_in_short_commits(autojump_clock, rig):
    await rig.start()
    [admission] = await admissions(rig, runs=1, files=1000)
    run = await rig.finished(await rig.store.write(lambda db: rig.engine.add(db, admission)))
    await rig.store.write(lambda db: events.append(db, TENANT, run.id, [NewEvent("output", "{}")] * 5000))
    commits = rows_of_commits(rig)
    await sweep(rig)
    assert remains(rig) == ([], 0)
    # A reference that goes also refunds its blob, and marks it loose.
    assert max(commits) <= 3 * bulk.STEP_ROWS


async def test_a_runs_many_outputs_go_ahead_of_its_outcome_in_short_commits(autojump_clock, rig):
    await rig.start()
    run = await rig.running("sleep 1")
    attempt, commits = rig.engine.attempts[run.id], rows_of_commits(rig)
    for number in range(1000):
        attempt.keep(str(number), await rig.blobs.stage_bytes(b"%d" % number))
    await rig.finished(run)
    assert max(commits) <= MOST_ROWS
    assert rig.db.value("SELECT count(*) FROM blob_refs WHERE owner = ?", run.id) == 1000


async def test_runs_whose_image_fails_end_a_few_at_a_time(autojump_clock, rig, monkeypatch):
    failing = trio.Event()

    async def ready(runner):
        await failing.wait()
        raise Problem(422, "provisioning_failed", "The pull failed.")

    await rig.start()
    monkeypatch.setattr(rig.images, "get", lambda runner: None)
    monkeypatch.setattr(rig.images, "ready", ready, raising=False)
    runs, ended = [await rig.submit("exit 0") for _ in range(200)], []
    rig.engine.finish_listeners.append(lambda db, run: ended.append(commits.copy()))
    commits = rows_of_commits(rig)
    failing.set()
    assert {(await rig.finished(run)).report.exit.detail for run in runs} == {"The pull failed."}
    assert max(map(ended.count, ended)) <= ENDINGS_PER_TURN
