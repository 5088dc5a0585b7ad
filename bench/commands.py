"""The command line's own cost, against a running daemon."""

import time

from bench.report import Row, p50, spread
from tests.support.daemon import Daemon


def measure(quick: bool) -> list[Row]:
    rows = []
    with Daemon() as daemon:
        daemon.start()
        for arguments in (["--help"], ["run", "builtin:python", "true"]):
            times = []
            for _ in range(5 if quick else 30):
                began = time.perf_counter()
                daemon.cli(*arguments, check=True)
                times.append(time.perf_counter() - began)
            rows.append(Row(f"`pinfold {' '.join(arguments)}`", p50(times), "s", detail=spread(times[1:])))
    return rows
