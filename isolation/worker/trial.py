"""`pinfold doctor`: the host's checks, and last a real sandbox."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux import bootstrap, doctor
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.isolation.linux.posture import NAMESPACES
from pinfold.isolation.linux.rootfs import GUEST_INIT
from pinfold.isolation.runtimes.runtime import find_runtime
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.worker import open_worker
from pinfold.protocols.limits import Shape
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.worker.errors import HostFault, StartError
from pinfold.protocols.worker.facts import Posture
from pinfold.protocols.worker.specs import GUEST_USER, ProcessSpec, SandboxSpec, Scratch

_SHAPE = Shape("trial", vcpu=1, memory_mb=64, disk_mb=1)
_PROCESS = ProcessSpec((GUEST_INIT,), {}, "/tmp", wall_seconds=30)
#: What the init exits with when it is not pid 1, which makes it a guest that needs nothing of its image.
_EXIT_CODE = 2
_CONFINED = Posture(GUEST_USER, 0, True, True, True, NAMESPACES, ("lo",), ("/tmp",))


def diagnose(state_dir: Path, scratch_dir: Path, runtime: str, min_free_mb: int) -> Iterator[doctor.Finding]:
    """Run the host's checks. This leaves the process in a user namespace, so call it once, before any thread."""
    return doctor.diagnose(
        state_dir,
        scratch_dir,
        DiskFloor(min_free_mb),
        lambda: f"Containers are made by {find_runtime(runtime).path}.",
        partial(_trial, runtime),
    )


def _trial(runtime: str) -> str:
    folder = Path(tempfile.mkdtemp(prefix="pinfold-doctor-"))
    try:
        trouble = trio.run(_run_guest, bootstrap.enter(folder / "cache", folder / "scratch"), runtime, folder)
    finally:
        safe_paths.remove(folder)
    if trouble:
        raise UnsupportedHost(
            trouble,
            "If a unit or a container holds the daemon, let it mount a new /proc: drop ProtectKernelTunables, "
            "ProtectKernelLogs, ProcSubset and masked paths. Otherwise try the other runtime, crun or runc.",
        )
    return "A real one ran: no capabilities, no network, a read-only root, seccomp and limits."


def _empty_image(blobs: LocalBlobs) -> str:
    config = json.dumps({"os": "linux", "architecture": ARCHITECTURE, "rootfs": {}}).encode()
    manifest = manifests.write_manifest(config, [])
    for content in (config, manifest):
        blobs.image(manifests.digest_of(content)).write_bytes(content)
    return manifests.digest_of(manifest)


async def _run_guest(host: bootstrap.HostEnvironment, runtime: str, folder: Path) -> str | None:
    blobs = LocalBlobs(folder, folder)
    async with open_worker(host, runtime, blobs, DiskFloor(0)) as worker:
        try:
            box = await worker.create(
                "trial", SandboxSpec("doctor", _empty_image(blobs), _SHAPE, (Scratch("/tmp"),))
            )
            posture = await box.inspect()
        except (StartError, HostFault) as error:
            return str(error.__cause__ if isinstance(error.__cause__, StartError) else error)
        ended = await (await box.spawn("trial", _PROCESS)).wait()
    if ended.exit_code != _EXIT_CODE:
        return f"The trial guest did not run: {ended.detail or ended}"
    if posture != _CONFINED:
        return f"The runtime did not confine the trial guest as asked: {posture}."
    return None
