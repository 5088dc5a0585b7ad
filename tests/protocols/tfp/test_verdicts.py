import json

import pytest

from pinfold.protocols.api.runs import ResultKind
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.tfp.verdicts import ended_cleanly, from_ending, from_result


@pytest.mark.parametrize(
    ("exit", "result"),
    [
        (Exit(Ending.EXITED, exit_code=1), "error"),
        (Exit(Ending.EXITED, exit_code=137), "error"),
        (Exit(Ending.SIGNALED, signal=11), "error"),
        (Exit(Ending.TIMEOUT), "inconclusive"),
        (Exit(Ending.OUT_OF_DISK, exit_code=0), "inconclusive"),
        (Exit(Ending.OUT_OF_MEMORY, exit_code=0), "inconclusive"),
        (Exit(Ending.LOST), "error"),
        (Exit(Ending.FAILED_TO_START, detail="No {such} file."), "error"),
    ],
)
def test_an_unclean_ending_decides_the_verdict(exit, result):
    assert not ended_cleanly(exit)
    assert from_ending(exit).result == result
    assert from_ending(exit).reason.startswith(exit.detail or "The checker ")


@pytest.mark.parametrize(
    ("exit", "reason"),
    [
        (
            Exit(Ending.OUT_OF_MEMORY, detail="It used all of its memory."),
            "The checker used all of its memory. limits.memory_mb sets how much it gets.",
        ),
        (
            Exit(Ending.TIMEOUT, detail="It was still running after 2 seconds."),
            "The checker was still running after 2 seconds. limits.timeout_seconds sets how long it may run.",
        ),
        (
            Exit(Ending.OUT_OF_DISK, detail="It kept writing on a full host.", host_fault=True),
            "The checker kept writing on a full host.",
        ),
        (Exit(Ending.LOST, detail="The sandbox was killed."), "The sandbox was killed."),
        (Exit(Ending.EXITED, exit_code=3), "The checker exited with status 3. See its log."),
    ],
)
def test_a_reason_says_what_happened_once(exit, reason):
    assert from_ending(exit).reason == reason


def test_a_cancelled_check_has_no_verdict():
    assert from_ending(Exit(Ending.CANCELLED)) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_result_at_every_limit_is_taken_as_written(encoding):
    written = {"result": "verified", "reason": "é" * 4000, "score": 0, "findings": [{"n": 1}] * 1000}
    data = json.dumps(written, ensure_ascii=False).encode(encoding)
    assert from_result(data, ResultKind.SCORE).model_dump(mode="json") == written


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON at line 1"),
        ("[]", "must be an object"),
        ("{}", "needs a result"),
        ('{"result": "error"}', "needs a result"),
        ('{"result": ["verified"]}', "needs a result"),
        ('{"result": "refuted", "result": "verified"}', "twice"),
        ('{"result": "verified", "summary_text": ""}', "unknown key 'summary_text'"),
        ('{"result": "verified", "reason": 5}', "reason"),
        (json.dumps({"result": "verified", "reason": "x" * 4001}), "4000"),
        (json.dumps({"result": "verified", "findings": [0] * 1001}), "1000"),
        ('{"result": "verified", "findings": {}}', "findings"),
        ('{"result": "refuted", "score": 0}', "only a verified"),
        ('{"result": "inconclusive", "score": 0}', "only a verified"),
        *[
            (f'{{"result": "verified", "score": {score}}}', "finite number")
            for score in ("NaN", "-Infinity", "1e999", "9" * 400, "true", '"1"', "null")
        ],
        ("[" * 5000, "nested"),
    ],
    ids=lambda value: value[:50],
)
def test_a_result_against_a_rule_is_an_error_that_names_it(text, cause):
    verdict = from_result(text.encode(), ResultKind.SCORE)
    assert (verdict.result, verdict.score) == ("error", None)
    assert cause in verdict.reason


def test_a_pass_fail_stage_takes_no_score():
    assert from_result(b'{"result": "verified", "score": 1}', ResultKind.PASS_FAIL).result == "error"
    assert from_result(b'{"result": "verified"}', ResultKind.PASS_FAIL).result == "verified"
