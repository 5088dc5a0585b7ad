"""The ledger of model calls and tool calls."""

from pinfold.protocols.acp.pins import SCRIPTED_ROUTE, Dialect
from pinfold.protocols.api.agents import CallQuery, ModelCall, ModelUsage, ToolCall
from pinfold.protocols.api.pages import Page
from pinfold.store import people
from pinfold.store.db import Db

#: Bounds how long one sweep holds the writer.
SWEEP_ROWS = 10_000

_SUMS = ", ".join(
    f"coalesce(sum({name}), 0) AS {name}" for name in ModelUsage.model_fields if name != "calls"
)
_TOTALS = f"SELECT count(*) AS calls, {_SUMS} FROM model_calls WHERE tenant = ? AND"


def record(db: Db, tenant: str, call: ModelCall | ToolCall) -> None:
    """Store a call, replacing any earlier record of it."""
    table = "model_calls" if isinstance(call, ModelCall) else "tool_calls"
    db.run(f"DELETE FROM {table} WHERE id = ? AND tenant = ?", call.id, tenant)
    row = call.model_dump(mode="json")
    if dialect := row.pop("later_dialect", None):
        row["dialect"] = dialect
    db.insert(table, tenant=tenant, **row)


def _own(db: Db) -> str:
    return people.own_id(db, "session", "runs")


def session_usage(db: Db, tenant: str, session: str) -> ModelUsage:
    return ModelUsage(**db.all(f"{_TOTALS} session = ? AND {_own(db)}", tenant, session)[0])


def count_tool_calls(db: Db, tenant: str, session: str) -> int:
    return int(db.value("SELECT count(*) FROM tool_calls WHERE tenant = ? AND session = ?", tenant, session))


def usage_since(db: Db, tenant: str, since: str) -> ModelUsage:
    return ModelUsage(**db.all(f"{_TOTALS} started_at >= ? AND route != ?", tenant, since, SCRIPTED_ROUTE)[0])


def model_calls(db: Db, tenant: str, query: CallQuery) -> Page[ModelCall]:
    select = f"SELECT * FROM model_calls WHERE {_own(db)}"
    rows, following = db.page(select, query.cursor, query.limit, tenant=tenant, session=query.session)
    items = [ModelCall(**dict(row) | ModelCall.naming(Dialect(row["dialect"]))) for row in rows]
    return Page[ModelCall](items=items, next_cursor=following)


def tool_calls(db: Db, tenant: str, query: CallQuery) -> Page[ToolCall]:
    select = f"SELECT * FROM tool_calls WHERE {_own(db)}"
    rows, following = db.page(select, query.cursor, query.limit, tenant=tenant, session=query.session)
    return Page[ToolCall](items=[ToolCall(**row) for row in rows], next_cursor=following)


def forget_before(db: Db, moment: str) -> int:
    old = "DELETE FROM {0} WHERE id IN (SELECT id FROM {0} WHERE started_at < ? LIMIT ?)"
    return sum(db.run(old.format(table), moment, SWEEP_ROWS) for table in ("model_calls", "tool_calls"))
