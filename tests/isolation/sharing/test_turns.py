import io
import itertools
import threading
import time

import trio
import trio.testing

from pinfold.isolation.files import trees
from pinfold.isolation.sharing import slices, turns
from pinfold.isolation.sharing.turns import BULK_THREADS, THREADS, in_bulk_thread, in_thread, turn
from pinfold.protocols.sharing import Activity, Pace, current_tenant
from tests.support.images import entry, tar


async def as_tenant(tenant, function, *arguments):
    current_tenant.set(tenant)
    return await function(*arguments)


async def test_a_tenant_that_fills_its_threads_holds_up_neither_others_nor_its_own_short_work():
    go, begun = threading.Event(), []

    def block(kind):
        begun.append(kind)
        go.wait()

    async with trio.open_nursery() as nursery:
        try:
            for _ in range(45):
                nursery.start_soon(as_tenant, "busy", in_bulk_thread, block, "bulk")
            await trio.testing.wait_all_tasks_blocked()
            assert await as_tenant("busy", in_thread, current_tenant.get) == "busy"
            for _ in range(45):
                nursery.start_soon(as_tenant, "busy", in_thread, block, "short")
            while len(begun) < BULK_THREADS + THREADS:
                await trio.sleep(0.01)
            for run in (in_thread, in_bulk_thread):
                assert await as_tenant("other", run, current_tenant.get) == "other"
            assert sorted(begun) == ["bulk"] * BULK_THREADS + ["short"] * THREADS
        finally:
            go.set()


async def test_a_tenant_takes_one_step_at_a_time_however_many_tasks_it_has(mock_clock):
    steps = []

    async def step():
        async with turn():
            steps.append(current_tenant.get())
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        for tenant in ["busy"] * 300 + ["other"]:
            nursery.start_soon(as_tenant, tenant, step)
    assert (len(steps), steps.index("other") <= 1) == (301, True)


async def test_a_turn_that_waits_for_something_lets_the_next_begin(autojump_clock):
    inner = False
    async with turn(), turn():
        inner = True
    assert inner


async def test_reading_an_archive_rests_between_entries_but_only_in_a_bulk_thread(monkeypatch):
    asked, archive = [], tar(*(entry(str(number), b"") for number in range(50)))
    monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
    monkeypatch.setattr(slices, "rest", asked.append)

    def check():
        trees.check(io.BytesIO(archive), max_bytes=1)

    await as_tenant("busy", in_thread, check)
    assert asked == []
    await as_tenant("busy", in_bulk_thread, check)
    assert (len(asked) >= 50, set(asked)) == (True, {"busy"})


async def test_a_transfer_rests_only_after_large_pieces_and_while_another_tenant_is_active(
    monkeypatch, autojump_clock
):
    monkeypatch.setattr(turns, "_pace", Pace(others := Activity()))
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)
    monkeypatch.setattr(time, "monotonic", trio.current_time)

    async def rests(size):
        began = trio.current_time()
        await as_tenant("busy", turns.Transfer().moved, size)
        return trio.current_time() > began

    assert not await rests(turns.BULK_PIECE_BYTES)
    others.note("other", trio.current_time())
    assert (await rests(turns.BULK_PIECE_BYTES - 1), await rests(turns.BULK_PIECE_BYTES)) == (False, True)
