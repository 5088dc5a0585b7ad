"""Transactions from trio, on aiosqlite's threads: one writer with group commit, and a few readers.

A transaction is a plain function of a `Db`. It crosses to its thread once, and is never cancelled half
way. Writes that arrive during a commit share the next one, each inside its own savepoint.

Each transaction is the current tenant's. Tenants take turns at the writer, and none can occupy every reader.
It is also the current actor's, which decides whose work its queries find.
"""

import asyncio
import logging
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar, cast

import aiosqlite
import trio

from pinfold.protocols.model import timestamp
from pinfold.protocols.people import Actor, current_actor
from pinfold.protocols.problems import Problem
from pinfold.protocols.sharing import SLICE_SECONDS, FairQueue, Pace, activity, current_tenant
from pinfold.store import people
from pinfold.store.db import Db
from pinfold.store.schema import migrate
from pinfold.store.sqlite_thread import run_on_thread

T = TypeVar("T")
log = logging.getLogger(__name__)

READERS = 3
READS_PER_TENANT = READERS - 1
#: A group takes no more writes once it has this many, or has changed so many rows, or has used so much CPU.
#: That bounds how long the first waits for the last, and how long another tenant waits for the next group.
MAX_GROUP = 64
MAX_GROUP_ROWS = 500
MAX_GROUP_SECONDS = 0.01
RETRY_SECONDS = 1.0
_DISK_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


class StorageUnavailable(Problem):
    def __init__(self, cause: object) -> None:
        detail = (
            f"The daemon's disk is full or failing ({cause}). Nothing was stored. Free some space and retry."
        )
        super().__init__(507, "storage_unavailable", detail, retry_after=5)


@dataclass(slots=True)
class _Transaction:
    function: Callable[[Db], Any]
    tenant: str = field(default_factory=current_tenant.get)
    actor: Actor | None = field(default_factory=current_actor.get)
    #: The CPU time that its thread spent, if it is a read.
    cpu_seconds: float = 0
    caller: trio.lowlevel.Task = field(default_factory=trio.lowlevel.current_task)
    value: Any = None
    error: BaseException | None = None
    hooks: list[Callable[[], object]] = field(default_factory=list)

    async def outcome(self) -> Any:
        """Wait for the result. Await this straight after sending the transaction. It cannot be cancelled."""
        await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        if self.error is None:
            return self.value
        if (code := _code(self.error)) in _DISK_CODES:
            raise StorageUnavailable(self.error) from self.error
        if code == sqlite3.SQLITE_BUSY:
            raise StorageUnavailable("another program has locked the database") from self.error
        raise people.refusal(self.error) or self.error


class _Connection:
    """One connection and its thread."""

    def __init__(self, connection: aiosqlite.Connection, db: Db) -> None:
        self.load = 0
        self._connection, self._db = connection, db
        self._token = trio.lowlevel.current_trio_token()

    def send(self, work: Callable[[Db], list[_Transaction]]) -> None:
        self.load += 1
        run_on_thread(self._connection, lambda: self._token.run_sync_soon(self._finish, work(self._db)))

    def _finish(self, transactions: list[_Transaction]) -> None:
        self.load -= 1
        for transaction in transactions:
            before = current_tenant.set(transaction.tenant)
            for hook in transaction.hooks if transaction.error is None else ():
                try:
                    hook()
                except Exception:
                    log.exception("a commit hook failed")
            current_tenant.reset(before)
            trio.lowlevel.reschedule(transaction.caller)


