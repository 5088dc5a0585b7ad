"""A guest's ending and log are the same whatever its input is."""

import pytest

from tests.support.guests import QUICK, output, shell


@pytest.mark.slow
def test_a_child_that_runs_out_of_memory_is_not_hidden_by_its_parents_exit(client):
    script = 'python3 -c "bytearray(2*10**9)"; exit 0'
    run, _ = shell(client, script, stdin={"text": ""})
    assert run.outcome.ending == "out_of_memory"


@pytest.mark.parametrize(
    "stdin", [None, {"text": ""}, {"text": "x" * 200_000}], ids=["none", "empty", "large"]
)
def test_alternating_lines_to_stdout_and_stderr_stay_in_order(client, stdin):
    script = "for n in $(seq 0 2 998); do echo $n; echo $((n + 1)) >&2; done"
    assert output(shell(client, script, stdin=stdin, limits=QUICK)).split() == [str(n) for n in range(1000)]


def test_a_sigxfsz_that_the_guest_sends_itself_is_not_a_full_disk(client):
    outcome = shell(client, "kill -XFSZ $$")[0].outcome
    assert (outcome.ending, outcome.signal) == ("signaled", 25)
