"""Verifications, and the stages that each has reached."""

import re
import sqlite3
from dataclasses import dataclass

from pinfold.protocols.api.contracts import RankingQuery, Score, Standing, VerificationState
from pinfold.protocols.api.runs import Verdict
from pinfold.protocols.problems import invalid, not_found
from pinfold.protocols.tfp.stages import Submission
from pinfold.store import people
from pinfold.store.contracts import Revision
from pinfold.store.db import Db

_SELECT = """SELECT id, contract AS contract_id, revision AS revision_id, state, result, score, after_label_release,
    created_at, (SELECT name FROM participants WHERE id = verifications.participant) AS name FROM verifications"""


@dataclass(frozen=True, slots=True)
class StageRecord:
    implementation: str | None
    run: str | None
    verdict: Verdict | None


def _select(db: Db) -> str:
    return f"{_SELECT} WHERE {people.own(db, 'verifications')}"


def _score(row: sqlite3.Row) -> Score:
    return Score(**dict(row), participant=row["name"])


def add(db: Db, of: Revision, verification: str, participant: str | None, submission: Submission) -> None:
    db.insert(
        "verifications",
        id=verification,
        tenant=of.tenant,
        contract=of.contract,
        revision=of.id,
        participant=participant,
        person=db.actor and db.actor.person,
        state=VerificationState.RUNNING,
        after_label_release=of.released_at is not None,
        created_at=db.now,
        submission=submission.model_dump_json(),
    )


def get(db: Db, tenant: str, verification: str, participant: str | None = None) -> Score:
    """Get a verification's score. If `participant` is given, anyone else's is not found."""
    sql = f"{_select(db)} AND id = ?1 AND tenant = ?2 AND (?3 IS NULL OR participant = ?3)"
    if (row := db.one(sql, verification, tenant, participant)) is None:
        raise not_found("verification", verification)
    return _score(row)


def submission(db: Db, tenant: str, verification: str) -> Submission:
    sql = "SELECT submission FROM verifications WHERE id = ? AND tenant = ?"
    return Submission.model_validate_json(db.value(sql, verification, tenant))


def page(
    db: Db,
    tenant: str,
    cursor: str | None,
    limit: int,
    *,
    contract: str | None,
    participant: str | None,
    state: VerificationState | None,
) -> tuple[list[Score], str | None]:
    rows, following = db.page(
        _select(db), cursor, limit, tenant=tenant, contract=contract, participant=participant, state=state
    )
    return [_score(row) for row in rows], following


def ranking(db: Db, tenant: str, contract: str, query: RankingQuery) -> tuple[list[Standing], str | None]:
    """Rank each participant's best submission.

    Submissions after label release follow the others. Each one that the contract's owner sent is ranked separately.
    """
    if not re.fullmatch("[0-9]{1,9}", skipped := query.cursor or "0"):
        raise invalid(
            "cursor", "is not one that this list gave. List again from the first page.", "invalid_cursor"
        )
    better = f"score {'DESC' if query.order == 'highest' else 'ASC'} NULLS LAST"
    sql = f"""
        WITH tries AS (
            SELECT *, row_number() OVER (
                PARTITION BY coalesce(name, id), after_label_release ORDER BY {better}, id) AS try
            FROM ({_select(db)} AND contract = ? AND +tenant = ? AND result = 'verified')),
        best AS (
            SELECT *, rank() OVER (ORDER BY after_label_release, {better}) AS rank,
                row_number() OVER (ORDER BY after_label_release, {better}, id) AS place
            FROM tries WHERE try = 1)
        SELECT * FROM best WHERE place > ? ORDER BY place"""
    rows, more = db.first(query.limit, sql, (contract, tenant, int(skipped)))
    found = [
        Standing(**dict(_score(row)), rank=None if row["after_label_release"] else row["rank"])
        for row in rows
    ]
    return found, str(rows[-1]["place"]) if more else None


def unfinished(db: Db, tenant: str, contract: str) -> list[str]:
    sql = "SELECT id FROM verifications WHERE contract = ? AND tenant = ? AND state IN (?, ?)"
    states = (VerificationState.RUNNING, VerificationState.AWAITING_RESULT)
    return [row[0] for row in db.all(sql, contract, tenant, *states)]


def move(
    db: Db, tenant: str, verification: str, state: VerificationState, verdict: Verdict | None = None
) -> None:
    """Set a verification's state and verdict, unless it is already finished or cancelled."""
    db.run(
        "UPDATE verifications SET state = ?, result = ?, score = ? WHERE id = ? AND tenant = ? AND state IN (?, ?)",
        *(state, verdict and verdict.result, verdict and verdict.score, verification, tenant),
        *(VerificationState.RUNNING, VerificationState.AWAITING_RESULT),
    )


def reach(db: Db, tenant: str, verification: str, key: str, implementation: str | None = None) -> None:
    get(db, tenant, verification)  # Its contract may have been deleted just now.
    sql = "INSERT OR IGNORE INTO stages (verification, key, tenant, implementation) VALUES (?, ?, ?, ?)"
    db.run(sql, verification, key, tenant, implementation)


def settle(
    db: Db, tenant: str, verification: str, key: str, verdict: Verdict, run: str | None = None
) -> None:
    reach(db, tenant, verification, key)
    db.run(
        "UPDATE stages SET verdict = ?, run = ? WHERE verification = ? AND key = ? AND tenant = ? AND verdict IS NULL",
        *(verdict.model_dump_json(), run, verification, key, tenant),
    )


def reached(db: Db, tenant: str, verification: str) -> dict[str, StageRecord]:
    rows = db.all(
        "SELECT * FROM stages WHERE verification = ? AND tenant = ? ORDER BY rowid", verification, tenant
    )
    return {
        row["key"]: StageRecord(
            row["implementation"], row["run"], row["verdict"] and Verdict.model_validate_json(row["verdict"])
        )
        for row in rows
    }
