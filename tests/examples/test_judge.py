import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import toolchains

EXAMPLE = Path(__file__).parents[2] / "examples/judge"
VERDICTS = {
    "sums": {
        "right": "AC",
        "overflow": "WA on large",
        "total": "WA on 1",
        "counting": "TLE on large",
        "large": "MLE on 1",
        "crash": "RTE on 1",
        "flood": "OLE on 1",
    },
    "guess": {"halving": "AC", "counting": "WA on 1", "peeking": "RTE on 1", "waiting": "TLE on 1"},
}


def test_the_judge_is_under_a_hundred_lines():
    assert len((EXAMPLE / "judge.py").read_text().splitlines()) < 100


@pytest.mark.system
def test_every_solution_gets_its_verdict_beside_twice_as_many_busy_loops_as_cores(daemon, client):
    image = toolchains.image(client, "gcc")
    with ExitStack() as loops:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            loops.callback(loops.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        for problem, verdicts in VERDICTS.items():
            solutions = sorted(EXAMPLE.glob(f"{problem}/submissions/*/*"))
            argv = [sys.executable, EXAMPLE / "judge.py", image, EXAMPLE / problem, *solutions]
            done = subprocess.run(
                argv, env=daemon.environment(client.link.token), capture_output=True, text=True
            )
            assert done.stdout.splitlines() == [f"{path} {verdicts[path.stem]}" for path in solutions], (
                done.stderr
            )
