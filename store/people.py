"""SQL conditions for who owns a row. As with seals, every query that a user's request can reach includes one.

The conditions follow `db.actor`, which the store takes from the calling task. So no route passes a person.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pinfold.protocols.api.tenants import Opener
from pinfold.protocols.problems import Problem
from pinfold.store.db import Db

#: The tables that colleagues' work depends on. A limited token could otherwise put its own code into their sessions.
_SHARED = {
    "agents": "agents",
    "harness_profiles": "harnesses",
    "harness_revisions": "harnesses",
    "harness_releases": "harnesses",
    "contracts": "contracts",
    "revisions": "contracts",
    "implementations": "contracts",
    "conformances": "contracts",
    "participants": "contracts",
    # These are participants' tokens. Only an operator reaches the others.
    "tokens": "contracts",
}
_REFUSED = "shared "


def _guard(table: str, change: str, noun: str) -> str:
    return (
        f"CREATE TEMP TRIGGER shared_{table}_{change} BEFORE {change} ON {table} WHEN is_limited() "
        f"BEGIN SELECT RAISE(ABORT, '{_REFUSED}{noun}'); END;"
    )


#: Triggers for the writer's connection. They are not in the schema, since they call that connection's functions.
GUARDS = "".join(
    [
        _guard(table, change, noun)
        for table, noun in _SHARED.items()
        for change in ("INSERT", "UPDATE", "DELETE")
    ]
    + [_guard("seals", "UPDATE", "contracts")]
)


def shared(noun: str) -> Problem:
    detail = (
        f"This token is limited to its own work. It may use the tenant's {noun}, but not change them. "
        "Use a token that is not limited."
    )
    return Problem(403, "own_only", detail)


def refusal(error: BaseException) -> Problem | None:
    """Return the Problem for `error` if a guard raised it, or else None."""
    if isinstance(error, sqlite3.IntegrityError) and str(error).startswith(_REFUSED):
        return shared(str(error).removeprefix(_REFUSED))
    return None


def limited_to(db: Db) -> str | None:
    return db.actor.person if db.actor and db.actor.limited else None


def own(db: Db, table: str) -> str:
    """Return SQL that tests whether the caller may see a row. Rows from before people were recorded are nobody's."""
    return f"{table}.person = person()" if limited_to(db) else "1"


def own_id(db: Db, column: str, *tables: str) -> str:
    """Return SQL that tests whether the caller may see the row that `column` names in one of `tables`."""
    if not limited_to(db):
        return "1"
    found = (
        f"SELECT 1 FROM {t} AS work WHERE work.id = {column} AND +work.person = person()" for t in tables
    )
    return f"EXISTS ({' UNION ALL '.join(found)})"


def usable(table: str) -> str:
    """Return SQL that tests whether a secret or an image is the whole tenant's, or the caller's own."""
    return f"{table}.person IN ('', person())"


@contextmanager
def unlimited(db: Db) -> Iterator[None]:
    """Lift the caller's limit, to read the parts of a shared thing that it has found, whoever made them."""
    actor = db.actor
    db.actor = actor and actor._replace(limited=False)
    try:
        yield
    finally:
        db.actor = actor


def opener(db: Db) -> Opener | None:
    return db.actor and Opener(token=db.actor.token, person=db.actor.person)


def columns(opened_by: Opener | None) -> dict[str, str | None]:
    return {"token": opened_by.token, "person": opened_by.person} if opened_by else {}


def fields(row: sqlite3.Row) -> dict[str, Any]:
    """A row's columns, with `opened_by` in place of `token` and `person`."""
    found = dict(row)
    token, person = found.pop("token"), found.pop("person")
    found["opened_by"] = token and Opener(token=token, person=person)
    return found
