"""Root filesystems: an image's layers under a top layer that the daemon writes.

The top layer makes every mount point a real folder, whatever the image has there, and adds the init and the
few files that programs expect of a machine. A running sandbox has its own copy of the mount, but holds the root
all the same, since the top layer is deleted with it.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import host_id
from pinfold.isolation.linux import accounts, syscalls
from pinfold.isolation.linux.accounts import Account
from pinfold.isolation.linux.bootstrap import INIT
from pinfold.isolation.linux.image import Image
from pinfold.protocols.worker.specs import GUEST_HOME

#: Every mount of the daemon's is copied into each new sandbox and torn down again, so few are kept.
MAX_IDLE_ROOTS = 16
GUEST_INIT = "/.pinfold-init"
HOSTNAME = "sandbox"

#: With the cgroups, all that a guest sees of sysfs. Maths libraries and browsers fail without it.
_CPUS = "/sys/devices/system/cpu"
_NAMES = {
    "/etc/hostname": f"{HOSTNAME}\n",
    "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n",
    "/etc/host.conf": "multi on\n",
    # IPv4 comes first, since many a server listens only there and many a client tries only one address.
    "/etc/gai.conf": "precedence ::ffff:0:0/96 100\n",
    "/etc/resolv.conf": "",
}


@dataclass(frozen=True, slots=True)
class RootKey:
    #: Guests that share a mount also share its file locks, so tenants never do.
    tenant: str
    image: Image
    mount_points: frozenset[str]
    accounts: frozenset[Account]
    #: How many processors programs should count.
    cpus: int


@dataclass(slots=True)
class Root:
    key: RootKey
    folder: Path
    #: One entry for each hold. A list pops atomically, so a release need not wait for the lock.
    holds: list[None] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.folder / "root"

    @property
    def top(self) -> Path:
        return self.folder / "top"

    @property
    def layers(self) -> list[Path]:
        """The layers, highest first and each once: overlayfs refuses a repeat, and only the highest place matters."""
        return list(dict.fromkeys([self.top, *reversed(self.key.image.layers), self.folder / "bottom"]))


class RootfsCache:
    """A cache of mounted root filesystems. It is safe to call from any thread. `hold` and `drop` block."""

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
        top, bottom = root.top, root.folder / "bottom"
        try:
            _make_folder(root.folder, "root")
            _write_top(top, key)
            os.link(self._mount_dir / INIT.name, top / GUEST_INIT.lstrip("/"))
            # An image may name a working folder that none of its layers has. Down here it hides nothing.
            _make_folder(bottom, os.path.normpath("/" + key.image.workdir))
            overlay(root.path, root.layers)
        except BaseException:
            safe_paths.remove(root.folder)
            raise
        return root


def overlay(target: Path, highest_first: Iterable[Path], upper_and_work: Sequence[str] = ()) -> None:
    """Mount an overlay. Without `upper_and_work`, it is read-only."""
    with ExitStack() as stack:
        # Descriptors keep the options within their one page, and the host's paths out of the guest's sight.
        fds = [stack.enter_context(safe_paths.open_folder(layer)) for layer in highest_first]
        options = "userxattr,lowerdir=" + ":".join(f"/proc/self/fd/{fd}" for fd in fds)
        flags = syscalls.MS_NOSUID | syscalls.MS_NODEV
        if upper_and_work:
            upper, work = (stack.enter_context(safe_paths.open_folder(path)) for path in upper_and_work)
            # Unless it is volatile, each unmount syncs the whole of the host's disk.
            options += f",upperdir=/proc/self/fd/{upper},workdir=/proc/self/fd/{work},volatile"
        else:
            flags |= syscalls.MS_RDONLY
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
    for path in ("/proc", "/dev", "/sys/fs/cgroup", *key.mount_points):
        _make_folder(top, path)
    ids = sorted({(0, 0), *((account.user, account.group) for account in key.accounts)})
    passwd = {uid: f"{_name(uid)}:x:{uid}:{gid}::{GUEST_HOME}:/bin/sh" for uid, gid in ids}
    group = {gid: f"{_name(gid)}:x:{gid}:" for _, gid in ids}
    files = {
        "/etc/passwd": b"".join(_accounts(key.image, "etc/passwd", passwd)),
        "/etc/group": b"".join(_accounts(key.image, "etc/group", group)),
        f"{_CPUS}/online": b"0\n" if key.cpus == 1 else b"0-%d\n" % (key.cpus - 1),
    }
    files |= {path: text.encode() for path, text in _NAMES.items()}
    # These stay the host's: a guest runs on any processor, and programs size tables by them to index by its number.
    copied = (f"{_CPUS}/possible", f"{_CPUS}/present")
    files |= {path: Path(path).read_bytes() for path in copied if os.path.exists(path)}
    for path, content in files.items():
        folder, name = os.path.split(path)
        file = _make_folder(top, folder) / name
        file.write_bytes(content)
        _give_to_root(file, 0o644)


def _name(number: int) -> str:
    return f"guest{number}" if number else "root"


def _accounts(image: Image, path: str, wanted: dict[int, str]) -> Iterator[bytes]:
    """The image's own entries, then those of `wanted` whose id it lacks."""
    lines = accounts.read_lines(image.layers, path)
    known = {field for line in lines for field in line.split(b":")[2:3]}
    lines += [entry.encode() for number, entry in wanted.items() if b"%d" % number not in known]
    return (line + b"\n" for line in lines)
