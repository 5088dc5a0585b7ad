"""Whether a round's checks tell good entries from bad ones, judged from their transcripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.gate.javascript import order, well_formed
from pinfold.protocols.gate.reports import Mark, Status


@dataclass(frozen=True, slots=True)
class Trial:
    """One entry's gate."""

    name: str
    #: The parsed transcript.
    transcript: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Row:
    round: int
    #: None for the check as a whole.
    test: str | None
    #: The test's status in each trial, or None where the trial did not report it.
    statuses: list[str | None]


@dataclass(frozen=True, slots=True)
class Proof:
    entries: list[str]
    results: list[str]
    rows: list[Row]
    #: Each is a reason not to open the round.
    flaws: list[str]
    notes: list[str]


def _statuses(trial: Trial) -> dict[tuple[int, str | None], str]:
    found: dict[tuple[int, str | None], str] = {}
    for check in trial.transcript["checks"]:
        found[check["round"], None] = check["status"]
        for test in check["tests"]:
            key = check["round"], well_formed(test["name"])
            if found.get(key) != Mark.FAILED:
                found[key] = test["status"]
    return found


def prove(base: Trial, reference: Trial, broken: Sequence[Trial]) -> Proof:
    trials = [base, reference, *broken]
    columns = [_statuses(trial) for trial in trials]
    keys = sorted(set[tuple[int, str | None]]().union(*columns), key=lambda k: (k[0], order(k[1] or "")))
    rows = [Row(*key, [column.get(key) for column in columns]) for key in keys]
    current = base.transcript["round"]
    flaws, notes = [], []
    if (current, None) not in columns[0]:
        flaws.append(f"the base has no check for round {current}")
    for row in rows:
        if row.test is None or row.statuses[0] != Mark.PASSED:
            continue
        finding = f"{row.test!r} of round {row.round} passes on the base"
        if row.round == current:
            flaws.append(f"{finding}, so it tests nothing")
        else:
            notes.append(f"{finding}, which is right only if the base already solves that round")
    if reference.transcript["harnessTouched"]:
        flaws.append(f"the reference {reference.name!r} changes the checks; rebase it on the base")
    for check in reference.transcript["checks"]:
        if check["status"] != Status.PASSED:
            flaws.append(f"the reference {reference.name!r} does not pass round {check['round']}")
    for trial in broken:
        if trial.transcript["result"] == "pass":
            flaws.append(f"the broken entry {trial.name!r} survives: every check passes it")
        elif trial.transcript["harnessTouched"]:
            notes.append(f"the broken entry {trial.name!r} changes the checks, which alone fails it")
        elif all(check["status"] == Status.ERROR for check in trial.transcript["checks"]):
            flaws.append(f"the broken entry {trial.name!r} was never tested: every check is an error")
    if not broken:
        notes.append("no broken entry was tried")
    return Proof([t.name for t in trials], [t.transcript["result"] for t in trials], rows, flaws, notes)
