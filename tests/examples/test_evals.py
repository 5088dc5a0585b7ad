import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/evals"


@pytest.mark.slow
def test_only_right_samples_pass_though_the_file_was_saved_by_powershell(daemon, tmp_path):
    samples = tmp_path / "samples.jsonl"
    samples.write_text((EXAMPLE / "samples.jsonl").read_text(), "utf-16", newline="\r\n")
    argv = [sys.executable, EXAMPLE / "score.py", EXAMPLE / "problems.jsonl", samples]
    done = subprocess.run(argv, env=daemon.environment(), capture_output=True, text=True)
    assert done.stderr == "pass@1 0.500 over 3 tasks\n"
    assert [(r["passed"], r["ending"]) for r in map(json.loads, done.stdout.splitlines())] == [
        *[(True, "exited"), (False, "exited")] * 2,
        (True, "exited"),
        (False, "cpu_limit"),
    ]


@pytest.mark.slow
def test_a_main_block_is_not_run_and_an_odd_sample_costs_no_other(daemon, tmp_path):
    right = json.loads((EXAMPLE / "samples.jsonl").read_text().splitlines()[0])
    tails = ["\ud83d", 'if __name__ == "__main__":\n    input()', 'print("x" * (17 << 20))', "exit(0)"]
    samples = tmp_path / "samples.jsonl"
    samples.write_text("\n".join(json.dumps(right | {"completion": right["completion"] + t}) for t in tails))
    argv = [sys.executable, EXAMPLE / "score.py", EXAMPLE / "problems.jsonl", samples]
    done = subprocess.run(argv, env=daemon.environment(), capture_output=True, text=True)
    assert [json.loads(line)["passed"] for line in done.stdout.splitlines()] == [False, True, True, False]
