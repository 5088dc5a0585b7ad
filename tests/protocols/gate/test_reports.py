import json
import random

import pytest

from pinfold.protocols.endings import Ending
from pinfold.protocols.gate.reports import Allowance, Mark, Reported, judge, read_report
from pinfold.protocols.problems import Problem


def read(document):
    return [(test.name, test.status) for test in read_report(json.dumps(document).encode())]


def test_a_plain_report_takes_aliases_and_sorts_stably():
    given = [("b", "pass"), ("a", "todo"), ("b", "fail"), ("b", "passed"), ("A", ["passed"])]
    assert read({"tests": [{"name": name, "status": status} for name, status in given]}) == [
        ("A", "skipped"),
        ("a", "skipped"),
        ("b", "passed"),
        ("b", "failed"),
        ("b", "passed"),
    ]


def test_a_vitest_report_gives_full_names_else_titles():
    results = [{"fullName": "suite z", "title": "z", "status": "passed"}, {"title": "a", "status": "pending"}]
    document = {"testResults": [{"assertionResults": results}, {}], "tests": [{"name": "ignored"}]}
    assert read(document) == [("a", "skipped"), ("suite z", "passed")]


@pytest.mark.parametrize("data", [b"null", b'{"tests": {}}'])
def test_a_report_of_another_shape_has_no_tests(data):
    assert read_report(data) == []


def test_what_would_fill_the_memory_stops_the_gate_and_is_not_called_unreadable():
    with pytest.raises(Problem, match="commas and brackets"):
        read_report(b"[%s[]]" % (b"[]," * 500_000))
    allowance, long = Allowance(), [Reported("n" * 8_000_001, Mark.PASSED)]
    allowance.spend(long)
    with pytest.raises(Problem, match="characters of names"):
        allowance.spend(long)


def test_no_report_of_any_shape_breaks_the_reader():
    rng = random.Random(4)
    keys = ["tests", "testResults", "assertionResults", "name", "fullName", "title", "status"]

    def value(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice([None, 1, "passed", "\ud800", True])
        if depth % 2:
            return {key: value(depth - 1) for key in rng.sample(keys, 3)}
        return [value(depth - 1) for _ in range(2)]

    names = [name for _ in range(300) for name, _ in read(value(5))]
    assert len(names) > 100
    assert all(isinstance(name, str) for name in names)


@pytest.mark.parametrize(
    ("code", "report", "listed", "why"),
    [
        (0, "a+", None, None),
        (0, "a+ b?", None, None),
        (0, "a+ a+", None, None),
        (0, "a+ b+", "ba", None),
        (0, "", None, "reported no tests"),
        (0, "a?", None, "every test was skipped"),
        (0, "a+ b-", None, "failed: 'b'"),
        (3, "a+", None, "exited 3"),
        (0, "a+", "ab", "lacks: 'b'"),
        (0, "a+ b+", "a", "does not list: 'b'"),
        (0, "a+", "", "does not list: 'a'"),
        (0, "a+ a+", "a", "more than once: 'a'"),
        (0, "a+ b?", "ab", "skipped: 'b'"),
    ],
)
def test_the_pass_rule(code, report, listed, why):
    marks = {"+": Mark.PASSED, "-": Mark.FAILED, "?": Mark.SKIPPED}
    tests = [Reported(name, marks[sign]) for name, sign in report.split()]
    status, reason = judge(Ending.EXITED, code, tests, None if listed is None else frozenset(listed))
    assert status == ("failed" if why else "passed")
    assert why in reason if why else reason is None


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        (Ending.TIMEOUT, None, "timeout"),
        (Ending.SIGNALED, None, "failed"),
        (Ending.OUT_OF_DISK, 0, "failed"),
        (Ending.OUT_OF_MEMORY, None, "failed"),
        (Ending.OUT_OF_MEMORY, 0, "passed"),
        (Ending.LOST, None, "error"),
    ],
)
def test_a_green_report_passes_only_with_a_clean_exit(ending, code, status):
    assert judge(ending, code, [Reported("a", Mark.PASSED)], None)[0] == status
