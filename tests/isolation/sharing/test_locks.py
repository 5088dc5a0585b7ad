import trio
import trio.testing

from pinfold.isolation.sharing.locks import QuickLock


async def test_a_free_lock_is_taken_at_once_and_a_held_one_in_order():
    lock, order = QuickLock(), []

    async def take(number):
        async with lock:
            order.append(number)

    with trio.testing.assert_no_checkpoints():
        await take(0)
    async with trio.open_nursery() as nursery, lock:
        for number in (1, 2):
            nursery.start_soon(take, number)
            await trio.testing.wait_all_tasks_blocked()
        assert (lock.locked(), order) == (True, [0])
    assert (lock.locked(), order) == (False, [0, 1, 2])
