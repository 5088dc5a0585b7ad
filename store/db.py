"""The connection that query functions take."""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from pinfold.protocols.people import Actor

#: A page ends early once its rows hold this much, since a thousand verdicts can be gigabytes.
MAX_PAGE_BYTES = 8 * 1024 * 1024


class Db(sqlite3.Connection):
    """Used on the store's threads, inside a transaction. Table and column names are never users' text."""

    #: When the transaction began.
    now: str
    hooks: list[Callable[[], object]]
    #: The token and person that the transaction is for. `people` has the rules.
    actor: Actor | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Marked as deterministic, each function is called once for a statement, and not for each row.
        self.create_function("person", 0, lambda: self.actor and self.actor.person, deterministic=True)
        self.create_function("is_limited", 0, lambda: self.actor and self.actor.limited, deterministic=True)

    def on_commit(self, hook: Callable[[], object]) -> None:
        """Call `hook` in the trio thread once this write is durable, before its caller wakes."""
        self.hooks.append(hook)

    def run(self, sql: str, *parameters: object) -> int:
        """Execute a statement, and count the rows that it changed."""
        return self.execute(sql, parameters).rowcount

    def all(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        return self.execute(sql, parameters).fetchall()

    def one(self, sql: str, *parameters: object) -> sqlite3.Row | None:
        rows = self.all(sql, *parameters)
        return rows[0] if rows else None

    def value(self, sql: str, *parameters: object) -> Any:
        row = self.one(sql, *parameters)
        return None if row is None else row[0]

    def insert(self, table: str, /, **columns: object) -> None:
        marks = ", ".join("?" * len(columns))
        self.execute(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", tuple(columns.values()))

    def page(
        self, select: str, cursor: str | None, limit: int, /, *, key: str = "id", **equal: object
    ) -> tuple[list[sqlite3.Row], str | None]:
        """Rows by descending `key`, and the next cursor. A filter whose value is None is left out."""
        filters = {f"{column} = ?": value for column, value in equal.items() if value is not None}
        if cursor is not None:
            filters[f"{key} < ?"] = cursor
        joint = "AND" if " WHERE " in select.rpartition(" FROM ")[2] else "WHERE"
        where = f"{joint} {' AND '.join(filters)}" if filters else ""
        rows, more = self.first(limit, f"{select} {where} ORDER BY {key} DESC", tuple(filters.values()))
        return rows, str(rows[-1][key]) if more else None

    def first(
        self, limit: int, sql: str, parameters: Sequence[object] | Mapping[str, object]
    ) -> tuple[list[sqlite3.Row], bool]:
        """A page's worth of rows, and whether more follow."""
        rows: list[sqlite3.Row] = []
        size = 0
        with closing(self.execute(f"{sql} LIMIT {limit + 1:d}", parameters)) as found:
            for row in found:
                if len(rows) == limit or size > MAX_PAGE_BYTES:
                    return rows, True
                rows.append(row)
                size += sum(len(value) for value in row if isinstance(value, str))
        return rows, False
