"""What a check reports, and the rule that turns it into a status."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from pinfold.protocols.endings import Ending
from pinfold.protocols.gate import javascript
from pinfold.protocols.problems import Problem

MAX_REPORT_BYTES = 8 * 1024 * 1024
#: Limits on all of a gate's reports together, which are held in memory until the transcript is written.
MAX_TESTS = 100_000
MAX_NAME_CHARACTERS = 16_000_000
MAX_NAMES_IN_REASON = 5
MAX_SHOWN_NAME = 200


class Mark(StrEnum):
    """A test's status."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Status(StrEnum):
    """A check's status."""

    PASSED = "passed"
    FAILED = "failed"
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class Reported:
    """One test of a report."""

    name: str
    status: Mark


_MARKS = {"passed": Mark.PASSED, "pass": Mark.PASSED, "failed": Mark.FAILED, "fail": Mark.FAILED}


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _reported(item: Any, key: str) -> Reported:
    name = javascript.string(item[key]) if isinstance(item, dict) and key in item else "undefined"
    status = _member(item, "status")
    return Reported(name, _MARKS.get(status, Mark.SKIPPED) if isinstance(status, str) else Mark.SKIPPED)


def read_report(data: bytes) -> list[Reported]:
    """The tests of a report in either format, in the transcript's order. Raises Unreadable."""
    document = javascript.parse(data)
    if isinstance(files := _member(document, "testResults"), list):
        tests = [
            _reported(item, "title" if _member(item, "fullName") is None else "fullName")
            for file in files
            for item in _items(_member(file, "assertionResults"))
        ]
    else:
        tests = [_reported(item, "name") for item in _items(_member(document, "tests"))]
    return sorted(tests, key=lambda test: javascript.order(test.name))


class Allowance:
    """Counts one gate's tests against their limits."""

    def __init__(self) -> None:
        self._tests = self._characters = 0

    def spend(self, tests: Sequence[Reported]) -> None:
        self._tests += len(tests)
        self._characters += sum(len(test.name) for test in tests)
        if self._tests > MAX_TESTS or self._characters > MAX_NAME_CHARACTERS:
            limits = f"{MAX_TESTS:,} tests or {MAX_NAME_CHARACTERS:,} characters of names"
            raise Problem(422, "too_large", f"The checks report over {limits} in all. Group their tests.")


def _listing(names: Iterable[str]) -> str:
    ordered = sorted(names, key=javascript.order)
    shown = ", ".join(repr(name[:MAX_SHOWN_NAME]) for name in ordered[:MAX_NAMES_IN_REASON])
    return shown + (f" and {more} more" if (more := len(ordered) - MAX_NAMES_IN_REASON) > 0 else "")


def _shortfall(tests: Sequence[Reported], expected: frozenset[str] | None) -> str | None:
    if failed := [test.name for test in tests if test.status is Mark.FAILED]:
        return f"these tests failed: {_listing(failed)}"
    if not tests:
        return "the check reported no tests at $LAUNCHPAD_GATE_OUT"
    skipped = [test.name for test in tests if test.status is Mark.SKIPPED]
    if len(skipped) == len(tests):
        return "every test was skipped"
    if expected is None:
        return None
    counts = Counter(test.name for test in tests)
    findings = (
        ("check.json lists tests that the report lacks", expected - counts.keys()),
        ("the report has tests that check.json does not list", counts.keys() - expected),
        ("the report names these tests more than once", [name for name in counts if counts[name] > 1]),
        ("these listed tests were skipped", skipped),
    )
    return "; ".join(f"{finding}: {_listing(names)}" for finding, names in findings if names) or None


def judge(
    ending: Ending, exit_code: int | None, tests: Sequence[Reported], expected: frozenset[str] | None
) -> tuple[Status, str | None]:
    """The pass rule: a check's status and, unless it passed, the reason."""
    if ending is Ending.TIMEOUT:
        return Status.TIMEOUT, "the check ran past its timeoutSeconds"
    if ending is Ending.OUT_OF_DISK:
        return Status.FAILED, "the check wrote more than the runner's disk holds"
    if ending is Ending.SIGNALED:
        return Status.FAILED, "a signal ended the check"
    if exit_code is None:
        if ending is Ending.OUT_OF_MEMORY:
            return Status.FAILED, "the check was killed at the runner's memory limit"
        return Status.ERROR, "the check gave no exit status"
    reasons = [_shortfall(tests, expected), exit_code and f"the command exited {exit_code}"]
    reason = "; ".join(reason for reason in reasons if reason)
    return (Status.FAILED, reason) if reason else (Status.PASSED, None)
