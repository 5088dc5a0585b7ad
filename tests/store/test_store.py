import shutil
import sqlite3
import threading
from contextlib import closing
from functools import partial

import pytest
import trio
import trio.testing

from pinfold.protocols.problems import Problem
from pinfold.protocols.sharing import current_tenant
from pinfold.store import store as store_module
from pinfold.store import tenants
from pinfold.store.schema import MIGRATIONS, DatabaseOpenError, migrate
from pinfold.store.store import open_store


def query(path, sql):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(sql).fetchall()


@pytest.fixture
def database(tmp_path):
    migrate(tmp_path / "db")
    query(tmp_path / "db", "INSERT INTO tenants (name, created_at) VALUES ('kept', '')")
    return tmp_path / "db"


def newer_release(tmp_path, *scripts):
    folder = shutil.copytree(MIGRATIONS, tmp_path / "migrations")
    for number, script in enumerate(scripts, 900):
        (folder / f"0{number}_next.sql").write_text(script)
    return folder


def test_an_upgrade_keeps_the_data_and_the_older_release_then_refuses_it_untouched(database, tmp_path):
    migrate(database, newer_release(tmp_path, "ALTER TABLE tenants ADD COLUMN colour DEFAULT 'red';"))
    assert query(database, "SELECT name, colour FROM tenants") == [("kept", "red")]
    before = database.read_bytes()
    with pytest.raises(DatabaseOpenError, match="from a newer Pinfold"):
        migrate(database)
    assert database.read_bytes() == before


def test_an_upgrade_that_fails_leaves_what_the_older_release_can_open(database, tmp_path):
    with pytest.raises(DatabaseOpenError):
        migrate(database, newer_release(tmp_path, "DELETE FROM tenants;", "NOT SQL;"))
    migrate(database)
    assert query(database, "SELECT name FROM tenants") == [("kept",)]


def test_a_file_that_is_no_database_is_refused_with_the_fix(tmp_path):
    (tmp_path / "db").write_text("not a database, and long enough to look at" * 10)
    with pytest.raises(DatabaseOpenError, match="restore a backup"):
        migrate(tmp_path / "db")


async def test_a_write_that_fails_takes_nothing_from_the_others_of_its_commit(tmp_path):
    hooks = []

    async def create(number):
        def write(db):
            tenants.create(db, f"t{number:02}", {})
            db.on_commit(lambda: hooks.append(number))
            if number % 2:
                tenants.get(db, "missing")

        if number % 2:
            with pytest.raises(Problem):
                await store.write(write)
        else:
            await store.write(write)

    async with open_store(tmp_path / "db") as store:
        async with trio.open_nursery() as nursery:
            for number in range(40):
                nursery.start_soon(create, number)
        assert [t.name for t in await store.read(tenants.everyone)] == [f"t{n:02}" for n in range(0, 40, 2)]
        assert await store.write(
            lambda db: (db.value("PRAGMA journal_mode"), db.value("PRAGMA synchronous"))
        ) == ("wal", 2)
    assert sorted(hooks) == list(range(0, 40, 2))


async def test_writes_that_arrive_during_a_commit_share_the_next(database):
    statements, busy, go = [], threading.Event(), threading.Event()

    def block(db):
        db.set_trace_callback(statements.append)
        busy.set()
        go.wait()

    async with open_store(database) as store, trio.open_nursery() as nursery:
        nursery.start_soon(store.write, block)
        await trio.to_thread.run_sync(busy.wait)
        for number in range(40):
            nursery.start_soon(store.write, partial(tenants.create, name=f"t{number}", settings={}))
        await trio.testing.wait_all_tasks_blocked()
        go.set()
    assert statements.count("COMMIT") == 2


async def as_tenant(tenant, function, *arguments):
    current_tenant.set(tenant)
    return await function(*arguments)


async def test_another_tenants_write_waits_for_one_short_commit_however_many_are_ahead(database):
    order, busy, go = [], threading.Event(), threading.Event()

    def block(db):
        db.execute("CREATE TABLE filler (number)")
        db.set_trace_callback(lambda statement: statement == "COMMIT" and order.append("commit"))
        busy.set()
        go.wait()

    def fill(db):
        order.append("busy")
        db.executemany("INSERT INTO filler VALUES (?)", [(0,)] * (store_module.MAX_GROUP_ROWS // 2))

    def small(db):
        order.append("other")
        db.on_commit(lambda: hooked.append(current_tenant.get()))

    hooked = []
    async with open_store(database) as store, trio.open_nursery() as nursery:
        nursery.start_soon(store.write, block)
        await trio.to_thread.run_sync(busy.wait)
        for tenant, write, count in (("busy", fill, 20), ("other", small, 1)):
            for _ in range(count):
                nursery.start_soon(as_tenant, tenant, store.write, write)
            await trio.testing.wait_all_tasks_blocked()
        go.set()
    assert [word for word in order if word != "commit"] == ["busy", "other", *["busy"] * 19]
    assert max(group.count("busy") for group in " ".join(order).split("commit")) <= 2
    assert hooked == ["other"]


async def test_a_tenants_slow_reads_leave_a_reader_for_the_others(database):
    go = threading.Event()
    async with open_store(database) as store, trio.open_nursery() as nursery:
        try:
            for _ in range(20):
                nursery.start_soon(as_tenant, "busy", store.read, lambda db: go.wait(60))
            await trio.testing.wait_all_tasks_blocked()
            assert await as_tenant("other", store.read, lambda db: go.is_set()) is False
        finally:
            go.set()


async def test_an_outcome_waits_while_another_program_holds_the_database(database, monkeypatch):
    monkeypatch.setattr(store_module, "RETRY_SECONDS", 0.01)
    async with open_store(database) as store:
        await store.write(lambda db: db.all("PRAGMA busy_timeout = 0"))
        with closing(sqlite3.connect(database)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(Problem, match="locked the database"):
                await store.write(lambda db: tenants.create(db, "refused", {}))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(store.write_with_retry, lambda db: tenants.create(db, "late", {}))
                await trio.sleep(0.05)
                other.rollback()
        assert [tenant.name for tenant in await store.read(tenants.everyone)] == ["kept", "late"]


async def test_a_page_of_large_rows_ends_early_and_the_next_goes_on_from_there(database):
    rows = "SELECT * FROM (SELECT value AS id, hex(zeroblob(1500000)) FROM json_each('[1, 2, 3, 4, 5]'))"
    async with open_store(database) as store:
        found, cursor = await store.read(lambda db: db.page(rows, None, 1000))
        assert ([row["id"] for row in found], cursor) == ([5, 4, 3], "3")
        found, cursor = await store.read(lambda db: db.page(rows, int(cursor), 1000))
        assert ([row["id"] for row in found], cursor) == ([2, 1], None)
