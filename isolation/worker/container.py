"""What one sandbox takes from the kernel and the disk, from its waiting init until it is all given back."""

import errno
import math
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.faults import HOST_ERRORS, host_fault
from pinfold.isolation.files.ids import host_id
from pinfold.isolation.files.removal import Patience
from pinfold.isolation.linux import syscalls
from pinfold.isolation.linux.accounts import Account
from pinfold.isolation.linux.bootstrap import INIT, HostEnvironment
from pinfold.isolation.linux.cgroups import Cgroup
from pinfold.isolation.linux.image import Image
from pinfold.isolation.linux.rootfs import Root, RootfsCache, RootKey
from pinfold.isolation.runtimes.configuration import Mount, configuration
from pinfold.isolation.runtimes.runtime import CONTROL_FD, PROGRAM_FD, Runtime
from pinfold.isolation.sharing.slices import sliced
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.cache import FolderCache
from pinfold.isolation.worker.control import Control, Kind
from pinfold.isolation.worker.writable_root import WritableRoot
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import BadImage, StartError
from pinfold.protocols.worker.specs import ROOT, ROOT_WORK, CacheMount, SandboxSpec, Scratch, SecurityProfile

#: A runtime needs a hundredth of a second, and some seconds on an emulated processor under load.
CREATE_SECONDS = 60
#: The end of the runtime's output is enough to say why it failed.
MAX_REASON_BYTES = 2000
#: Where each step has limits of its own, the init has this much beside them.
INIT_MEMORY_MB, INIT_PIDS = 4, 2


def scratch_folders(host: HostEnvironment, name: str, spec: SandboxSpec) -> dict[str, str]:
    """The host's path of each scratch mount, by the guest's.

    They lie side by side, however they nest in the guest: then no guest can rename a step of a host path.
    They are text, because with pathlib these few paths would be a tenth of the worker's work for a run.
    """
    scratch = (mount for mount in spec.mounts if isinstance(mount, Scratch))
    return {mount.path: f"{host.sandboxes}/{name}.{index}" for index, mount in enumerate(scratch)}


async def _in_thread(work: Callable[[], None]) -> None:
    """Run work in a thread, with no cancellation. This avoids `trio.to_thread`'s renames, which give up the GIL."""
    resume = partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())
    trio.lowlevel.start_thread_soon(work, partial(trio.lowlevel.current_trio_token().run_sync_soon, resume))
    await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)


@dataclass(frozen=True, slots=True)
class Containers:
    """Makes containers on one host."""

    host: HostEnvironment
    runtime: Runtime
    roots: RootfsCache
    cache: FolderCache
    blobs: LocalBlobs
    patience: Patience = field(default_factory=Patience)


