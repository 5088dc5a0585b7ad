"""Verifications, and the stages that each has reached."""

import sqlite3
from dataclasses import dataclass

from pinfold.protocols.api.contracts import Score, VerificationState
from pinfold.protocols.api.runs import Verdict
from pinfold.protocols.problems import not_found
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
    """With `participant`, anyone else's is not found."""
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


def unfinished(db: Db, tenant: str, contract: str) -> list[str]:
    sql = "SELECT id FROM verifications WHERE contract = ? AND tenant = ? AND state IN (?, ?)"
    states = (VerificationState.RUNNING, VerificationState.AWAITING_RESULT)
    return [row[0] for row in db.all(sql, contract, tenant, *states)]


def move(
    db: Db, tenant: str, verification: str, state: VerificationState, verdict: Verdict | None = None
) -> None:
    """A finished or cancelled one stays as it is."""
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
