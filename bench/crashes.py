"""`kill -9` of the daemon, the worker or both, at random moments under mixed work.

Anything lost, doubled or leaked stops the benchmark. PINFOLD_BENCH_SEED repeats a seed, and PINFOLD_BENCH_KILLS
sets the number of kills.
"""

import os
import secrets
import sys
import time
from collections import Counter

from bench.report import Row
from tests.support.crashes import Crashes

#: Each piece of work is checked as it ends. After this many kills all work ends, and leaks are looked for.
KILLS_PER_AUDIT = 25


def measure(quick: bool) -> list[Row]:
    wanted = int(os.environ.get("PINFOLD_BENCH_KILLS", 5 if quick else 1000))
    seed, began = int(os.environ.get("PINFOLD_BENCH_SEED", secrets.randbelow(10**6))), time.monotonic()
    with Crashes(seed) as crashes:
        runs = crashes.prepare().work.runs
        while (done := crashes.kills.total()) < wanted:
            crashes.crash(min(KILLS_PER_AUDIT, wanted - done))
            progress = f"{crashes.kills.total()} of {wanted} kills, {len(runs)} runs"
            print(f"crashes: seed {seed}, {progress}, {time.monotonic() - began:.0f} s", file=sys.stderr)
    kills = list(crashes.kills.elements())
    victims = Counter("both" if len(killed) == 2 else f"the {killed[0]}" for killed, _ in kills)
    moments = Counter(moment for _, moment in kills)
    lost = sum(attempt.ending == "lost" for run in runs for attempt in run.attempts)
    return [
        Row(
            "Kills with nothing lost, doubled or leaked",
            len(kills),
            "kills",
            detail=f"{_list(victims)}; {_list(moments)}; seed {seed}",
        ),
        Row(
            "Acknowledged runs, each with one outcome",
            len(runs),
            "runs",
            detail=f"{_list(Counter(str(run.kind) for run in runs))}; {lost:,} attempts died with a worker",
        ),
    ]


def _list(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