class Container:
    def __init__(self, name: str, spec: SandboxSpec, image: Image, maker: Containers) -> None:
        self.name = name
        self.spec = spec
        self.image = image
        self.cgroup = maker.host.cgroup.child(name)
        self.cgroup.low_weight = spec.low_weight
        self.folders = scratch_folders(maker.host, name, spec)
        #: The host's path of each writable cache mount, by the guest's.
        self.checkouts: dict[str, Path] = {}
        self.init_pid = 0
        self.vcpu = min(spec.shape.vcpu, maker.host.vcpu)
        #: How many processors its programs should count.
        self.cpus = math.ceil(self.vcpu)
        self.account = (image.account if spec.as_image_user else None) or Account(spec.user, spec.user)
        self.writable_root: WritableRoot | None = None
        self._maker = maker
        self._limited = {self.cgroup}
        self._control: Control | None = None
        self._bundle = f"{maker.host.mount_dir}/bundles/{name}"
        self._root: Root | None = None
        self._held: list[CacheMount] = []
        self._binds: list[Path] = []
        self._shim: int | None = None
        self._init: int | None = None

    @property
    def control(self) -> Control:
        assert self._control is not None, "the container was not created"
        return self._control

    def account_for(self, user: int) -> Account:
        """Return the account that stands for a user whom the daemon names. No two users get the same account."""
        if user == self.spec.user:
            return self.account
        user = self.spec.user if user == self.account.user else user
        return Account(user, user)

    async def create(self) -> None:
        """Create the container, and wait until its init is ready and limited. Raises StartError or HostFault.

        Always call `remove` afterwards.
        """
        try:
            self._control = control = Control()
            with control.far:
                await _in_thread(partial(self._start_shim, control.far.fileno()))
            with trio.fail_after(CREATE_SECONDS):
                reports = [await control.receive(), await control.receive()]
            values = {report.kind: report.value for report in reports if report}
            if values.keys() != {Kind.CREATED, Kind.READY}:
                raise StartError(f"The container runtime failed: {self._failure_reason()}")
            self.init_pid = values[Kind.CREATED]
            self._init = os.pidfd_open(self.init_pid)
            if self._binds:
                await trio.to_thread.run_sync(self._unmount)
            # Only now, so that the runtime's own work is neither throttled nor charged to the guest.
            await self._limit()
        except trio.TooSlowError:
            raise StartError(f"The container runtime took more than {CREATE_SECONDS} seconds.") from None
        except (OSError, ValueError, safe_paths.UnsafePath, BadImage) as error:
            if isinstance(error, OSError) and error.errno in HOST_ERRORS:
                raise host_fault(error) from error
            raise StartError(f"Could not prepare the sandbox: {error}") from error

    async def _limit(self) -> None:
        memory_mb, pids = self.spec.shape.memory_mb, self.spec.shape.pids
        if self.spec.profile is SecurityProfile.SESSION:
            # The agent stays in the init's cgroup, and runtimes such as Node's look only at their own one's limits.
            self._limited.add(await self._divide())
        elif self.spec.profile in (SecurityProfile.STEPS, SecurityProfile.DEV):
            await self._divide()
            memory_mb, pids = memory_mb + INIT_MEMORY_MB, pids + INIT_PIDS
        for cgroup in self._limited:
            cgroup.limit(self.vcpu, memory_mb * MB, pids)

    async def _divide(self) -> Cgroup:
        return await trio.to_thread.run_sync(self.cgroup.divide, self.init_pid, self.init_owner)

    @property
    def init_owner(self) -> int:
        """The init's user, as the worker sees it."""
        return host_id(0 if self.spec.profile is SecurityProfile.STEPS else self.account.user)

    def _start_shim(self, control_fd: int) -> None:
        spec = self.spec
        self.cgroup.create()
        os.mkdir(self._bundle)
        os.chmod(self._bundle, 0o711)
        made = (
            self._make(mount) if isinstance(mount, Scratch) else self._bind(mount) for mount in spec.mounts
        )
        mounts = [mount for mount in made if mount]
        mounts.sort(key=lambda mount: mount.path)
        users = {spec.user, *(mount.owner or 0 for mount in spec.mounts if isinstance(mount, Scratch))}
        accounts = frozenset(map(self.account_for, users))
        key = RootKey(spec.tenant, self.image, _make_mount_points(mounts), accounts, self.cpus)
        mounts += [Mount(source, path) for path, source in self.cgroup.guest_mounts().items()]
        self._root = self._maker.roots.hold(key)
        root = self._mount_writable(self._root) if spec.profile is SecurityProfile.DEV else self._root.path
        compiled = self._maker.runtime.takes_compiled_filter
        text = configuration(str(root), spec, self.account, mounts, takes_compiled_filter=compiled)
        with open(f"{self._bundle}/config.json", "xb", buffering=0) as file:
            file.write(text.encode())
        self._spawn(control_fd)

    def _mount_writable(self, root: Root) -> Path:
        self.writable_root = WritableRoot(
            root, self.folders[ROOT.path], self.folders[ROOT_WORK.path], self.spec
        )
        with sliced(self.spec.tenant):
            self.writable_root.fill(self._maker.blobs)
        (point := Path(self._bundle, "root")).mkdir()
        self.writable_root.mount(point)
        self._binds.append(point)
        self.writable_root.find_device(point)
        return point

    def _make(self, scratch: Scratch) -> Mount | None:
        path = self.folders[scratch.path]
        owner = self.account_for(self.spec.user if scratch.owner is None else scratch.owner)
        os.mkdir(path)
        os.chown(path, host_id(owner.user), host_id(owner.group))
        os.chmod(path, scratch.mode)
        shown = f"{self._maker.host.mount_dir}/sandboxes/{os.path.basename(path)}"
        return None if scratch.hidden else Mount(shown, scratch.path, scratch.writable)

    def _bind(self, mount: CacheMount) -> Mount:
        cache = self._maker.cache
        if mount.writable:
            source = self.checkouts[mount.path] = cache.checkout(
                mount.key, self.account.user, fresh=mount.fresh
            )
        else:
            source = cache.hold(mount.key)
            self._held.append(mount)
        # The runtime may not be able to walk to the cache, so the folder is shown in the bundle.
        point = Path(self._bundle, f"bind{len(self._binds)}")
        point.mkdir()
        syscalls.mount(source, point, flags=syscalls.MS_BIND | syscalls.MS_REC)
        self._binds.append(point)
        return Mount(str(point), mount.path, mount.writable)

    def _spawn(self, control_fd: int) -> None:
        runtime, shim = self._maker.runtime, f"{self._maker.host.mount_dir}/{INIT.name}"
        arguments = runtime.arguments(self.name, self._bundle, self.spec.profile)
        command = [shim, "shim", *self.cgroup.shim_options(), *arguments]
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
            # In its own session, no signal that is meant for the worker's group reaches it.
            self._shim = os.posix_spawn(
                shim, command, {"PATH": os.defpath}, file_actions=descriptors, setsid=True
            )
        finally:
            os.close(program)

    def _failure_reason(self) -> str:
        """What the runtime or the shim said."""
        said = Path(self._bundle, "log").read_bytes()[-MAX_REASON_BYTES:]
        return said.decode(errors="replace").strip() or "it was killed"

    def _unmount(self) -> None:
        """Let go of the mounts that only the runtime needed. Blocks if there are any."""
        while self._binds:
            syscalls.umount2(self._binds[-1], syscalls.MNT_DETACH)
            self._binds.pop()

    def open_init(self) -> int:
        """Return a pidfd of the init, which the caller closes."""
        if self._init is None:
            raise ProcessLookupError(errno.ESRCH, "the sandbox has been removed")
        return os.dup(self._init)

    def open_shared_memory(self) -> int:
        """Return a descriptor of the guest's /dev/shm, which the caller closes."""
        with ExitStack() as files, ExitStack() as on_error:
            files.callback(os.close, init := self.open_init())
            folder = os.open(f"/proc/{self.init_pid}/root/dev/shm", safe_paths.FOLDER_FLAGS)
            on_error.callback(os.close, folder)
            # The pid of an init that has died may be another's by now.
            signal.pidfd_send_signal(init, 0)
            on_error.pop_all()
        return folder

    def kill_init(self) -> None:
        if self._init is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._init, signal.SIGKILL)
            self.unthrottle()

    async def wait_for_init(self) -> None:
        """Wait for the init's death, which is announced only after that of everything else in its namespace."""
        assert self._init is not None
        await trio.lowlevel.wait_readable(self._init)

    def unthrottle(self) -> None:
        """Lift the CPU quota. Dying takes CPU time too, and a small quota would stretch it over seconds."""
        for cgroup in self._limited:
            with suppress(OSError):
                cgroup.throttle(None)

    def throttle(self) -> None:
        for cgroup in self._limited:
            cgroup.throttle(self.vcpu)

    async def remove(self, threads: trio.CapacityLimiter, *, keep_files: bool) -> None:
        """Give everything back. The caller shields this from cancellation. Raises OSError."""
        created = self._init is not None
        self.kill_init()
        if self._control:
            self._control.close()
        if self._init is not None:
            os.close(self._init)
            self._init, self.init_pid = None, 0
        async with threads:
            await _in_thread(partial(self._remove, created, keep_files))

    def _remove(self, created: bool, keep_files: bool) -> None:
        if self._shim is not None:
            if not created:
                self._interrupt(self._shim)
            os.waitpid(self._shim, 0)
            self._shim = None
        while self._held:
            self._maker.cache.release(self._held.pop().key)
        self.cgroup.remove()
        # Before the bundle is deleted, or that would reach into the cache.
        self._unmount()
        if self._root:
            self._maker.roots.release(self._root)
            self._root = None
        safe_paths.remove(self._bundle)
        for checkout in self.checkouts.values():
            self._maker.cache.discard(checkout, self._maker.patience.check)
        with sliced(self.spec.tenant):
            for folder in () if keep_files else self.folders.values():
                safe_paths.remove(folder, self._maker.patience.check)

    def _interrupt(self, shim: int) -> None:
        # A runtime that has not yet joined the cgroup finds it gone, and so never starts.
        try:
            self.cgroup.remove()
        except OSError:
            os.kill(shim, signal.SIGKILL)


def _make_mount_points(mounts: list[Mount]) -> frozenset[str]:
    """Make the mount points that lie in another mount, and return the rest, which the root must provide."""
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
