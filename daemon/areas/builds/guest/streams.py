"""Lets a step open /dev/stdin, /dev/stdout and /dev/stderr after a `USER` line.

buildah makes new pipes for each step, which only root may open, and has no hook between that and the step's start.
But it does change root in between. So the kernel is asked to hold each such call until the pipes are open to all.
See seccomp_unotify(2).
"""

import ctypes
import fcntl
import os
import platform
import stat
import struct
import threading
from contextlib import suppress

#: The system call numbers of seccomp, chroot and pivot_root.
_CALLS = {"x86_64": (317, 161, 155), "aarch64": (277, 51, 41), "riscv64": (277, 51, 41)}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTICE = struct.Struct("QI68x")


def _listen(seccomp: int, chroot: int, pivot_root: int) -> int:
    instructions = (
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 2, 0, chroot),
        (_JUMP_IF_EQUAL, 1, 0, pivot_root),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    return int(ctypes.CDLL(None).syscall(seccomp, _SET_MODE_FILTER, _NEW_LISTENER, program))


def _serve(listener: int) -> None:
    while True:
        with suppress(FileNotFoundError, InterruptedError):  # A signal interrupted the held call.
            call, pid = _NOTICE.unpack(fcntl.ioctl(listener, _RECEIVE, bytes(_NOTICE.size)))
            for stream in (f"/proc/{pid}/fd/{number}" for number in range(3)):
                with suppress(OSError):
                    if stat.S_ISFIFO(os.stat(stream).st_mode):
                        os.chmod(stream, 0o666)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", call, 0, 0, _CONTINUE))


def open_to_all() -> None:
    """Make each step's pipes open to all users, in every process that this thread starts from now on."""
    # A process may have only one seccomp listener. If a container around the daemon has it, builds go on without.
    if (calls := _CALLS.get(platform.machine())) and (listener := _listen(*calls)) >= 0:
        threading.Thread(target=_serve, args=(listener,), daemon=True).start()
