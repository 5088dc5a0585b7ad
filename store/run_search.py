"""Which runs a filter matches, as SQL that reads one index from the newest run down.

Runs are ordered and bounded by `created_at`, which no seal withholds. `finished_at` would not do.
"""

import re
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pinfold.protocols.api.runs import RunState
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import Kind
from pinfold.protocols.problems import invalid
from pinfold.store import people, seals
from pinfold.store.db import Db

#: To choose among indexes, the matches in each are counted up to this many.
SAMPLE = 2000
#: A text or a result is in no index, so it is looked for among only so many runs.
MAX_SEARCHED = 10_000
_CURSOR = re.compile(r"(\d{4}-[\d:.T-]{21}Z)~(\w+)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Filter:
    """A run must match every part that is given."""

    kind: Kind | None = None
    state: RunState | None = None
    job: str | None = None
    ending: Ending | None = None
    labels: Sequence[tuple[str, str]] = ()
    text: str | None = None
    #: A verdict's result, or else `passed` or `failed`.
    result: str | None = None
    #: Times in the format of `timestamp`. `since` is included, and `until` is not.
    since: str | None = None
    until: str | None = None
    person: str | None = None


class _Index(NamedTuple):
    """One part of a filter: the rows of an index that match it, and the same test for a run found otherwise."""

    rows: str
    test: str


def _of_runs(index: str, test: str) -> _Index:
    rows = (
        f"SELECT id AS found, created_at AS at FROM runs INDEXED BY {index} WHERE tenant = :tenant AND {test}"
    )
    return _Index(rows, test)


def _of_label(number: int) -> _Index:
    label = f"key = :key{number} AND value = :value{number}"
    return _Index(
        "SELECT run AS found, created_at AS at FROM run_labels INDEXED BY run_labels_by_value "
        f"WHERE tenant = :tenant AND {label}",
        f"EXISTS (SELECT 1 FROM run_labels WHERE run = found AND {label})",
    )


def _indexes(db: Db, wanted: Filter) -> list[_Index]:
    """List the indexes that could serve the filter, with those that are likely to be narrower first."""
    indexes = []
    if wanted.job is not None:
        indexes.append(_of_runs("runs_by_job", "job = :job"))
    if wanted.state in (RunState.QUEUED, RunState.RUNNING):
        indexes.append(_of_runs("runs_unfinished", "finished_at IS NULL AND state = :state"))
    indexes += map(_of_label, range(len(wanted.labels)))
    if people.limited_to(db):
        indexes.append(_of_runs("runs_by_person", people.own(db, "runs")))
    if wanted.person is not None:
        indexes.append(_of_runs("runs_by_person", "person = :person"))
    if wanted.ending is not None:
        indexes.append(_of_runs("runs_by_ending", f"ending = :ending AND NOT {seals.withheld()}"))
    if wanted.kind is not None:
        indexes.append(_of_runs("runs_by_kind", "kind = :kind"))
    if wanted.state is RunState.FINISHED:
        indexes.append(_of_runs("runs_finished", "finished_at IS NOT NULL"))
    return indexes or [_of_runs("runs_by_tenant", "1")]


_HAS_TEXT = """instr(lower(
    id || ' ' || image || ' ' || coalesce(job, '') || ' ' || coalesce(step, '') || ' '
    || coalesce((SELECT group_concat(value, ' ') FROM json_each(command)), '') || ' '
    || coalesce((SELECT group_concat(key || '=' || value, ' ') FROM run_labels WHERE run = found), '')
), lower(:text))"""
#: A seal lets a verdict's result through, and nothing else. A cancelled run has neither passed nor failed.
_VERDICT = "json_extract(report, '$.verdict.result')"
_HAS_RESULT = f"""CASE WHEN json_valid(report) THEN :result IN ({_VERDICT}, CASE
    WHEN {_VERDICT} = 'verified' THEN 'passed'
    WHEN {seals.withheld()} THEN iif({_VERDICT} IS NULL, NULL, 'failed')
    WHEN ending = 'cancelled' THEN NULL
    WHEN {_VERDICT} IS NULL AND ending = 'exited' AND json_extract(report, '$.exit.exit_code') = 0 THEN 'passed'
    ELSE 'failed' END) END"""


def cursor_after(row: sqlite3.Row) -> str:
    return f"{row['created_at']}~{row['id']}"


def _place(cursor: str) -> tuple[str, str]:
    if (match := _CURSOR.fullmatch(cursor)) is None:
        raise invalid(
            "cursor",
            "is not one that this list gave, or is from before an upgrade. List again from the first page.",
            "invalid_cursor",
        )
    return match[1], match[2]


def select(
    db: Db, columns: str, tenant: str, wanted: Filter, cursor: str | None = None
) -> tuple[str, dict[str, object]]:
    """Build the statement that finds the matching runs, and its parameters."""
    values: dict[str, object] = {
        name: getattr(wanted, name) for name in ("kind", "state", "job", "ending", "person", "text", "result")
    }
    values |= {"tenant": tenant, "since": wanted.since or ""}
    for number, (key, value) in enumerate(wanted.labels):
        values |= {f"key{number}": key, f"value{number}": value}
    # One upper bound, since an index can start at only one. A tilde sorts after every time.
    ends = [(wanted.until or "~", ""), *([] if cursor is None else [_place(cursor)])]
    values["end_at"], values["end_id"] = min(ends)
    period = "at >= :since AND (at, found) < (:end_at, :end_id)"

    def matches(index: _Index) -> int:
        sql = f"SELECT count(*) FROM (SELECT 1 FROM ({index.rows}) WHERE {period} LIMIT {SAMPLE})"
        return int(db.execute(sql, values).fetchone()[0])

    indexes = _indexes(db, wanted)
    narrowest = min(indexes, key=matches) if len(indexes) > 1 else indexes[0]
    unindexed = [test for test, given in ((_HAS_TEXT, wanted.text), (_HAS_RESULT, wanted.result)) if given]
    if unindexed:
        newest_first = f"SELECT at FROM ({narrowest.rows}) WHERE at < :until ORDER BY at DESC"
        oldest = f"{newest_first} LIMIT 1 OFFSET {MAX_SEARCHED - 1}"
        if row := db.execute(oldest, values | {"until": wanted.until or "~"}).fetchone():
            values["since"] = max(wanted.since or "", row[0])
    tests = " AND ".join([period, *unindexed, *(index.test for index in indexes if index is not narrowest)])
    source = f"({narrowest.rows}) CROSS JOIN runs INDEXED BY sqlite_autoindex_runs_1 ON id = found"
    return f"SELECT {columns} FROM {source} WHERE {tests} ORDER BY at DESC, found DESC", values
