import hashlib
import json

import pytest

from pinfold.protocols.gate.rounds import Check, harness_digest, read_check, select_checks
from pinfold.protocols.problems import Problem


def test_earlier_rounds_run_in_numeric_order_and_later_ones_wait():
    names = ["10", "2", "11", "1", "03", "x"]
    files = {f".launchpad/checks/round-{name}/check.json": b'{"run": "true"}' for name in names}
    files[".launchpad/checks/round-4/run.mjs"] = b""
    files[".launchpad/checks/round-5/lib/check.json"] = b"{}"
    assert select_checks(files, 10) == [Check(n, f"round-{n}", "true") for n in (1, 2, 10)]


@pytest.mark.parametrize(("count", "size", "cause"), [(1001, 0, "1000 rounds"), (5, 1 << 20, "bytes")])
def test_too_many_rounds_or_too_much_check_json_is_refused(count, size, cause):
    files = {f".launchpad/checks/round-{number}/check.json": b" " * size for number in range(count)}
    with pytest.raises(Problem, match=cause):
        select_checks(files, count)


def test_the_digest_covers_paths_and_contents_in_utf16_order():
    files = {"\uff5e": b"3", "\U0001f600": b"2", "a": b"1"}
    assert (
        harness_digest(files) == hashlib.sha256("a\0001\0\U0001f600\0002\0\uff5e\0003\0".encode()).hexdigest()
    )


def test_a_listed_test_counts_once_and_unknown_keys_are_ignored():
    data = b'{"name": "one", "run": "x", "timeoutSeconds": 1.5, "tests": ["a", "a", 7], "more": 1}'
    assert read_check(1, data) == Check(1, "one", "x", 1.5, frozenset({"a", "7"}))


@pytest.mark.parametrize(
    ("given", "seconds"), [(None, 600), (601, 600), ("30", 30), (0, 0), (-1, 0), ("soon", 0), ({}, 0)]
)
def test_a_timeout_is_at_most_the_runners(given, seconds):
    assert (
        read_check(1, json.dumps({"run": "x", "timeoutSeconds": given}).encode()).timeout_seconds == seconds
    )


@pytest.mark.parametrize(
    ("data", "name", "why"),
    [
        (b"{", "round-3", "round-3/check.json is not valid JSON"),
        (b"[]", "round-3", 'needs "run"'),
        (b'{"name": "kept", "run": ["node"]}', "kept", 'needs "run"'),
        (b'{"run": "a\\u0000b"}', "round-3", "NUL"),
    ],
)
def test_a_bad_check_json_keeps_its_place_and_says_why(data, name, why):
    check = read_check(3, data)
    assert check.name == name
    assert why in check.fault
