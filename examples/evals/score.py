"""Usage: score.py PROBLEMS SAMPLES   Prints a JSON line for each sample, and then pass@1 to stderr.

Both files are JSON Lines in HumanEval's form. A problem has `task_id`, `prompt`, `test` and `entry_point`, and
a sample has `task_id` and `completion`.
"""

import json
import secrets
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

from pinfold import Client
from pinfold.protocols.text import Unreadable, decode_text

# CPU time decides, so a busy host fails no right answer. The timeout only ends a program that sleeps.
LIMITS = {"cpu_seconds": 3, "timeout_seconds": 60, "vcpu": 1, "memory_mb": 256, "exact": True, "retries": 2}


def read(path, *keys):
    try:
        lines = decode_text(Path(path).read_bytes()).split("\n")
    except (OSError, Unreadable) as error:
        sys.exit(f"{path}: {error}")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                record = json.loads(line)
                yield {key: record[key] for key in keys}
        except (ValueError, KeyError, TypeError):
            sys.exit(f"{path}, line {number}: this must be a JSON object with {', '.join(keys)}.")


def program(problem, sample, mark):
    """It prints `mark` last, so that a completion which exits early with 0 does not pass.

    As in HumanEval, the sample is not `__main__`, and what it prints is dropped.
    """
    check = f"{problem['test']}\ncheck({problem['entry_point']})"
    source = f"{problem['prompt']}{sample['completion']}\n{check}\n".encode(errors="surrogatepass")
    start = f"import os, sys; sys.stdout = open(os.devnull, 'w'); import sample; os.write(1, b{mark!r})"
    return {"command": ["python3", "-c", start], "files": {"sample.py": source}, **LIMITS}


def main(problems_file, samples_file):
    problems = {p["task_id"]: p for p in read(problems_file, "task_id", "prompt", "test", "entry_point")}
    if not (samples := list(read(samples_file, "task_id", "completion"))):
        sys.exit(f"{samples_file} has no samples.")
    if unknown := [sample["task_id"] for sample in samples if sample["task_id"] not in problems]:
        sys.exit(f"{problems_file} has no task {unknown[0]!r}.")
    mark, by_task = secrets.token_hex(8), defaultdict(list)

    def report(count, done):
        task = samples[count - 1]["task_id"]
        if done.ending in ("lost", "cancelled", "failed_to_start"):
            sys.exit(f"Sample {count} could not be judged: {done.ending}. {done.detail}")
        by_task[task].append(passed := done.passed and mark.encode() in done.stdout)
        error = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        print(json.dumps({"task_id": task, "passed": passed, "ending": done.ending, "error": error}))

    with Client() as client:
        client.run_many((program(problems[s["task_id"]], s, mark) for s in samples), progress=report)
    print(f"pass@1 {mean(map(mean, by_task.values())):.3f} over {len(by_task)} tasks", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
