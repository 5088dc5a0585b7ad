"""Bare crun and rootless Podman, run as the daemon's account in a mount namespace and cgroup of their own."""

import io
import json
import shlex
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.daemon import Daemon
from tests.support.images import Packed

#: crun refuses a host that has both cgroup versions mounted. Runtime state goes in memory, as the daemon's does.
_PREPARE = """set -e
[ ! -d /sys/fs/cgroup/unified ] || mount -t tmpfs none /sys/fs/cgroup/unified
mount -t tmpfs -o "uid=$(stat -c %u .),gid=$(stat -c %g .),mode=700" none /dev/shm
exec "$@"
"""


@dataclass(frozen=True, slots=True)
class Peer:
    """A command, timed by a process that is already where the command must run."""

    stopwatch: subprocess.Popen[str]
    argv: list[str]

    def _ask(self, at_once: int, seconds: float) -> tuple[int, float]:
        assert self.stopwatch.stdin is not None
        assert self.stopwatch.stdout is not None
        print(json.dumps([self.argv, at_once, seconds]), file=self.stopwatch.stdin, flush=True)
        count, taken = json.loads(self.stopwatch.stdout.readline())
        return count, taken

    def once(self) -> float:
        return self._ask(1, 0)[1]

    def per_second(self, at_once: int, seconds: float) -> float:
        count, taken = self._ask(at_once, seconds)
        return count / taken


def stopwatch(wrapper: list[str], folder: Path, env: dict[str, str] | None = None) -> subprocess.Popen[str]:
    """It runs in `folder`, behind the words of `wrapper`."""
    argv = [*wrapper, sys.executable, "-c", Path(__file__).with_name("stopwatch.py").read_text()]
    return subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env, cwd=folder
    )


def _bundle(folder: Path, image: Packed) -> None:
    """No seccomp, no cgroup and no overlay: the least that is still a container."""
    for layer in json.loads(image.manifest)["layers"]:
        with tarfile.open(fileobj=io.BytesIO(image.read(layer["digest"]))) as tar:
            tar.extraction_filter = lambda member, _: member
            tar.extractall(folder / "rootfs")
    ids = [{"containerID": 0, "hostID": 0, "size": 1}]
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": True},
        "process": {
            "args": ["true"],
            "env": ["PATH=/usr/bin:/bin"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("user", "pid", "mount", "network", "ipc", "uts")],
            "uidMappings": ids,
            "gidMappings": ids,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def peers(image: Packed) -> Iterator[dict[str, Peer]]:
    """`crun` and `podman` run `true` in the image. `python` starts the host's interpreter.

    `podman start` leaves one container running, for `podman exec`, until `podman remove`.
    """
    # A daemon that is never started, for its folder, account and cgroup.
    with Daemon() as home, ExitStack() as stack:
        folder = home.state_dir
        _bundle(folder / "bundle", image)
        image.save(folder / "image.tar", "localhost/small:latest")
        subprocess.run(["chown", "-R", f"{home.account.uid}:{home.account.gid}", folder], check=True)
        # Under a long path, Podman's cleanup fails unseen and each run waits 20 seconds for it.
        env = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "XDG_RUNTIME_DIR": "/dev/shm"}

        def as_account(*wrapper: str) -> subprocess.Popen[str]:
            prepared = ["unshare", "--mount", "sh", "-c", _PREPARE, "-", *home.account.command(*wrapper)]
            return stack.enter_context(stopwatch(prepared, folder, env))

        # Inside a user namespace already, as under Podman, so that crun need not call newuidmap.
        plain, mapped = as_account(), as_account("unshare", "--map-root-user", "--mount")
        podman = [
            "podman",
            "--storage-driver=overlay",
            "--log-level=error",
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
        ]
        Peer(plain, [*podman, "load", "--quiet", "--input=image.tar"]).once()
        # This ends Podman's pause process.
        stack.callback(Peer(plain, [*podman, "system", "migrate"]).once)
        bare = ["--network=none", "--cgroups=disabled", "localhost/small"]
        detached = [*podman, "run", "--detach", "--name=kept", *bare, "sleep", "999"]
        execute = [*podman, "exec", "kept", "true"]
        yield {
            "crun": Peer(
                mapped,
                [
                    "crun",
                    "--cgroup-manager=disabled",
                    "--root=/dev/shm/crun",
                    "run",
                    "--no-new-keyring",
                    "--bundle=bundle",
                    "NAME",
                ],
            ),
            "podman": Peer(
                plain,
                [*podman, "run", "--rm", *bare, "true"],
            ),
            "podman start": Peer(plain, ["sh", "-c", f"{shlex.join(detached)} && {shlex.join(execute)}"]),
            "podman exec": Peer(plain, execute),
            "podman remove": Peer(plain, [*podman, "rm", "--force", "--time=0", "--ignore", "kept"]),
            "python": Peer(plain, [str(Path(sys.executable).resolve()), "-I", "-S", "-c", "pass"]),
        }
