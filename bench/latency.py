"""Submit to outcome, beside bare crun and Podman. The contenders take turns, so they meet the same machine."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import partial

from bench.caller import PAUSE_SECONDS, WAIT, Caller, per_second, serving
from bench.peers import peers
from bench.report import Row, p50, p99, spread
from tests.support.images import pack

CHECK = {"kind": "check", "script": 'open("/output/result.json", "w").write(\'{"result": "verified"}\')'}
SPARE, COLD, CHECKER = "Pinfold, spare ready", "Pinfold, no spares", "Pinfold, script checker"
CRUN, PODMAN, PYTHON = "Bare crun", "Rootless Podman", "Python's own start"
PHASES = ("request to lease", "lease commit, sandbox and guest", "outcome commit and reply")


def _phases(caller: Caller, taken: float) -> list[float]:
    """From the times that the daemon stored. Each is taken as its transaction begins."""
    (attempt,) = caller.reply["attempts"]
    leased, released = (
        datetime.fromisoformat(attempt[key]).timestamp() for key in ("leased_at", "released_at")
    )
    return [leased - caller.began, released - leased, caller.began + taken - released]


def measure(quick: bool) -> list[Row]:
    image = pack(base="builtin:sh")
    times: defaultdict[str, list[float]] = defaultdict(list)
    phases: defaultdict[str, list[list[float]]] = defaultdict(list)
    rates: defaultdict[str, list[float]] = defaultdict(list)
    with (
        peers(image) as peer,
        serving(image) as (warm, request),
        serving(image, "[scheduler]\nspare_sandboxes = 0") as (cold, _),
    ):

        def submit(name: str, caller: Caller, body: object) -> float:
            phases[name].append(_phases(caller, taken := caller.call(WAIT, body)))
            return taken

        turns: dict[str, Callable[[], float]] = {
            SPARE: partial(submit, SPARE, Caller(warm), request),
            CRUN: peer["crun"].once,
            COLD: partial(submit, COLD, Caller(cold), request),
            CHECKER: partial(submit, CHECKER, Caller(warm), CHECK),
            PYTHON: peer["python"].once,
            PODMAN: peer["podman"].once,
        }
        for turn in range(-3, 20 if quick else 100):
            for name, contender in turns.items():
                time.sleep(PAUSE_SECONDS)
                taken = contender()
                times[name] += [taken] if turn >= 0 else []
        at_once, seconds = 2 * len(os.sched_getaffinity(0)), 2 if quick else 3
        for _ in range(1 if quick else 5):
            for name, rate in (
                (SPARE, partial(per_second, warm, request)),
                (CRUN, peer["crun"].per_second),
                (PODMAN, peer["podman"].per_second),
            ):
                time.sleep(1)
                rates[name].append(rate(at_once, seconds))

    def against_crun(name: str, at_most: float) -> Row:
        parts = ", ".join(
            f"{phase} {p50(column) * 1000:.1f}"
            for phase, column in zip(PHASES, zip(*phases[name], strict=True), strict=True)
        )
        detail = f"p99 {p99(times[name]) / p99(times[CRUN]):.2f} x. In ms: {parts}"
        return Row(f"{name} / bare crun", p50(times[name]) / p50(times[CRUN]), at_most=at_most, detail=detail)

    def rate_against(name: str, peer_name: str, at_least: float) -> Row:
        ratio = p50([ours / theirs for ours, theirs in zip(rates[SPARE], rates[name], strict=True)])
        detail = f"{p50(rates[SPARE]):.0f} and {p50(rates[name]):.1f}, {at_once} at once"
        return Row(f"Runs a second / {peer_name}", ratio, at_least=at_least, detail=detail)

    allowance = 2 * p50(times[CRUN]) + p50(times[PYTHON])
    return [
        *(
            Row(name, p50(times[name]) * 1000, "ms", detail=spread(times[name]))
            for name in sorted(times, key=lambda name: p50(times[name]))
        ),
        against_crun(SPARE, 0.8),
        against_crun(COLD, 2),
        Row("Script checker / (2 x crun + Python's start)", p50(times[CHECKER]) / allowance, at_most=1),
        Row("Podman / Pinfold with no spares", p50(times[PODMAN]) / p50(times[COLD]), at_least=5),
        rate_against(PODMAN, "Podman's", 8),
        rate_against(CRUN, "bare crun's", 0.5),
    ]
