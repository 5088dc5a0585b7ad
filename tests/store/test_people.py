"""The store itself holds a limited actor to its own, whatever a route has or has not checked."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from pinfold.daemon.services.events import EventLog, event
from pinfold.daemon.services.secrets import Secrets, encrypt
from pinfold.protocols.api.agents import CallQuery, ModelCall, ToolCall
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.people import Actor, current_actor
from pinfold.store import blobs, events, gateway, retention, runs, tenants, tokens
from pinfold.store.run_search import Filter
from pinfold.store.schema import MIGRATIONS, migrate
from pinfold.store.store import open_store

ALICE, BOB, ANYONE = Actor("t1", "alice", True), Actor("t2", "bob", True), Actor("t3", "ci")
BLOB = blobs.Blob("sha256:a", 1, b"a")


def add_session(db):
    tenants.create(db, "a", {})
    runs.add(db, runs.RunRecord("s", "a", Kind.SESSION, "d", "i", "r", Shape("s", 1, 1, 1), "{}", db.now))
    events.append(db, "a", "s", [event("said", "private")])
    blobs.refer(db, "a", BLOB, "s")
    call = {"id": "c", "session": "s", "started_at": db.now}
    counts = {"input_tokens": 1, "output_tokens": 1, "estimated": False}
    gateway.record(db, "a", ModelCall(**call, **counts, route="r", dialect="openai-chat", status=200))
    gateway.record(
        db,
        "a",
        ToolCall(**call, server="s", tool="t", arguments_digest="sha256:" + "0" * 64, outcome="served"),
    )


def found(db):
    return [
        bool(each)
        for each in (
            runs.page(db, "a", None, 9, Filter())[0],
            runs.unfinished_among(db, "a", ["s"]),
            events.after(db, "a", "s", 0),
            events.piece(db, "a", "s", 1, 0, 9),
            events.last_of_type(db, "a", "s", "said"),
            events.newest_of_type(db, "a", "s", "said", 9),
            blobs.find(db, "a", BLOB.digest),
            gateway.model_calls(db, "a", CallQuery()).items,
            gateway.tool_calls(db, "a", CallQuery(session="s")).items,
            gateway.session_usage(db, "a", "s").calls,
        )
    ]


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "db") as store:
        yield store


@pytest.mark.parametrize(
    ("opener", "reader", "sees"),
    [
        (ALICE, ALICE, True),
        (ALICE, BOB, False),
        (ALICE, ANYONE, True),
        (ALICE, None, True),
        (None, ALICE, False),
    ],
)
async def test_every_query_follows_the_actor(store, opener, reader, sees):
    current_actor.set(opener)
    await store.write(add_session)
    current_actor.set(reader)
    assert set(await store.read(found)) == set(await store.write(found)) == {sees}


async def test_a_stream_ends_for_a_colleague_and_once_its_run_is_deleted(store):
    log = EventLog(store)
    current_actor.set(ALICE)
    await store.write(add_session)
    current_actor.set(BOB)
    with log.follow("a", "s") as follower:
        await log.emit("a", "s", event("said", "more"))
        assert await follower.take() is None
    current_actor.set(ALICE)
    with log.follow("a", "s") as follower:
        assert len(await follower.take()) == 2
        await store.write(lambda db: retention.delete_run(db, "s"))
        assert await follower.take() is None


async def test_a_persons_uploads_expire_as_the_tenants_do(store):
    await store.write(lambda db: tenants.create(db, "a", {}))
    for actor in (ALICE, BOB, ANYONE):
        current_actor.set(actor)
        await store.write(lambda db: blobs.refer(db, "a", BLOB, blobs.UPLOAD))
    assert [await store.write(lambda db, at=at: retention.old_uploads(db, at, 9)) for at in ("2", "9")] == [
        0,
        3,
    ]
    assert await store.read(lambda db: tenants.stored_bytes(db, "a")) == 0


async def test_earlier_tokens_are_not_limited_and_earlier_secrets_are_the_tenants(tmp_path):
    (earlier := tmp_path / "migrations").mkdir()
    for script in (path for path in MIGRATIONS.glob("*.sql") if path.name < "0017"):
        shutil.copy(script, earlier)
    migrate(tmp_path / "db", earlier)
    key, time = bytes(32), "2030-01-01T00:00:00.000000Z"
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("INSERT INTO tenants (name, created_at) VALUES ('a', '')")
        db.execute("INSERT INTO tokens VALUES ('tok_1', 'a', 'h', '', 'read', NULL, ?, NULL, NULL)", [time])
        db.execute("INSERT INTO secrets VALUES ('a', 'n', ?, '', '')", [encrypt(key, "a", "n", b"value")])
    async with open_store(tmp_path / "db") as store:
        token = await store.read(lambda db: tokens.by_hash(db, "h"))
        current_actor.set(ALICE)
        assert (token.person, token.own_only, await Secrets(store, key).read("a", "n")) == (
            "tok_1",
            False,
            b"value",
        )