class Store:
    def __init__(self, writer: _Connection, readers: list[_Connection]) -> None:
        self._writer = writer
        self._readers = readers
        self._pending = FairQueue[_Transaction]()
        self._pending_lock = threading.Lock()
        self._reading: dict[str, trio.Semaphore] = defaultdict(lambda: trio.Semaphore(READS_PER_TENANT))
        self._long_reads = Pace()

    async def read(self, function: Callable[[Db], T]) -> T:
        """Run `function` on one consistent snapshot."""
        await trio.lowlevel.checkpoint_if_cancelled()
        transaction = _Transaction(function)
        tenant, place = transaction.tenant, self._reading[transaction.tenant]
        try:
            place.acquire_nowait()  # Unlike `acquire`, this costs no round of the event loop.
        except trio.WouldBlock:
            await place.acquire()
        try:
            if seconds := self._long_reads.rest(tenant, time.monotonic()):
                await trio.sleep(seconds)
            min(self._readers, key=lambda reader: reader.load).send(lambda db: _snapshot(db, transaction))
            return cast(T, await transaction.outcome())
        finally:
            if transaction.cpu_seconds > SLICE_SECONDS:
                self._long_reads.charge(tenant, transaction.cpu_seconds, time.monotonic())
            place.release()

    async def write(self, function: Callable[[Db], T]) -> T:
        """Run `function` and return once it is durable. If it raises, nothing of it is stored."""
        await trio.lowlevel.checkpoint_if_cancelled()
        transaction = _Transaction(function)
        activity.note(transaction.tenant, time.monotonic())
        with self._pending_lock:
            self._pending.push(transaction.tenant, transaction)
        self._writer.send(self._commit_pending)
        return cast(T, await transaction.outcome())

    async def write_with_retry(self, function: Callable[[Db], T]) -> T:
        """Write what cannot be refused, such as an outcome: wait for the disk to recover."""
        while True:
            try:
                return await self.write(function)
            except StorageUnavailable as trouble:
                log.warning("waiting for the disk: %s", trouble.__cause__)
                await trio.sleep(RETRY_SECONDS)

    def _commit_pending(self, db: Db) -> list[_Transaction]:
        """Commit one group of writes. It is called once for each write, so a full group leaves none behind."""
        if not self._pending:
            return []
        group = [self._next_write()]
        try:
            try:
                db.execute("BEGIN IMMEDIATE")
                if self._pending:
                    self._fill(db, group)
                else:
                    _perform(db, group[0])
                db.execute("COMMIT")
            finally:
                db.rollback()
        except BaseException as error:
            # Fail the waiting writes too. Each would wait just as long, and find the database locked.
            while _code(error) == sqlite3.SQLITE_BUSY and self._pending:
                group.append(self._next_write())
            for transaction in group:
                transaction.error = transaction.error or error
        return group

    def _next_write(self) -> _Transaction:
        with self._pending_lock:
            return self._pending.pop()

    def _fill(self, db: Db, group: list[_Transaction]) -> None:
        most_rows, most_cpu = db.total_changes + MAX_GROUP_ROWS, time.thread_time() + MAX_GROUP_SECONDS
        while True:
            _attempt(db, group[-1])
            full = len(group) == MAX_GROUP or db.total_changes >= most_rows or time.thread_time() >= most_cpu
            if full or not self._pending:
                return
            group.append(self._next_write())


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _snapshot(db: Db, transaction: _Transaction) -> list[_Transaction]:
    db.now, cpu_before = timestamp(datetime.now(UTC)), time.thread_time()
    db.actor = transaction.actor
    try:
        db.execute("BEGIN")
        try:
            transaction.value = transaction.function(db)
        finally:
            db.rollback()
    except BaseException as error:
        transaction.error = error
    transaction.cpu_seconds = time.thread_time() - cpu_before
    return [transaction]


def _perform(db: Db, transaction: _Transaction) -> None:
    db.now, db.hooks, db.actor = timestamp(datetime.now(UTC)), transaction.hooks, transaction.actor
    transaction.value = transaction.function(db)


def _attempt(db: Db, transaction: _Transaction) -> None:
    db.execute("SAVEPOINT one")
    try:
        _perform(db, transaction)
    except Exception as error:
        if not db.in_transaction:
            raise  # SQLite gave up on the whole group, as it may when the disk is full.
        transaction.error = error
        db.execute("ROLLBACK TO one")
    db.execute("RELEASE one")


async def _connect(path: Path) -> list[tuple[aiosqlite.Connection, Db]]:
    connections = []
    for reader in [False] + [True] * READERS:
        connection = await aiosqlite.connect(path, factory=Db, isolation_level=None, cached_statements=512)
        connection.row_factory = sqlite3.Row
        cursor = await connection.executescript(
            "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY;"
            f"PRAGMA journal_size_limit = 67108864; PRAGMA query_only = {int(reader)};"
            + ("" if reader else people.GUARDS)
        )
        connections.append((connection, cast(Db, cursor.connection)))
        await cursor.close()
    return connections


async def _close(connections: list[tuple[aiosqlite.Connection, Db]]) -> None:
    for connection, _ in reversed(connections):
        await connection.close()


@asynccontextmanager
async def open_store(path: Path) -> AsyncIterator[Store]:
    await trio.to_thread.run_sync(migrate, path)
    connections = await trio.to_thread.run_sync(lambda: asyncio.run(_connect(path)))
    try:
        writer, *readers = (_Connection(connection, db) for connection, db in connections)
        yield Store(writer, readers)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(lambda: asyncio.run(_close(connections)))
