"""The sandbox that judges use, as a peer: isolate as root, with no cgroup and one box that is used again."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.peers import Peer, stopwatch

#: It names the program. `python -m bench --isolate` sets it.
VARIABLE = "PINFOLD_BENCH_ISOLATE"
INPUT = "1 2\n"
CPU_SECONDS, WALL_SECONDS, MEMORY_MB = 1, 5, 64


@dataclass(frozen=True, slots=True)
class Judge:
    name: str
    true: Peer
    #: `cat` of INPUT, under the limits.
    case: Peer


@contextmanager
def judge() -> Iterator[Judge]:
    """Without isolate it is bubblewrap, which has no limits to keep."""
    with TemporaryDirectory() as folder, stopwatch(["unshare", "--mount"], Path(folder)) as watch:
        if not (program := os.environ.get(VARIABLE)):
            print("No --isolate was given, so bubblewrap stands in for it.")
            Path(folder, "in").write_text(INPUT)
            run = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
            yield Judge("bubblewrap", Peer(watch, [*run, "true"]), Peer(watch, [*run, "cat", f"{folder}/in"]))
            return
        box = Path(subprocess.check_output([program, "--init"], text=True).strip(), "box")
        try:
            (box / "in").write_text(INPUT)
            limits = [f"--time={CPU_SECONDS}", f"--wall-time={WALL_SECONDS}", f"--mem={MEMORY_MB * 1024}"]
            files = ["--stdin=in", "--stdout=out", "--stderr=err", f"--meta={folder}/meta"]
            run = [program, "--silent", "--run"]
            case = Peer(watch, [*run, *limits, *files, "--", "/bin/cat"])
            case.once()
            assert (box / "out").read_text() == INPUT
            yield Judge("isolate", Peer(watch, [*run, "--", "/bin/true"]), case)
        finally:
            subprocess.run([program, "--cleanup"], check=True)
