"""A judged case and a command in a kept sandbox beside isolate, and many short programs beside bare Python."""

import os
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from bench import isolate
from bench.caller import PAUSE_SECONDS, WAIT, Caller, await_removals, serving
from bench.report import Row, p50
from tests.support.images import pack

STEPS = 100
CASE = {
    "command": ["cat"],
    "cpu_seconds": isolate.CPU_SECONDS,
    "timeout_seconds": isolate.WALL_SECONDS,
    "memory_mb": isolate.MEMORY_MB,
}
ONE_CORE = {"vcpu": 1, "memory_mb": 256, "disk_mb": 256, "exact": True}
#: As many as HumanEval has, and about as long.
PROGRAMS = 164
PROGRAM = """
from typing import List

def below_zero(operations: List[int]) -> bool:
    balance = 0
    for operation in operations:
        balance += operation
        if balance < 0:
            return True
    return False

assert below_zero([1, 2, -{n} - 4]) and not below_zero(list(range({n})))
"""


def ratio(title: str, ours: list[float], theirs: list[float], at_most: float) -> Row:
    detail = f"{p50(ours) * 1000:,.1f} and {p50(theirs) * 1000:,.1f} ms"
    return Row(title, p50(ours) / p50(theirs), at_most=at_most, detail=detail)


def measure(quick: bool) -> list[Row]:
    times, cores = defaultdict[str, list[float]](list), len(os.sched_getaffinity(0))
    with isolate.judge() as judge, serving(pack(base="builtin:sh")) as (daemon, request):
        caller = Caller(daemon)
        texts = ({"text": f"{number} {number + 1}\n"} for number in range(STEPS))
        steps = [CASE | {"stdin": text, "expect": text} for text in texts]
        cases = {"kind": "command", "image": request["image"], "limits": ONE_CORE, "steps": steps}
        caller.call("/v1/sandboxes?wait=60", {"image": request["image"], "limits": {"memory_mb": 256}})
        execute = f"/v1/sandboxes/{caller.reply['id']}/exec"
        for _ in range(3 if quick else 20):
            time.sleep(PAUSE_SECONDS)
            times["case"].append(caller.call(WAIT, cases) / STEPS)
            time.sleep(PAUSE_SECONDS)
            times["their case"].append(sum(judge.case.once() for _ in steps) / STEPS)
            for _ in range(10):
                time.sleep(PAUSE_SECONDS)
                times["exec"].append(caller.call(execute, {"command": ["true"]}))
                assert caller.reply["exit_code"] == 0, caller.reply
                time.sleep(PAUSE_SECONDS)
                times["their exec"].append(judge.true.once())

        commands = [["python3", "-c", PROGRAM.format(n=n)] for n in range(PROGRAMS)]
        batch = {"runs": [{"kind": "command", "command": each, "limits": ONE_CORE} for each in commands]}
        caller.call(WAIT, batch["runs"][0])
        with daemon.client() as client, ThreadPoolExecutor(cores) as pool:
            for _ in range(1 if quick else 5):
                began = time.perf_counter()
                runs = client.runs.submit_batch(batch["runs"], wait=600).runs
                await_removals(daemon)
                times["programs"].append(time.perf_counter() - began)
                assert {run.outcome.exit_code for run in runs} == {0}
                began = time.perf_counter()
                # builtin:python is made from the system's interpreter.
                list(
                    pool.map(
                        lambda argv: subprocess.run(argv, env={"PATH": os.defpath}, check=True), commands
                    )
                )
                times["their programs"].append(time.perf_counter() - began)
    return [
        ratio(title, times[name], times[f"their {name}"], at_most)
        for name, title, at_most in (
            ("case", f"One case of a {STEPS}-step run / {judge.name}", 0.5),
            ("exec", f"exec in a kept sandbox / {judge.name}", 1),
            ("programs", f"{PROGRAMS} short Python programs / bare python3 on {cores} cores", 1.5),
        )
    ]
