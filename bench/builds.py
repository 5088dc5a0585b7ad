"""A build from a git host to a runnable image, against `buildah bud` on a checkout of the same commit."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from bench.report import Row, p50
from tests.support.daemon import Account, Daemon
from tests.support.git_host import git_host
from tests.support.images import pack, privately, registry

DOCKERFILE = """
FROM {base} AS compile
COPY src /src
RUN python3 -m compileall -q /src
RUN python3 -m zipapp /src -c -m module0:function0 -o /app.pyz
FROM {base}
COPY --from=compile /app.pyz /opt/app.pyz
RUN python3 -c "import zipfile; assert zipfile.ZipFile('/opt/app.pyz').testzip() is None"
CMD ["python3", "/opt/app.pyz"]
"""
MODULES = 400
FUNCTIONS = 300


def _sources() -> dict[str, str]:
    return {
        f"src/module{m}.py": "".join(
            f"def function{f}(x={m}):\n    return [x * {f} + y for y in range({m + f})]\n"
            for f in range(FUNCTIONS)
        )
        for m in range(MODULES)
    }


def _buildah(storage: Path, *arguments: object) -> float:
    places = [f"--root={storage}/root", f"--runroot={storage}/run", "--storage-driver=overlay"]
    # In a cgroup of its own, as the daemon is, so that a busy host gives both the same share.
    with contextlib.closing(Account(root=True)) as account:
        began = time.perf_counter()
        command = account.command(*privately("buildah", *places, *arguments))
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return time.perf_counter() - began


def measure(quick: bool) -> list[Row]:
    theirs, first, again = [], [], []
    with (
        tempfile.TemporaryDirectory() as name,
        registry(Path(name) / "registry") as images,
        git_host(Path(name) / "git") as host,
    ):
        # Packed anew, or the daemon would have the layers already, as those of a built-in image.
        python = pack()
        layers = [python.read(layer["digest"]) for layer in json.loads(python.manifest)["layers"]]
        base = images.push(pack(base=None, layers=layers, history=True))
        source = host.repository("app", {"Dockerfile": DOCKERFILE.format(base=base), **_sources()})
        # As a real host keeps it. Otherwise each fetch would time the host's search for deltas.
        source.git("repack", "-adq")
        # The peer has the whole host, so the build gets a shape of that size.
        config = f"""
            shapes.whole = {{vcpu = {len(os.sched_getaffinity(0))}, memory_mb = 2048, disk_mb = 8000}}
            pools.builders.kinds = ["build"]
            images.plain_http = ["{images.address}"]
            egress.build = ["{host.address}"]
        """
        with Daemon(config) as daemon:
            daemon.start().client().images.get("builtin:build")
            for _ in range(1 if quick else 5):
                options = ["--isolation=chroot", "--layers", "--tls-verify=false"]
                theirs.append(_buildah(Path(name), "bud", *options, source.folder))
                _buildah(Path(name), "rmi", "--all", "--force")
                client = daemon.tenant()
                for samples in (first, again):
                    began = time.perf_counter()
                    build = client.builds.submit({"repository": source.url}, wait=3600)
                    assert build.state == "succeeded", build
                    samples.append(time.perf_counter() - began)
                for image in (build.image, base):
                    client.images.remove(image)
    plain, cold, warm = p50(theirs), p50(first), p50(again)
    return [
        Row(
            "A first build, fetch and base pull included, against buildah",
            cold / plain,
            at_most=1.3,
            detail=f"{cold:.1f} s against {plain:.1f} s",
        ),
        Row(
            "A cached rebuild, against the first",
            warm / cold,
            at_most=1,
            detail=f"{warm:.1f} s against {cold:.1f} s",
        ),
    ]
