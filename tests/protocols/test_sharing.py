import pytest

from pinfold.protocols.sharing import (
    ACTIVE_SECONDS,
    HOST,
    MAX_REST_SECONDS,
    REST_FACTOR,
    SYNC_BYTES,
    Activity,
    FairQueue,
    Pace,
    SyncSteps,
)


def test_tenants_take_turns_and_each_keeps_its_order():
    queue, taken = FairQueue(), []
    for item in ("a1", "a2", "a3", "b1", "c1", "c2"):
        queue.push(item[0], item)
    while queue:
        taken.append(queue.pop())
    assert taken == ["a1", "b1", "c1", "a2", "c2", "a3"]


def test_bulk_work_rests_only_while_another_tenant_is_active():
    activity = Activity()
    pace = Pace(activity)

    def rest_after_work(now):
        activity.note("bulk", now)
        activity.note(HOST, now)
        pace.charge("bulk", 0.01, now)
        return pace.rest("bulk", now)

    assert rest_after_work(10) == 0
    activity.note("other", 20)
    assert rest_after_work(20) == pytest.approx(0.01 * REST_FACTOR)
    assert pace.rest("other", 20) == 0
    assert rest_after_work(20 + ACTIVE_SECONDS) == 0


def test_a_tenants_tasks_share_one_allowance_and_no_rest_is_long():
    activity = Activity()
    pace = Pace(activity)
    activity.note("other", 10)
    for _ in range(5):
        pace.charge("bulk", 0.01, 10)
    assert pace.rest("bulk", 10) == pytest.approx(0.05 * (1 + REST_FACTOR) - 0.01)
    pace.charge("bulk", 60, 10)
    assert pace.rest("bulk", 10) == MAX_REST_SECONDS


def test_a_growing_file_is_synced_after_each_step():
    steps, sizes = SyncSteps(), [SYNC_BYTES - 1, 1, 1, 3 * SYNC_BYTES, 1]
    assert list(map(steps.due_after, sizes)) == [False, True, False, True, False]
