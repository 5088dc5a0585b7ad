"""Usage: python -m bench [--quick] [AREA...]. Prints Markdown tables, and exits 1 if a target is missed."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from bench import isolate
from bench.neighbours import ROWS
from bench.plot import bars

AREAS = sorted(p.stem for p in Path(__file__).parent.glob("*.py") if "\ndef measure(" in p.read_text())

SPEED = ["cases", "latency", "files", "pull", "restart", "updates"]
PLOT = Path(__file__).parents[1] / "docs/performance.svg"


def main() -> int:
    parser = argparse.ArgumentParser("bench", description="Measure Pinfold beside its peers.")
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"of {AREAS}; by default {SPEED}")
    parser.add_argument("--all", action="store_true", help="every area, and Podman's pull; it takes hours")
    parser.add_argument(
        "--isolate", type=Path, metavar="PROGRAM", help="a built isolate; without it, bubblewrap"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", default=PLOT, help="where `latency` draws its times"
    )
    parser.add_argument(
        "--row",
        action="append",
        default=[],
        choices=ROWS,
        help="only this row of `neighbours`; may be repeated",
    )
    parser.add_argument(
        "--scale", type=float, help="of the other tenant's work in `neighbours`; by default 10"
    )
    options = parser.parse_args()
    if unknown := set(options.areas) - set(AREAS):
        parser.error(f"no such area: {', '.join(unknown)}")
    if options.isolate:
        os.environ[isolate.VARIABLE] = str(options.isolate.absolute())
    met = True
    for area in options.areas or (AREAS if options.all else SPEED):
        chosen = {"neighbours": (options.row, options.scale), "pull": (options.all,)}.get(area, ())
        rows = importlib.import_module(f"bench.{area}").measure(options.quick, *chosen)
        print(f"\n### {area}\n\n| Measure | Result | Target | Detail |\n|---|---|---|---|")
        print("\n".join(row.markdown() for row in rows), flush=True)
        if area == "latency" and not (options.quick and options.plot == PLOT):
            options.plot.write_text(bars([row for row in rows if row.unit == "ms"]))
        met &= all(row.met for row in rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
