"""Kept sandboxes beside rootless Podman, in turns, and what idle ones cost."""

import os
import time
from collections import defaultdict
from pathlib import Path

from bench.caller import PAUSE_SECONDS, Caller, serving
from bench.peers import peers
from bench.report import Row, p50
from tests.support.images import pack

TRUE = {"command": ["true"]}
IDLE = 60


def _used(pids: list[int]) -> tuple[float, float]:
    """Megabytes of memory, and seconds of CPU."""
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    pages, ticks = (
        sum(int(each[21]) for each in fields),
        sum(int(each[11]) + int(each[12]) for each in fields),
    )
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, ticks / os.sysconf("SC_CLK_TCK")


def measure(quick: bool) -> list[Row]:
    image, times = pack(base="builtin:sh"), defaultdict[str, list[float]](list)
    with peers(image) as peer, serving(image) as (daemon, request):
        caller, client = Caller(daemon), daemon.client()
        asked = {"image": request["image"], "limits": {"memory_mb": 256}}

        def execute(sandbox_id: str) -> float:
            taken = caller.call(f"/v1/sandboxes/{sandbox_id}/exec", TRUE)
            assert caller.reply["exit_code"] == 0, caller.reply
            return taken

        def start() -> tuple[str, float]:
            taken = caller.call("/v1/sandboxes?wait=60", asked)
            return (sandbox_id := caller.reply["id"]), taken + execute(sandbox_id)

        for _ in range(5 if quick else 40):
            time.sleep(PAUSE_SECONDS)
            sandbox_id, taken = start()
            times["start"].append(taken)
            time.sleep(3 * PAUSE_SECONDS)
            times["podman start"].append(peer["podman start"].once())
            for _ in range(3):
                time.sleep(PAUSE_SECONDS)
                times["exec"].append(execute(sandbox_id))
                time.sleep(PAUSE_SECONDS)
                times["podman exec"].append(peer["podman exec"].once())
            client.sandboxes.remove(sandbox_id)
            peer["podman remove"].once()

        def cpu_share() -> float:
            time.sleep(12)  # Until the watch of each sandbox's disk has gone to rest.
            before, seconds = _used(pids)[1], 5 if quick else 30
            time.sleep(seconds)
            return 100 * (_used(pids)[1] - before) / seconds

        pids = [daemon.process.pid, daemon.worker_pid()]
        quiet, memory = cpu_share(), _used(pids)[0]
        for _ in range(IDLE):
            start()
        idle, grown = cpu_share(), _used(pids)[0] - memory
        assert len(client.sandboxes.list(state="running", limit=1000).items) == IDLE

    def against_podman(title: str, name: str, at_most: float) -> Row:
        ours, theirs = p50(times[name]), p50(times[f"podman {name}"])
        return Row(
            title, ours / theirs, at_most=at_most, detail=f"{ours * 1000:.1f} and {theirs * 1000:.0f} ms"
        )

    return [
        against_podman("Create to first result / podman run -d and exec", "start", 0.2),
        against_podman("exec / podman exec", "exec", 0.1),
        Row(f"Memory of daemon and worker for each of {IDLE} idle sandboxes", grown / IDLE, "MB", at_most=1),
        Row(
            f"CPU that {IDLE} idle sandboxes add",
            idle - quiet,
            "% of a core",
            at_most=0.2,
            detail=f"{quiet:.2f}% with none",
        ),
    ]
