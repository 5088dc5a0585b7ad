"""Start a daemon, judge three submissions in real containers, and show an agent's session."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import session

from pinfold import Artifact, CheckRequest, Client

#: A submission is a Python function. The checker runs it, which is why it needs a sandbox.
CHECKER = """
import json, runpy

manifest = json.load(open("/input/manifest.json"))
answer = runpy.run_path(manifest["artifacts"][0]["path"])["sort"]([3, 1, 2])
result = "verified" if answer == [1, 2, 3] else "refuted"
json.dump({"result": result, "reason": f"sort([3, 1, 2]) gave {answer}."}, open("/output/result.json", "w"))
"""
SUBMISSIONS = {
    "right": "def sort(numbers): return sorted(numbers)",
    "wrong": "def sort(numbers): return numbers[::-1]",
    "memory-hungry": "def sort(numbers): return sorted(numbers * 100_000_000)",
}
ROW = "{:<14} {:<13} {:<14} {:<6} {:>8} {:>7} {:>8}  {}"


@contextmanager
def daemon() -> Iterator[Client]:
    pinfold = Path(sys.executable).with_name("pinfold")
    with tempfile.TemporaryDirectory(prefix="pinfold-demo-") as state:
        log, url = Path(state, "log"), f"unix:{state}/api"
        with log.open("w") as errors:
            process = subprocess.Popen(
                [pinfold, "serve", "--state-dir", state, "--listen", url], stderr=errors
            )
        try:
            while "message=ready" not in log.read_text():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            with Client(url, Path(state, "admin.token").read_text()) as client:
                yield client
        finally:
            process.terminate()
            process.wait()
            # Guests' files belong to subordinate ids, which this account cannot delete by itself.
            subprocess.run([pinfold, "reset", "--state-dir", state], capture_output=True, check=False)


def judge(client: Client) -> None:
    print(ROW.format("SUBMISSION", "VERDICT", "ENDING", "SHAPE", "WALL", "CPU", "MEMORY", "REASON"))
    for name, source in SUBMISSIONS.items():
        request = CheckRequest(
            script=CHECKER, artifacts=[Artifact(role="code", filename="sort.py", text=source)]
        )
        run = client.runs.submit(request, wait=300)
        assert run.verdict is not None
        assert run.outcome is not None
        used = run.outcome.usage
        usage = (f"{used.wall_ms} ms", f"{used.cpu_ms} ms", f"{used.peak_memory_bytes >> 20} MB")
        print(
            ROW.format(name, run.verdict.result, run.outcome.ending, run.shape, *usage, run.verdict.reason),
            flush=True,
        )


if __name__ == "__main__":
    with daemon() as client:
        judge(client)
        print()
        session.show(client)
