from pinfold.daemon.services.events import EventLog
from pinfold.store import events
from pinfold.store.events import NewEvent
from pinfold.store.store import open_store


async def test_a_burst_of_any_size_is_stored_in_order_with_each_seal_and_end(tmp_path):
    sizes, seals = (1, 31, 32, 33, 600, 1100), (None, "seal") * 3
    burst = [
        NewEvent(f"type {n % 3}", f"[{n}]", seal)
        for size, seal in zip(sizes, seals, strict=True)
        for n in range(size)
    ]
    burst.append(NewEvent("last", "{}", final=True))
    async with open_store(tmp_path / "db") as store:
        assert await store.write(lambda db: events.append(db, "tenant", "stream", burst[:2])) == 1
        assert await store.write(lambda db: events.append(db, "tenant", "stream", burst[2:])) == 3
        rows = await store.read(lambda db: db.all("SELECT seq, type, data, seal, final FROM events"))
        found = await store.read(lambda db: events.after(db, "tenant", "stream", 0, len(burst)))
    assert [(e.seq, e.type, e.data, e.final) for e in found] == [
        (n, e.type, e.data, e.final) for n, e in enumerate(burst, 1)
    ]
    assert list(map(tuple, rows)) == [(n, e.type, e.data, e.seal, e.final) for n, e in enumerate(burst, 1)]


async def test_a_follower_is_given_the_events_that_a_later_reader_finds(tmp_path):
    async with open_store(tmp_path / "db") as store:
        await (log := EventLog(store)).emit("tenant", "stream", NewEvent("earlier", "1"))
        with log.follow("tenant", "stream") as follower:
            given = await follower.take()
            await log.emit("tenant", "stream", NewEvent("one", "2"), NewEvent("last", "3", final=True))
            given += await follower.take()
        assert await store.read(lambda db: events.after(db, "tenant", "stream", 0)) == given
    assert [event.seq for event in given] == [1, 2, 3]
