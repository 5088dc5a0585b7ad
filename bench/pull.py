"""Pull and unpack a large image from a registry on loopback, while another tenant runs `true`."""

import gzip
import hashlib
import io
import os
import random
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bench.report import Row, p50, p99, spread
from pinfold.protocols.limits import MB
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE
from tests.support.daemon import Daemon
from tests.support.images import Packed, podman, registry

LAYERS = 4
#: Most files of an image are small, and most of its bytes are in a few large ones.
SMALL_BYTES = 4096
LARGE_FILES = 8


def _digest(file) -> str:
    with file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _layer(path: Path, number: int, size: int, files: int) -> tuple[str, str]:
    """About two to one under gzip, as programs are. Gives its digest and its diff id."""
    noise = random.Random(number)
    small = files - LARGE_FILES
    sizes = [SMALL_BYTES] * small + [(size - small * SMALL_BYTES) // LARGE_FILES] * LARGE_FILES
    with gzip.open(path, "wb", 1) as packed, tarfile.open(fileobj=packed, mode="w|", bufsize=MB) as archive:
        for index, length in enumerate(sizes):
            header = tarfile.TarInfo(f"opt/{number}/{index // 100}/{index}")
            header.size = length
            archive.addfile(header, io.BytesIO(noise.randbytes(length // 2 + 1).hex().encode()))
    return _digest(path.open("rb")), _digest(gzip.open(path))


def _image(folder: Path, size: int, files: int) -> Packed:
    paths = [folder / f"layer{number}" for number in range(LAYERS)]
    with ThreadPoolExecutor(2) as pool:
        made = list(pool.map(lambda n: _layer(paths[n], n, size // LAYERS, files // LAYERS), range(LAYERS)))
    rootfs = {"type": "layers", "diff_ids": [diff_id for _, diff_id in made]}
    config = manifests.encode({"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs})
    blobs = {digest: path for (digest, _), path in zip(made, paths, strict=True)}
    layers = [
        manifests.describe(manifests.OCI_LAYER + "+gzip", d, p.stat().st_size) for d, p in blobs.items()
    ]
    return Packed(manifests.write_manifest(config, layers), blobs | {manifests.digest_of(config): config})


def _resident_mb(pid: int) -> float:
    """Of a process and its children."""
    pages = 0
    with suppress(OSError):
        pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return pages * os.sysconf("SC_PAGE_SIZE") / MB + sum(map(_resident_mb, map(int, children.split())))
    return 0


def _one_run(client) -> float:
    began = time.perf_counter()
    run = client.runs.submit({"kind": "command", "image": "builtin:python", "command": ["true"]}, wait=60)
    assert run.outcome.exit_code == 0, run
    taken = time.perf_counter() - began
    time.sleep(0.2)
    return taken


def measure(quick: bool, with_podman: bool = False) -> list[Row]:
    size, files = (300 * MB, 10_000) if quick else (3072 * MB, 100_000)
    with tempfile.TemporaryDirectory() as name, registry(Path(name) / "registry") as server:
        folder = Path(name)
        reference = server.push(_image(folder, size, files))
        os.sync()
        if with_podman:
            began = time.perf_counter()
            podman(folder, "pull", "--quiet", "--tls-verify=false", reference)
            theirs = time.perf_counter() - began
            podman(folder, "rmi", "--all")
        with Daemon(f'[images]\nplain_http = ["{server.address}"]') as daemon, ThreadPoolExecutor(1) as pool:
            client, other = daemon.start().client(), daemon.tenant()
            for _ in range(5):
                _one_run(other)
            os.sync()  # Or a quiet run could wait for the disk to take the registry's files, and flatter the ratio.
            idle = [_one_run(other) for _ in range(100)]
            before, memory, busy = _resident_mb(daemon.process.pid), [], []

            def pull() -> float:
                began = time.perf_counter()
                view = client.images.pull(reference, wait=3600)
                assert view.state == "available", view
                return time.perf_counter() - began

            pulling = pool.submit(pull)
            while not pulling.done():
                busy.append(_one_run(other))
                memory.append(_resident_mb(daemon.process.pid))
            ours = pulling.result()
    what = f"{size // MB:,} MB in {files:,} files"
    rows = [
        Row("Another tenant's p99 during the pull / quiet", p99(busy) / p99(idle), at_most=5),
        Row(
            "Memory that the pull adds, workers included",
            max(memory) - before,
            "MB",
            at_most=200,
            detail=f"from {before:.0f} MB",
        ),
        Row(
            "Another tenant's runs during the pull, against idle",
            p50(busy) / p50(idle),
            at_most=2,
            detail=f"{spread(busy)}; idle {spread(idle)}",
        ),
    ]
    if with_podman:
        detail = f"{ours:.1f} s against {theirs:.1f} s"
        return [*rows, Row(f"Pull and unpack {what} / podman", ours / theirs, at_most=1, detail=detail)]
    return [*rows, Row(f"Pull and unpack {what}", ours, "s")]
