"""Today's daemon beside the last release. They take turns, so they meet the same machine."""

import os
import time
from contextlib import ExitStack

from bench.caller import PAUSE_SECONDS, WAIT, Caller, per_second, serving
from bench.latency import CHECK
from bench.report import Row, p50
from tests.support import release
from tests.support.images import pack


def measure(quick: bool) -> list[Row]:
    image, at_once = pack(base="builtin:sh"), 2 * len(os.sched_getaffinity(0))
    with ExitStack() as stack:
        today, request = stack.enter_context(serving(image))
        released, _ = stack.enter_context(serving(image, env=release.environment(), fresh=True))

        def in_turns(name: str, body: object, at_most: float | None) -> Row:
            callers = {Caller(daemon): list[float]() for daemon in (today, released)}
            for _ in range(3 + (20 if quick else 300)):
                for caller, taken in callers.items():
                    time.sleep(PAUSE_SECONDS)
                    taken.append(caller.call(WAIT, body))
            ours, theirs = (p50(taken[3:]) for taken in callers.values())
            detail = f"{ours * 1000:.1f} and {theirs * 1000:.1f} ms"
            return Row(f"{name} / release {release.COMMIT}", ours / theirs, at_most=at_most, detail=detail)

        rows = [in_turns("A run with a spare", request, 1.15), in_turns("A script checker", CHECK, None)]
        rates = [
            [per_second(daemon, request, at_once, 2) for daemon in (today, released)]
            for _ in range(2 if quick else 7)
        ]
    ours, theirs = zip(*rates, strict=True)
    detail = f"{p50(ours):.0f} and {p50(theirs):.0f}, {at_once} at once"
    return [
        *rows,
        Row(f"Runs a second / release {release.COMMIT}", p50([a / b for a, b in rates]), detail=detail),
    ]
