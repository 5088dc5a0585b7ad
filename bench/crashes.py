"""`kill -9` at random moments under load. Anything lost, doubled or leaked stops the benchmark."""

import random

from bench.report import Row
from tests.support.crashes import crash_under_load
from tests.support.daemon import Daemon
from tests.support.guests import shell


def measure(quick: bool) -> list[Row]:
    rounds = 5 if quick else 200
    with Daemon() as daemon:
        shell(daemon.start().tenant(), "true")
        runs, lost = crash_under_load(daemon, rounds, random.Random(0))
    detail = f"{runs:,} acknowledged runs, each with one outcome; {lost:,} attempts were interrupted"
    return [Row("Kills with nothing lost, doubled or leaked", rounds, "kills", detail=detail)]
