"""The example's two-round gate, against the same two checks under `podman run`.

Pinfold's time runs from reading the repository to holding the transcript. Podman has only the checks to run,
one after the other as the platform runs them, from an image that holds the entry already.
"""

import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from bench.peers import Peer, peers
from bench.report import Row, p50, spread
from tests.support.daemon import Daemon
from tests.support.images import pack
from tests.support.repositories import Repository

ROUNDS = (1, 2)
#: Two gate sandboxes ask for four CPUs, which a small host has only if it overcommits.
ROOMY = "[scheduler]\ncpu_overcommit = 2"


def _under_podman(podman: Peer, number: int) -> Peer:
    """The runner's own posture, less the cgroup that rootless Podman cannot always have."""
    *start, image, _ = podman.argv
    posture = [
        "--read-only",
        "--tmpfs=/tmp",
        "--tmpfs=/out",
        "--cap-drop=ALL",
        "--security-opt=no-new-privileges",
    ]
    where = ["--workdir=/work", "--env=LAUNCHPAD_GATE_OUT=/out/report.json"]
    check = ["sh", "-c", f"node .launchpad/checks/round-{number}/run.mjs"]
    return Peer(podman.stopwatch, [*start, *posture, *where, image, *check])


def _gate(repository: Repository, client, inside: list[float]) -> float:
    """Adds to `inside` how long the checks themselves ran."""
    began = time.perf_counter()
    gate = repository.submit(client, "base", max(ROUNDS))
    client.gates.transcript(gate.id)
    taken = time.perf_counter() - began
    assert gate.outcome.result == "pass", gate
    inside.append(
        sum(client.runs.get(check.run).outcome.usage.wall_ms for check in gate.outcome.checks) / 1000
    )
    return taken


def measure(quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, Daemon() as plain, Daemon(ROOMY) as roomy:
        repository = Repository.example(Path(folder) / "tally")
        with peers(pack({"/work": repository.folder}, base="builtin:node")) as peer:
            checks = [_under_podman(peer["podman"], number) for number in ROUNDS]
            inside: list[float] = []
            contestants = {
                "default config": partial(_gate, repository, plain.start().client(), inside),
                "cpu_overcommit = 2": partial(_gate, repository, roomy.start().client(), []),
                "podman": lambda: sum(check.once() for check in checks),
            }
            times = defaultdict(list)
            for _ in range(4 if quick else 21):
                for name, contestant in contestants.items():
                    times[name].append(contestant())
                    time.sleep(0.2)
    theirs = times.pop("podman")[1:]
    return [
        Row(
            f"Two checks under Podman / a two-round gate, {name}",
            p50(theirs) / p50(ours[1:]),
            at_least=2,
            detail=f"{spread(theirs)} against {spread(ours[1:])}",
        )
        for name, ours in times.items()
    ] + [
        Row(
            "The two checks' own time, default config",
            p50(inside[1:]) * 1000,
            "ms",
            detail=spread(inside[1:]),
        )
    ]
