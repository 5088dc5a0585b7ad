"""What the daemon takes from a worker as the results of a plan's steps."""

import msgspec
import pytest
from msgspec.structs import replace

from pinfold.protocols.endings import Ending, Exit, StepEnding, Usage
from pinfold.protocols.worker import replies
from pinfold.protocols.worker.facts import Chunk, FileInfo, FileKind
from pinfold.protocols.worker.link import BadMessage
from pinfold.protocols.worker.replies import MAX_DETAIL_CHARACTERS, MAX_USAGE, StepLines
from pinfold.protocols.worker.steps import Captured, Interactor, Step, StepResult

HEAD_BYTES, OUTPUT_BYTES, KEPT_BYTES = 256, 1000, 1500
STEP = Step(("true",), "/", 64, OUTPUT_BYTES)
JUDGED = replace(STEP, interactor=Interactor(("judge",), {}, {}))
PASSED, END = StepResult(StepEnding.EXITED, 0), Exit(Ending.EXITED, 0)


def line(result=PASSED, **fields):
    return msgspec.json.encode(replace(result, **fields)) + b"\n"


@pytest.mark.parametrize("head_bytes", [HEAD_BYTES, 2**20])
def test_the_largest_true_result_is_taken_however_it_is_split(head_bytes):
    stream = Captured(bytes(head_bytes), 2**30)
    usage, detail = Usage(*[MAX_USAGE - 1] * 3), "\0" * MAX_DETAIL_CHARACTERS
    one = StepResult(StepEnding.FAILED_TO_START, 255, 255, detail, usage, stream, stream, False)
    both = replace(one, interactor=one, interactor_ended_first=False)
    lines = StepLines([replace(JUDGED, output_bytes=2**30)] * 2, head_bytes, 0)
    data = line(both) + line()
    assert lines.take(Chunk(data[:7])) == []
    assert lines.take(Chunk(data[7:-1])) == [both]
    assert lines.take(Chunk(data[-1:], END)) == [PASSED]


FULL = Captured(b"", OUTPUT_BYTES, in_file=True)
UNTRUE = {
    "one too many": (Chunk(line() * 3), "more results"),
    "bytes after the last": (Chunk(line() * 2 + b" "), "more results"),
    "one too few": (Chunk(line(), END), "fewer results"),
    "half of the last": (Chunk(line() + line()[:-9], END), "fewer results"),
    "a line without end": (Chunk(b" " * 100_000), "too long"),
    "junk": (Chunk(b"\xff\n"), "malformed"),
    "deep nesting": (Chunk(b'{"interactor":' * 1500 + b"\n"), "malformed"),
    "a long head": (Chunk(line(stdout=Captured(bytes(HEAD_BYTES + 1), OUTPUT_BYTES))), "more than was asked"),
    "a head past its stream": (Chunk(line(stderr=Captured(b"ab", 1))), "cannot be true"),
    "a long stream": (Chunk(line(stderr=Captured(b"", OUTPUT_BYTES + 1))), "more than was asked"),
    "too much in files": (Chunk(line(stdout=FULL) * 2), "more than was asked"),
    "a long detail": (Chunk(line(detail="x" * (MAX_DETAIL_CHARACTERS + 1))), "more than was asked"),
    "an impossible code": (Chunk(line(exit_code=256)), "cannot be true"),
    "an impossible usage": (Chunk(line(interactor=replace(PASSED, usage=Usage(2**63)))), "cannot be true"),
    "an unasked interactor": (Chunk(line() + line(interactor=PASSED)), "more than was asked"),
    "two interactors": (Chunk(line(interactor=replace(PASSED, interactor=PASSED))), "more than was asked"),
}


@pytest.mark.parametrize("case", UNTRUE)
def test_results_that_the_plan_did_not_ask_for_are_refused(case):
    chunk, reason = UNTRUE[case]
    with pytest.raises(BadMessage, match=reason):
        StepLines([JUDGED, STEP], HEAD_BYTES, KEPT_BYTES).take(chunk)


def test_a_file_of_negative_size_cannot_make_room_for_other_outputs():
    files = [FileInfo(b"a", FileKind.FILE, size) for size in (0, -1)]
    with pytest.raises(BadMessage, match="cannot be true"):
        replies.check("find_files", ("/workspace", ["*"], 10), files)
