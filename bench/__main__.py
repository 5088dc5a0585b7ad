"""Usage: python -m bench [--quick] [AREA...]. Prints Markdown tables, and exits 1 if a target is missed."""

import argparse
import importlib
import sys
from pathlib import Path

from bench.neighbours import ROWS
from bench.plot import bars

AREAS = sorted(p.stem for p in Path(__file__).parent.glob("*.py") if "\ndef measure(" in p.read_text())


def main() -> int:
    parser = argparse.ArgumentParser("bench", description="Measure Pinfold beside its peers.")
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"by default, all of {', '.join(AREAS)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the times of `latency` in this SVG file"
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
    met = True
    for area in options.areas or AREAS:
        chosen = (options.row, options.scale) if area == "neighbours" else ()
        rows = importlib.import_module(f"bench.{area}").measure(options.quick, *chosen)
        print(f"\n### {area}\n\n| Measure | Result | Target | Detail |\n|---|---|---|---|")
        print("\n".join(row.markdown() for row in rows), flush=True)
        if options.plot and area == "latency":
            options.plot.write_text(bars([row for row in rows if row.unit == "ms"]))
        met &= all(row.met for row in rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
