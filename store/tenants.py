"""Tenants, their quotas and their running totals."""

import sqlite3
from collections.abc import Mapping
from datetime import date, timedelta

from pinfold.protocols.api.tenants import DayUsage, Tenant, TenantUsage
from pinfold.protocols.problems import Problem, not_found
from pinfold.store.db import Db


def _tenant(row: sqlite3.Row) -> Tenant:
    return Tenant.model_validate({**dict(row), "usage": TenantUsage.model_validate(dict(row))})


def create(db: Db, name: str, settings: Mapping[str, object]) -> Tenant:
    if db.one("SELECT 1 FROM tenants WHERE name = ?", name):
        raise Problem(409, "already_exists", f"There is a tenant {name!r} already. Choose another name.")
    db.insert("tenants", name=name, created_at=db.now, **settings)
    return get(db, name)


def get(db: Db, name: str) -> Tenant:
    if (row := db.one("SELECT * FROM tenants WHERE name = ?", name)) is None:
        raise not_found("tenant", name)
    return _tenant(row)


def everyone(db: Db) -> list[Tenant]:
    return [_tenant(row) for row in db.all("SELECT * FROM tenants")]


def page(db: Db, cursor: str | None, limit: int) -> tuple[list[Tenant], str | None]:
    rows, following = db.page("SELECT * FROM tenants", cursor, limit, key="name")
    return [_tenant(row) for row in rows], following


def change(db: Db, name: str, settings: Mapping[str, object]) -> Tenant:
    for column, value in settings.items():
        db.run(f"UPDATE tenants SET {column} = ? WHERE name = ?", value, name)
    return get(db, name)


def charge(
    db: Db,
    tenant: str,
    *,
    stored_bytes: int = 0,
    runs: int = 0,
    cpu_seconds: float = 0,
    memory_mb_seconds: float = 0,
) -> None:
    """Add to the totals. Blobs charge themselves; a negative `stored_bytes` is a refund."""
    db.run(
        "UPDATE tenants SET stored_bytes = stored_bytes + ?, runs = runs + ?, cpu_seconds = cpu_seconds + ?, "
        "memory_mb_seconds = memory_mb_seconds + ? WHERE name = ?",
        *(stored_bytes, runs, cpu_seconds, memory_mb_seconds, tenant),
    )


def usage_by_day(db: Db, tenant: str, today: date, count: int) -> list[DayUsage]:
    """Return the usage of the last `count` days, oldest first, including days on which nothing ran."""
    days = [str(today - timedelta(ago)) for ago in reversed(range(count))]
    rows = db.all("SELECT * FROM usage_days WHERE tenant = ? AND day >= ?", tenant, days[0])
    used = {row["day"]: DayUsage(**row) for row in rows}
    return [used.get(day) or DayUsage(day=day) for day in days]


def stored_bytes(db: Db, tenant: str) -> int:
    return int(db.value("SELECT stored_bytes FROM tenants WHERE name = ?", tenant))
