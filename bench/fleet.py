"""Workers on other hosts: what the link adds to a run, where one daemon saturates, how fast an image crosses,
and mixed work under faults.

Anything lost, doubled or leaked stops the benchmark. PINFOLD_BENCH_SEED repeats a seed, and PINFOLD_BENCH_FAULTS
sets the number of faults, each of which comes with 50 runs; 0 leaves that part out. All hosts are on this machine, and
share its cores.
"""

import hashlib
import os
import secrets
import sys
import tarfile
import time
from collections import Counter
from pathlib import Path

import trio

from bench.caller import PAUSE_SECONDS, WAIT, Caller, per_second, serving
from bench.report import Row, p50, spread
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.facts import TreeSize
from tests.support.daemon import Daemon
from tests.support.fleet_faults import FleetFaults
from tests.support.fleet_simulated import simulated_workers
from tests.support.images import pack
from tests.support.nats import free_addresses
from tests.support.remote_worker import NatsWorker, WorkerHost

RUNS_PER_FAULT = 50
#: Each piece of work is checked as it ends. After this many faults all work ends, and leaks are looked for.
FAULTS_PER_AUDIT = 20
CALLERS = (4, 16, 64, 256)


def measure(quick: bool) -> list[Row]:
    size_mb = 100 if quick else 1024
    return [*_latency(quick), _saturation(quick), trio.run(_crossing, size_mb), *_faults(quick)]


def _latency(quick: bool) -> list[Row]:
    """The two daemons take turns, so they meet the same machine."""
    image, [address] = pack(base="builtin:sh"), free_addresses(1)
    config = f'[fleet]\nlisten = "{address}"\n[scheduler]\nlocal_worker = false'
    with (
        serving(image) as (local, request),
        Daemon(config, tcp=True) as remote,
        WorkerHost(remote.start().client().workers.add({"name": "far"}).join),
    ):
        remote.client().images.upload(image.archive())
        times: dict[Caller, list[float]] = {Caller(local): [], Caller(remote): []}
        for turn in range(-3, 30 if quick else 300):
            for caller, taken in times.items():
                time.sleep(PAUSE_SECONDS)
                seconds = caller.call(WAIT, request)
                taken += [seconds] if turn >= 0 else []
        at_once = 2 * len(os.sched_getaffinity(0))
        seconds = 2 if quick else 10
        near_rate = per_second(local, request, at_once, seconds)
        far_rate = per_second(remote, request, at_once, seconds)
    near, far = times.values()
    return [
        Row(
            "Added to a run by a remote worker",
            (p50(far) - p50(near)) * 1000,
            "ms",
            at_most=5,
            detail=f"local {spread(near)}; remote {spread(far)}",
        ),
        Row("Runs on one remote worker", far_rate, "a second", detail=f"{near_rate:.0f} on the local one"),
    ]


def _saturation(quick: bool) -> Row:
    """More and more callers, past the point where the rate grows. Workers that run nothing leave the daemon a core."""
    [address], most = free_addresses(1), max(CALLERS)
    caps = f"max_leases = {most}\nmax_leases_per_runner = {most}"
    config = f'[fleet]\nlisten = "{address}"\n[scheduler]\nlocal_worker = false\n{caps}'
    rates, cores = {}, {}
    with Daemon(config, tcp=True) as daemon, simulated_workers(operator := daemon.start().client(), 3):
        image = operator.images.upload(pack(base="builtin:sh").archive()).image
        request = {"kind": "command", "image": image, "command": ["true"]}
        per_second(daemon, request, min(CALLERS), 1)
        for callers in CALLERS:
            began, spent = time.perf_counter(), _cpu_seconds(daemon)
            rates[callers] = per_second(daemon, request, callers, 1 if quick else 10)
            cores[callers] = (_cpu_seconds(daemon) - spent) / (time.perf_counter() - began)
    steps = "; ".join(f"{n} callers {rates[n]:.0f}, on {cores[n]:.2f} of a core" for n in CALLERS)
    detail = f"three simulated workers that answer at once; {steps}"
    return Row("Remote runs at which one daemon saturates", max(rates.values()), "a second", detail=detail)


def _cpu_seconds(daemon: Daemon) -> float:
    """Of all the daemon's threads, and none of its children. Python lets those threads use about one core."""
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def _crossing(size_mb: int) -> Row:
    """From the daemon's call until the layer is on the worker's disk, and its digest has been checked."""
    with NatsWorker() as real:
        member = tarfile.TarInfo("noise")
        member.size = size_mb * MB
        with tarfile.open(layer := real.blobs / "layer", "w") as tar, open("/dev/urandom", "rb") as noise:
            tar.addfile(member, noise)
        with layer.open("rb") as file:
            name = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())
        layer.rename(real.blobs / name)
        async with real.connected() as worker, trio.open_nursery() as nursery:
            began = time.perf_counter()
            nursery.start_soon(worker.unpack_layer, f"sha256:{name}", TreeSize(2 * member.size, 10))
            await real.until(lambda: any(real.host.state_dir.glob(f"cache/fetched/*/{name}")))
            crossed = time.perf_counter() - began
        unpacked = time.perf_counter() - began
    detail = f"{crossed:.1f} s through NATS with TLS; unpacked after {unpacked:.1f} s"
    return Row(f"A layer of {size_mb:,} MB crosses", size_mb / crossed, "MB/s", at_least=50, detail=detail)


def _faults(quick: bool) -> list[Row]:
    if not (wanted := int(os.environ.get("PINFOLD_BENCH_FAULTS", 4 if quick else 200))):
        return []
    seed, began = int(os.environ.get("PINFOLD_BENCH_SEED", secrets.randbelow(10**6))), time.monotonic()
    with FleetFaults(seed) as fleet:
        runs = fleet.prepare().work.runs
        while (done := fleet.faults.total()) < wanted:
            fleet.suffer(min(FAULTS_PER_AUDIT, wanted - done), RUNS_PER_FAULT // (5 if quick else 1))
            progress = f"{fleet.faults.total()} of {wanted} faults, {len(runs)} runs"
            print(f"fleet: seed {seed}, {progress}, {time.monotonic() - began:.0f} s", file=sys.stderr)
    attempts = [attempt for run in runs for attempt in run.attempts]
    lost = sum(attempt.ending == "lost" for attempt in attempts)
    kinds = Counter("sandbox" if run.sandbox else "steps" if run.steps else str(run.kind) for run in runs)
    workers, moves = Counter(attempt.worker for attempt in attempts), fleet.work.moves
    return [
        Row(
            "Faults with nothing lost, doubled or leaked",
            fleet.faults.total(),
            "faults",
            detail=f"{_list(fleet.faults)}; {fleet.slow_starts} starts of the daemon were too slow to count as "
            f"short; seed {seed}",
        ),
        Row(
            "Runs over three workers and three servers, each with one outcome",
            len(runs),
            "runs",
            detail=f"{_list(kinds)}; attempts on {_list(workers)}; {lost:,} were lost with their worker; "
            f"{sum(moves):,} of {len(moves):,} resumed sandboxes changed worker",
        ),
    ]


def _list(counts: Counter[str]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.most_common())
