"""A large file into a kept sandbox and out of it again, beside two copies with `cp`. curl is the client."""

import filecmp
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.caller import serving
from bench.report import Row, p50
from pinfold.protocols.limits import MB
from tests.support.images import pack


def _timed(*argv: object) -> float:
    os.sync()  # Or it would wait for the disk to take the last one's file.
    began = time.perf_counter()
    subprocess.run(list(map(str, argv)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def measure(quick: bool) -> list[Row]:
    megabytes, rounds = (128 if quick else 1024), []
    with serving(pack(base="builtin:sh")) as (daemon, request), TemporaryDirectory() as name:
        source, there, back = (Path(name, each) for each in ("source", "there", "back"))
        with source.open("wb") as file:
            file.writelines([os.urandom(MB)] * megabytes)
        limits, sandboxes = {"disk_mb": 4000}, daemon.client().sandboxes
        box = sandboxes.create({"image": request["image"], "limits": limits}, wait=60).id
        url = f"{daemon.url}/v1/sandboxes/{box}/files?path=large"
        curl = "curl", "--fail", "--silent", "--header", f"Authorization: Bearer {daemon.token}", url
        for _ in range(1 if quick else 3):
            ours = _timed(*curl, "--upload-file", source), _timed(*curl, "--output", back)
            assert filecmp.cmp(source, back, shallow=False)
            sandboxes.remove_file(box, "large")
            back.unlink()
            theirs = _timed("cp", "--reflink=never", source, there) + _timed(
                "cp", "--reflink=never", there, back
            )
            there.unlink()
            back.unlink()
            rounds.append((*ours, theirs))
    into, out, copies = map(p50, zip(*rounds, strict=True))
    title, detail = (
        f"{megabytes:,} MB into and out of a kept sandbox / cp",
        f"{into:.1f} s in, {out:.1f} s out",
    )
    return [Row(title, (into + out) / copies, at_most=3, detail=f"{detail}; {copies:.1f} s for two copies")]
