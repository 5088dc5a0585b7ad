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


def judge(daemon, folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    argv = [sys.executable, EXAMPLE / "judge.py", "builtin:python", ".", "a.py"]
    done = subprocess.run(argv, cwd=folder, env=daemon.environment(), capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_right_solution_is_accepted_however_the_package_was_saved(daemon, tmp_path):
    files = {
        "problem.yaml": b'validator_flags:\nlimits: {time_limit: "1", memory: "64"}',
        "a.py": b"print('yes' if int(input()) < int(input()) else 'no')",
    }
    for encoding, newline in (("utf-8-sig", "\r"), ("utf-16", "\r\n")):
        files[f"data/secret/{encoding}.in"] = f"1{newline}2{newline}".encode(encoding)
        files[f"data/secret/{encoding}.ans"] = f"YES{newline}".encode(encoding)
    assert judge(daemon, tmp_path, files) == "a.py AC\n"


@pytest.mark.slow
def test_a_fault_of_the_package_is_not_the_solutions(daemon, tmp_path):
    files = {
        "problem.yaml": b"validation: custom interactive\nlimits: {memory: 64}",
        "output_validators/v.py": b"1 / 0",
        "data/secret/1.in": b"",
        "data/secret/1.ans": b"",
        "a.py": b"input()",
    }
    assert judge(daemon, tmp_path, files) == "a.py JE on 1\n"
    said = judge(daemon, tmp_path, {"problem.yaml": b"limits:\n\tmemory: 64"})
    assert said.startswith("Could not judge")
    assert '"problem.yaml", line 2' in said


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
