"""What a check's ending and its `result.json` mean.

A fault of the checker or of the machinery is `error`, never a finding about the submission.
"""

import sys
from typing import Any

from pinfold.protocols.api.runs import Result, ResultKind, Verdict
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.text import Unreadable, parse_json

MAX_RESULT_BYTES = 2 * MB
MAX_REASON_CHARACTERS = 4000
MAX_FINDINGS = 1000


_KEYS = ("result", "reason", "score", "findings")
_CHECKER_RESULTS = (Result.VERIFIED, Result.REFUTED, Result.INCONCLUSIVE)
#: For each ending, the result and the advice to give.
_BY_ENDING = {
    Ending.EXITED: (Result.ERROR, "See its log."),
    Ending.SIGNALED: (Result.ERROR, "See its log."),
    Ending.TIMEOUT: (Result.INCONCLUSIVE, "limits.timeout_seconds sets how long it may run."),
    Ending.OUT_OF_MEMORY: (Result.INCONCLUSIVE, "limits.memory_mb sets how much it gets."),
    Ending.OUT_OF_DISK: (Result.INCONCLUSIVE, "limits.disk_mb sets how much space it gets."),
    Ending.LOST: (Result.ERROR, ""),
    Ending.FAILED_TO_START: (Result.ERROR, ""),
}


def error(reason: str) -> Verdict:
    return Verdict(result=Result.ERROR, reason=reason[:MAX_REASON_CHARACTERS])


def ended_cleanly(exit: Exit) -> bool:
    """Whether the checker exited 0. Only then does `result.json` count."""
    return exit.ending is Ending.EXITED and exit.exit_code == 0


def from_ending(exit: Exit) -> Verdict | None:
    """The verdict of a check that did not end cleanly. A cancelled one has none."""
    if exit.ending is Ending.CANCELLED:
        return None
    result, advice = _BY_ENDING[exit.ending]
    if exit.host_fault and result is Result.INCONCLUSIVE:
        advice = ""  # A higher limit would not have helped.
    reason = f"{exit.describe('The checker')} {advice}".strip()
    return Verdict(result=result, reason=reason[:MAX_REASON_CHARACTERS])


def broken_rule(document: Any, kind: ResultKind) -> str | None:
    """The first rule that a result breaks, worded to follow the result's name."""
    if not isinstance(document, dict):
        return 'must be an object, such as {"result": "verified"}'
    for key in document:
        if key not in _KEYS:
            return f"has the unknown key {key[:80]!r}; only result, reason, score and findings are allowed"
    if document.get("result") not in _CHECKER_RESULTS:
        return 'needs a result of "verified", "refuted" or "inconclusive"'
    reason, findings = document.get("reason", ""), document.get("findings", [])
    if not isinstance(reason, str) or len(reason) > MAX_REASON_CHARACTERS:
        return f"has a reason that is not a string of at most {MAX_REASON_CHARACTERS} characters"
    if not isinstance(findings, list) or len(findings) > MAX_FINDINGS:
        return f"has findings that are not an array of at most {MAX_FINDINGS} items"
    if "score" not in document:
        return None
    if kind is not ResultKind.SCORE:
        return "has a score, but the stage's result_kind is pass_fail; leave the score out"
    if document["result"] != Result.VERIFIED:
        return "has a score, which only a verified result may have; leave the score out"
    if type(document["score"]) not in (int, float) or not abs(document["score"]) <= sys.float_info.max:
        return "has a score that is not a finite number"
    return None


def from_result(data: bytes, kind: ResultKind) -> Verdict:
    """The verdict of a check that ended cleanly and wrote `data` as its `result.json`."""
    try:
        document = parse_json(data)
    except Unreadable as fault:
        return error(f"result.json {fault}.")
    if rule := broken_rule(document, kind):
        return error(f"result.json {rule}.")
    return Verdict.model_validate(document)
