"""Root filesystems: an image's layers, read-only, under a top layer that the daemon writes.

The top layer makes every mount point a real folder, whatever the image has there, and adds the init and the
few files that programs expect of a machine. A running sandbox has its own copy of the mount, so the daemon's
is needed only while the runtime works.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import host_id
from pinfold.isolation.linux import syscalls
from pinfold.isolation.linux.bootstrap import INIT
from pinfold.isolation.linux.image import Image
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.specs import GUEST_HOME

#: Every mount of the daemon's is copied into each new sandbox and torn down again, so few are kept.
MAX_IDLE_ROOTS = 16
#: An image's passwd or group file that is larger is replaced rather than extended.
MAX_ACCOUNTS_BYTES = MB
GUEST_INIT = "/.pinfold-init"
HOSTNAME = "sandbox"

#: All that a guest sees of sysfs. Maths libraries and browsers fail without them.
_CPU_LISTS = [f"/sys/devices/system/cpu/{name}" for name in ("online", "possible", "present")]


@dataclass(frozen=True, slots=True)
class RootKey:
    #: Guests that share a mount also share its file locks, so tenants never do.
    tenant: str
    image: Image
    mount_points: frozenset[str]
    users: frozenset[int]


@dataclass(slots=True)
class Root:
    key: RootKey
    folder: Path
    #: One entry for each hold. A list pops atomically, so a release need not wait for the lock.
    holds: list[None] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.folder / "root"


class RootfsCache:
    """Safe to call from any thread. `hold` and `drop` block."""

    def __init__(self, mount_dir: Path) -> None:
        self._mount_dir = mount_dir
        self._lock = threading.Lock()
        #: Least recently used first.
        self._mounted: dict[RootKey, Root] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._mounted)

    def hold(self, key: RootKey) -> Root:
        with self._lock:
            root = self._mounted.pop(key, None) or self._mount(key)
            root.holds.append(None)
            self._mounted[key] = root
            self._unmount([idle for idle in self._mounted.values() if not idle.holds][:-MAX_IDLE_ROOTS])
            return root

    def release(self, root: Root) -> None:
        root.holds.pop()

    def drop(self, chosen: Callable[[RootKey], bool]) -> None:
        with self._lock:
            self._unmount([root for root in self._mounted.values() if chosen(root.key) and not root.holds])

    def _unmount(self, roots: list[Root]) -> None:
        for root in roots:
            del self._mounted[root.key]
            syscalls.umount2(root.path, syscalls.MNT_DETACH)
            safe_paths.remove(root.folder)

    def _mount(self, key: RootKey) -> Root:
        root = Root(key, self._mount_dir / "roots" / str(next(self._numbers)))
        top, bottom = root.folder / "top", root.folder / "bottom"
        try:
            _make_folder(root.folder, "root")
            _write_top(top, key)
            os.link(self._mount_dir / INIT.name, top / GUEST_INIT.lstrip("/"))
            # An image may name a working folder that none of its layers has. Down here it hides nothing.
            _make_folder(bottom, os.path.normpath("/" + key.image.workdir))
            # overlayfs refuses a layer twice, and only its highest place matters.
            _overlay(root.path, dict.fromkeys([top, *reversed(key.image.layers), bottom]))
        except BaseException:
            safe_paths.remove(root.folder)
            raise
        return root


def _overlay(target: Path, highest_first: Iterable[Path]) -> None:
    with ExitStack() as stack:
        # Descriptors keep the options within their one page, and the host's paths out of the guest's sight.
        fds = [stack.enter_context(safe_paths.open_folder(layer)) for layer in highest_first]
        options = "userxattr,lowerdir=" + ":".join(f"/proc/self/fd/{fd}" for fd in fds)
        flags = syscalls.MS_RDONLY | syscalls.MS_NOSUID | syscalls.MS_NODEV
        syscalls.mount("overlay", target, "overlay", flags, options)


def _make_folder(layer: Path, path: str) -> Path:
    steps = PurePosixPath(path.lstrip("/")).parts
    for depth in range(len(steps) + 1):
        folder = layer.joinpath(*steps[:depth])
        with suppress(FileExistsError):
            folder.mkdir()
            _give_to_root(folder, 0o755)
    return folder


def _give_to_root(path: Path, mode: int) -> None:
    path.chmod(mode)
    os.chown(path, host_id(0), host_id(0))


def _write_top(top: Path, key: RootKey) -> None:
    for path in ("/proc", "/dev", *key.mount_points):
        _make_folder(top, path)
    names = {user: "root" if user == 0 else f"guest{user}" for user in sorted(key.users | {0})}
    passwd = {user: f"{name}:x:{user}:{user}::{GUEST_HOME}:/bin/sh" for user, name in names.items()}
    group = {user: f"{name}:x:{user}:" for user, name in names.items()}
    files = {
        "/etc/passwd": b"".join(_accounts(key.image, "etc/passwd", passwd)),
        "/etc/group": b"".join(_accounts(key.image, "etc/group", group)),
        "/etc/hostname": f"{HOSTNAME}\n".encode(),
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost ip6-loopback\n".encode(),
        "/etc/resolv.conf": b"",
    }
    files |= {path: Path(path).read_bytes() for path in _CPU_LISTS if os.path.exists(path)}
    for path, content in files.items():
        folder, name = os.path.split(path)
        file = _make_folder(top, folder) / name
        file.write_bytes(content)
        _give_to_root(file, 0o644)


def _accounts(image: Image, path: str, wanted: dict[int, str]) -> Iterator[bytes]:
    """The image's own entries, then those of `wanted` whose id it lacks."""
    lines: list[bytes] = []
    for layer in reversed(image.layers):
        with suppress(FileNotFoundError):
            with suppress(safe_paths.UnsafePath):
                lines = safe_paths.read_file(layer, path, MAX_ACCOUNTS_BYTES).splitlines()
            break
    known = {field for line in lines for field in line.split(b":")[2:3]}
    lines += [entry.encode() for number, entry in wanted.items() if b"%d" % number not in known]
    return (line + b"\n" for line in lines)
