"""tfp-builtin/sat-assignment-check:1. Does the assignment satisfy the formula?"""

from collections.abc import Iterator
from typing import Any

from pinfold.daemon.areas.checks.builtins.run import input_path, open_text, write_result
from pinfold.protocols.tfp.dimacs import Formula, Malformed, read_assignment, refutation


def _lines(path: str, noun: str) -> Iterator[str]:
    try:
        # Comments come in any encoding; a stray byte anywhere else still fails as a number.
        with open_text(path, errors="replace") as file:
            yield from file
    except Exception as fault:  # Each decompressor has errors of its own.
        raise Malformed(f"The {noun} cannot be read: {fault}.") from None


def judge(assignment_path: str, formula_path: str) -> dict[str, Any]:
    try:
        true = read_assignment("".join(_lines(assignment_path, "assignment")))
        formula = Formula(_lines(formula_path, "formula"))
        if reason := refutation(formula, true):
            return {"result": "refuted", "reason": reason}
    except Malformed as fault:
        return {"result": "inconclusive", "reason": str(fault)}
    return {"result": "verified", "reason": f"The assignment satisfies all {formula.clauses} clauses."}


if __name__ == "__main__":
    write_result(judge(input_path("artifacts", "assignment"), input_path("reference", "formula")))
