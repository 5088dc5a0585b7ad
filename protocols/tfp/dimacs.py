"""DIMACS CNF formulas and the assignments that solvers print.

This runs inside the SAT builtin's sandbox, so it imports only the standard library.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MAX_SHOWN_LITERALS = 20

_LITERAL = re.compile(r"[-+]?[0-9]{1,18}")
_HEADER = re.compile(r"p\s+cnf\s+([0-9]{1,18})\s+([0-9]{1,18})", re.IGNORECASE)
_STATUS = re.compile(r"(s\s+)?(?P<status>(UN)?SAT(ISFIABLE)?|UNKNOWN|INDET(ERMINATE)?)", re.IGNORECASE)
_VALUES = re.compile(r"v(\s|$)")


class Malformed(ValueError):
    """The input cannot be read, so nothing is known about the submission."""


@dataclass(frozen=True, slots=True)
class Clause:
    number: int
    line: int
    literals: list[int]


def _content(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, raw in enumerate(lines, 1):
        # DOS editors end a file with Ctrl-Z.
        line = raw.strip().rstrip("\x1a")
        if line and line[0] not in "cC":
            yield number, line


def _literals(text: str, noun: str, line: int) -> list[int]:
    words = text.split()
    for word in words:
        if not _LITERAL.fullmatch(word):
            raise Malformed(f"The {noun} has {word[:40]!r} on line {line}, where a whole number belongs.")
    return [int(word) for word in words]


class Formula:
    """A CNF formula. It is read as a stream, so its size does not count against the checker's memory."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = _content(lines)
        number, line = next(self._lines, (1, ""))
        if not (header := _HEADER.fullmatch(line)):
            raise Malformed(f"The formula needs the header 'p cnf VARIABLES CLAUSES' on line {number}.")
        self.variables, self.clauses = int(header[1]), int(header[2])

    def __iter__(self) -> Iterator[Clause]:
        count = start = 0
        literals: list[int] = []
        for number, line in self._lines:
            # SATLIB's files end with "%" and then a stray "0".
            if line.startswith("%"):
                break
            for literal in _literals(line, "formula", number):
                if abs(literal) > self.variables:
                    raise Malformed(
                        f"The formula uses variable {abs(literal)} on line {number}, "
                        f"but its header declares {self.variables}."
                    )
                if not literals:
                    start = number
                if literal:
                    literals.append(literal)
                else:
                    count += 1
                    yield Clause(count, start, literals)
                    literals = []
        if literals:
            count += 1
            yield Clause(count, start, literals)
        # A formula that was cut short would otherwise verify a wrong assignment.
        if count != self.clauses:
            raise Malformed(f"The formula has {count} clauses, but its header declares {self.clauses}.")


def _from_json(text: str) -> list[int]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as fault:
        raise Malformed(f"The assignment is not a valid JSON list: {fault}.") from None
    if values and all(type(value) is bool for value in values):
        return [variable if value else -variable for variable, value in enumerate(values, 1)]
    if not all(type(value) is int for value in values):
        raise Malformed("The assignment's JSON list must hold only literals, or only true and false.")
    return list(values)


def _from_lines(text: str) -> list[int]:
    lines = []
    for number, line in _content(re.split(r"\r\n?|\n", text)):
        if not (status := _STATUS.fullmatch(line)):
            lines.append((number, line))
        elif not status["status"].upper().startswith("SAT"):
            raise Malformed(f"The assignment says {status['status']} on line {number} and gives no values.")
    # Around its "v" lines a solver may print anything.
    lines = [(number, line[1:]) for number, line in lines if _VALUES.match(line)] or lines
    if not lines:
        raise Malformed("The assignment is empty; give literals such as 'v 1 -2 3 0'.")
    return [
        each for number, line in lines for each in _literals(line.replace(",", " "), "assignment", number)
    ]


def read_assignment(text: str) -> set[int]:
    """The true literals, from solver `v` lines, bare literals or a JSON list."""
    literals = _from_json(text) if text.lstrip().startswith("[") else _from_lines(text)
    if literals and literals[-1] == 0:
        literals.pop()
    if 0 in literals or (len(literals) > 1 and set(literals) == {1}):
        raise Malformed(
            "The assignment looks like a row of bits, or like several assignments; "
            "give one list of literals, such as '1 -2 3 0'."
        )
    return set(literals)


def _falsified(clause: Clause, true: set[int]) -> str:
    shown = " ".join(map(str, clause.literals[:MAX_SHOWN_LITERALS]))
    more = " ..." if len(clause.literals) > MAX_SHOWN_LITERALS else ""
    unset = next((abs(literal) for literal in clause.literals if -literal not in true), None)
    state = "is falsified" if unset is None else f"is not satisfied, and variable {unset} has no value"
    return f"Clause {clause.number} ({shown}{more}) on line {clause.line} {state}."


def refutation(formula: Formula, true: set[int]) -> str | None:
    """Say why the assignment fails the formula, or return None. A partial one passes if it satisfies every clause."""
    first, count = "", 0
    for clause in formula:
        if true.isdisjoint(clause.literals):
            first = first or _falsified(clause, true)
            count += 1
    if both := min((literal for literal in true if literal > 0 and -literal in true), default=0):
        return f"The assignment makes variable {both} both true and false."
    if (highest := max(map(abs, true), default=0)) > formula.variables:
        return f"The assignment sets variable {highest}, but the formula has only {formula.variables}."
    if count > 1:
        return f"{first} In all, {count} of {formula.clauses} clauses are not satisfied."
    return first or None
