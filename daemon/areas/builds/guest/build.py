"""Runs buildah on a context. Reads /work/order.json, and leaves an OCI layout in /work/image.

A RUN step can take this process over, so it holds only the secrets that steps may mount, and the daemon trusts
nothing that it leaves.
"""

import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from pinfold.daemon.areas.builds.guest import streams

WORK = Path("/work")
CACHE = Path("/cache")
#: An empty file for each base image that the storage already holds, named for its id.
LOADED = CACHE / "loaded"
BUILDAH = ("buildah", f"--root={CACHE}/storage", "--runroot=/run/storage", "--storage-driver=overlay")


def run(*argv: str | Path, quiet: bool = False) -> None:
    status = subprocess.run(argv, stdout=subprocess.DEVNULL if quiet else None, check=False).returncode
    if status:
        sys.exit(1)


def bud(*arguments: str | Path) -> None:
    if not subprocess.run([*BUILDAH, "bud", *arguments], check=False).returncode:
        return
    # A buildah that dies leaves its step's container in the cache, with a copy of each secret that was mounted.
    if subprocess.run([*BUILDAH, "rm", "--all"], stdout=subprocess.DEVNULL, check=False).returncode:
        signal.raise_signal(signal.SIGKILL)  # The daemon keeps the cache only if the guest exits normally.
    sys.exit(1)


def ulimits() -> list[str]:
    """Return `--ulimit` flags. Without them, buildah would try to raise limits past what the sandbox allows."""
    names = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    limits = {name: resource.getrlimit(number)[1] for name, number in names.items()}
    return [f"--ulimit={name}={limit}:{limit}" for name, limit in limits.items()]


def blob(digest: str) -> Path:
    return WORK / "image/blobs/sha256" / digest.removeprefix("sha256:")


def rewrite(descriptor: dict[str, Any], document: Any) -> None:
    data = json.dumps(document, sort_keys=True).encode()
    descriptor.update(digest=f"sha256:{hashlib.sha256(data).hexdigest()}", size=len(data))
    blob(descriptor["digest"]).write_bytes(data)


def drop_variables(descriptor: dict[str, Any], value: str) -> None:
    """Remove the variables that have this value from the image's config."""
    document = json.loads(blob(descriptor["digest"]).read_bytes())
    env = document.get("config", {}).get("Env") or []
    if (kept := [entry for entry in env if entry.partition("=")[2] != value]) != env:
        document["config"]["Env"] = kept
        rewrite(descriptor, document)


def export(image_id: str, base_layers: dict[str, Any], authorities: str) -> None:
    """Write only the new layers. A base's are named as the daemon has them, by diff id in `base_layers`."""
    # A push skips each layer that the layout seems to have.
    for diff_id in base_layers:
        blob(diff_id).touch()
    run(*BUILDAH, "push", "--quiet", "--format=oci", "--compression-level=1", image_id, f"oci:{WORK}/image")
    for diff_id in base_layers:
        blob(diff_id).unlink()
    index = json.loads((WORK / "image/index.json").read_text())
    [entry] = index["manifests"]
    manifest = json.loads(blob(entry["digest"]).read_text())
    manifest["layers"] = [base_layers.get(layer["digest"], layer) for layer in manifest["layers"] or ()]
    drop_variables(manifest["config"], authorities)
    rewrite(entry, manifest)
    (WORK / "image/index.json").write_text(json.dumps(index))


def main() -> None:
    order = json.loads((WORK / "order.json").read_text())
    for folder in (LOADED, CACHE / "tmp", WORK / "context", WORK / "image/blobs/sha256"):
        folder.mkdir(parents=True, exist_ok=True)
    # buildah keeps `RUN --mount=type=cache` folders under TMPDIR.
    os.environ["TMPDIR"] = str(CACHE / "tmp")
    if bundle := os.environ.get("SSL_CERT_FILE"):
        shutil.copy(bundle, order["authorities"])
    unpacking = subprocess.Popen(
        ["tar", "-xf", WORK / "context.tar", "-C", WORK / "context", "--no-same-owner"]
    )
    for image_id in order["load"]:
        run(*BUILDAH, "pull", "--quiet", f"dir:{WORK}/{image_id}", quiet=True)
        subprocess.Popen(["rm", "-r", WORK / image_id])  # Not awaited: it mostly waits for the disk.
        (LOADED / image_id).touch()
    if unpacking.wait():
        sys.exit(1)
    (WORK / "context.tar").unlink()
    streams.open_to_all()
    bud(
        "--isolation=chroot",
        "--layers",
        "--force-rm",
        "--pull-never",
        # OCI's format has no place for SHELL, so buildah would drop it between steps.
        "--format=docker",
        f"--iidfile={WORK}/id",
        f"--file={WORK}/Dockerfile",
        *ulimits(),
        *order["options"],
        WORK / "context",
    )
    export((WORK / "id").read_text().strip(), order["base_layers"], order["authorities"])


if __name__ == "__main__":
    main()
