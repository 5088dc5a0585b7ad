"""What one sandbox takes from the kernel and the disk, and how it is all given back.

`create` and `remove` block, and each is one visit to a thread. sandbox.py has what happens in between.
"""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import host_id
from pinfold.isolation.linux import syscalls
from pinfold.isolation.linux.bootstrap import INIT, HostEnvironment
from pinfold.isolation.linux.image import Image
from pinfold.isolation.linux.layout import Bind, Folder, Layout
from pinfold.isolation.linux.rootfs import Root, RootfsCache, RootKey
from pinfold.isolation.runtimes.runtime import CONTROL_FD, PROGRAM_FD, Mount, Runtime, configuration
from pinfold.protocols.limits import Shape

#: The end of the runtime's output is enough to say why it failed.
MAX_COMPLAINT_BYTES = 2000


@dataclass(frozen=True, slots=True)
class Order:
    """Everything that is fixed before a sandbox starts. Sandboxes of equal orders are interchangeable."""

    tenant: str
    image: Image
    shape: Shape
    layout: Layout


class Container:
    def __init__(self, name: str, order: Order, ground: HostEnvironment, roots: RootfsCache) -> None:
        self.name = name
        self.order = order
        self.cgroup = ground.cgroup.child(name)
        self._mount_dir = ground.mount_dir
        self._roots = roots
        # Text, because with pathlib these few paths would be a tenth of the daemon's work for a run.
        self._bundle = f"{ground.mount_dir}/bundles/{name}"
        # Side by side, however they nest in the guest: then no guest can rename a step of a host path.
        self.folders = {
            folder.path: f"{ground.sandboxes}/{name}.{index}"
            for index, folder in enumerate(order.layout.folders)
        }
        self._root: Root | None = None
        self._staged: list[Path] = []
        self._keeper: int | None = None

    def create(self, runtime: Runtime, control_fd: int) -> None:
        """Start the keeper, which reports on the control socket. Call `remove` even if this raises."""
        order = self.order
        self.cgroup.create()
        os.mkdir(self._bundle)
        os.chmod(self._bundle, 0o711)
        mounts = [
            *map(self._make, order.layout.folders),
            *map(self._show, order.layout.binds),
            *(Mount(source, path) for path, source in self.cgroup.guest_mounts().items()),
        ]
        mounts.sort(key=lambda mount: mount.path)
        users = {order.layout.user, *(folder.owner or 0 for folder in order.layout.folders)}
        key = RootKey(order.tenant, order.image, _make_mount_points(mounts), frozenset(users))
        self._root = self._roots.hold(key)
        with open(f"{self._bundle}/config.json", "xb", buffering=0) as file:
            file.write(configuration(str(self._root.path), order.shape, order.layout, mounts).encode())
        self._spawn(runtime, control_fd)

    def _make(self, folder: Folder) -> Mount:
        path = self.folders[folder.path]
        owner = host_id(self.order.layout.user if folder.owner is None else folder.owner)
        os.mkdir(path)
        os.chown(path, owner, owner)
        os.chmod(path, folder.mode)
        return Mount(f"{self._mount_dir}/sandboxes/{os.path.basename(path)}", folder.path, folder.writable)

    def _show(self, bind: Bind) -> Mount:
        """The runtime may not be able to walk to the source, so show it in the bundle."""
        point = Path(self._bundle, f"bind{len(self._staged)}")
        point.mkdir()
        syscalls.mount(bind.source.resolve(strict=True), point, flags=syscalls.MS_BIND | syscalls.MS_REC)
        self._staged.append(point)
        return Mount(str(point), bind.path, bind.writable)

    def _spawn(self, runtime: Runtime, control_fd: int) -> None:
        keeper = f"{self._mount_dir}/{INIT.name}"
        arguments = runtime.arguments(self.name, self._bundle, self.order.layout.profile)
        command = [keeper, "keep", *self.cgroup.keeper_options(), *arguments]
        program = runtime.open_program()
        descriptors = [
            (os.POSIX_SPAWN_DUP2, control_fd, CONTROL_FD),
            (os.POSIX_SPAWN_DUP2, program, PROGRAM_FD),
            # Runtimes chown their standard streams to the guest, so none may be the host's /dev/null.
            (os.POSIX_SPAWN_OPEN, 0, f"{self._bundle}/log", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 0, 1),
            (os.POSIX_SPAWN_DUP2, 0, 2),
        ]
        try:
            # Its own session keeps the terminal's Ctrl-C away, so that the daemon can drain.
            self._keeper = os.posix_spawn(
                keeper, command, {"PATH": os.defpath}, file_actions=descriptors, setsid=True
            )
        finally:
            os.close(program)

    def failure_reason(self) -> str:
        """What the runtime or the keeper said."""
        return Path(self._bundle, "log").read_bytes()[-MAX_COMPLAINT_BYTES:].decode(errors="replace").strip()

    def unstage(self) -> None:
        """Let go of the mounts that only the runtime needed. Blocks if the layout has binds."""
        if self._root:
            self._roots.release(self._root)
            self._root = None
        while self._staged:
            syscalls.umount2(self._staged[-1], syscalls.MNT_DETACH)
            self._staged.pop()

    def remove(self, *, settled: bool) -> None:
        """`settled` says that the runtime is done and the init was killed, so the keeper will exit."""
        if self._keeper is not None:
            if not settled:
                self._interrupt(self._keeper)
            os.waitpid(self._keeper, 0)
            self._keeper = None
        self.cgroup.remove()
        # Before the bundle is deleted, or that would reach into a bind's source.
        self.unstage()
        safe_paths.remove(self._bundle)
        for folder in self.folders.values():
            safe_paths.remove(folder)

    def _interrupt(self, keeper: int) -> None:
        # A runtime that has not yet joined the cgroup finds it gone, and so never starts.
        try:
            self.cgroup.remove()
        except OSError:
            os.kill(keeper, signal.SIGKILL)


def _make_mount_points(mounts: list[Mount]) -> frozenset[str]:
    """Make those that lie in another mount, and return the rest, which the root must provide."""
    in_root = set()
    for index, mount in enumerate(mounts):
        around = [other for other in mounts[:index] if mount.path.startswith(other.path + "/")]
        if around:
            _make_path(Path(around[-1].source), PurePosixPath(mount.path).relative_to(around[-1].path))
        else:
            in_root.add(mount.path)
    return frozenset(in_root)


def _make_path(top: Path, path: PurePosixPath) -> None:
    for step in reversed([path, *path.parents[:-1]]):
        with safe_paths.open_folder(top, str(step.parent)) as parent, suppress(FileExistsError):
            os.mkdir(step.name, dir_fd=parent)
            around = os.fstat(parent)
            os.chown(step.name, around.st_uid, around.st_gid, dir_fd=parent, follow_symlinks=False)
            os.chmod(step.name, 0o755, dir_fd=parent)
    with safe_paths.open_folder(top, str(path)):
        pass
