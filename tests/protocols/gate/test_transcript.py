import pytest

from pinfold.protocols.gate.reports import Mark, Reported, Status
from pinfold.protocols.gate.transcript import Checked, Transcript

PASSED = Checked(1, "é", Status.PASSED, [Reported("a\n\ud800", Mark.PASSED)])


def transcript(checks, touched=False):
    return Transcript("pod", 2, "b", "c", "t", "d", touched, "img", checks)


def test_the_bytes_are_the_platforms():
    assert transcript([PASSED]).encode().decode() == (
        '{"base":"b","bundleHash":"t","checks":[{"name":"é","round":1,"status":"passed",'
        '"tests":[{"name":"a\\n\\ud800","status":"passed"}]}],"commit":"c","harnessDigest":"d",'
        '"harnessTouched":false,"project":"pod","protocol":"launchpad-gate/1","result":"pass","round":2,'
        '"runner":{"cpus":2,"image":"img","memory":"2g","network":"none","pids":512,"readOnly":true,'
        '"timeoutSeconds":600,"user":"1000:1000"}}'
    )


@pytest.mark.parametrize(
    ("checks", "touched"), [([], False), ([PASSED], True), ([PASSED, Checked(2, "b", Status.ERROR)], False)]
)
def test_a_gate_fails_with_no_check_touched_checks_or_one_that_did_not_pass(checks, touched):
    assert transcript(checks, touched).result == "fail"
