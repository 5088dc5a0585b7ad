"""System calls that Python 3.11 lacks, under the kernel's names."""

import ctypes
import os
from pathlib import Path

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_SLAVE = 1 << 19
MNT_DETACH = 2

_SYS_OPENAT2 = 437
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 0x02, 0x10

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, call: str, path: Path | None = None) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}", path and str(path))


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def setns(fd: int, flags: int) -> None:
    _check(_libc.setns(fd, flags), "setns")


def mount(source: str | Path, target: Path, fstype: str = "", flags: int = 0, data: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _check(_libc.mount(*paths, fstype.encode(), ctypes.c_ulong(flags), data.encode()), "mount", target)


def umount2(target: Path, flags: int) -> None:
    _check(_libc.umount2(os.fsencode(target), flags), "umount", target)


def open_in_root(root: int, path: str) -> int:
    """Open a path as an O_PATH descriptor. Links are followed, but as if `root` were the filesystem's root."""
    how = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
    fd: int = _libc.syscall(_SYS_OPENAT2, root, os.fsencode(path), how, ctypes.c_size_t(ctypes.sizeof(how)))
    _check(fd, "openat2")
    return fd
