"""Explains why a program that exists did not start. The kernel gives the same error as for a missing one."""

import os
import platform
import posixpath
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from pinfold.isolation.linux import syscalls

#: Enough for a `#!` line, and for the loader's name in what any linker writes.
HEAD_BYTES = 4096
#: The kernel reads no more of a script, and follows no more interpreters.
SHEBANG_BYTES, MAX_INTERPRETERS = 256, 5
MAX_PATH_FOLDERS = 64
_SHEBANG = re.compile(rb"#![ \t]*([^ \t\n\0]*)[^\n]*")
_LOADER = re.compile(rb"(/[\w/.+-]{0,200}/ld[\w.+-]{0,30}\.so[\w.]{0,9})\0")
_ELF, _MACHINE = b"\x7fELF", slice(18, 20)
_BOM = "\ufeff".encode()


def explain(pid: int, cwd: str, search_path: str, program: str) -> str | None:
    """A sentence on what is wrong with the program, as the process `pid` sees the files. Blocks."""
    with suppress(OSError):
        root = os.open(f"/proc/{pid}/root", os.O_PATH | os.O_DIRECTORY)
        try:
            folders = [""] if "/" in program else search_path.split(":")[:MAX_PATH_FOLDERS]
            heads = (_head(root, posixpath.join(cwd, folder, program)) for folder in folders)
            head = next((head for head in heads if head is not None), None)
            return None if head is None else next(_faults(root, cwd, head), None)
        finally:
            os.close(root)
    return None


def _faults(root: int, cwd: str, head: bytes) -> Iterator[str]:
    subject = "It"
    for _ in range(MAX_INTERPRETERS):
        if head.startswith(_BOM + b"#!"):
            yield f"{subject} begins with a byte order mark, which hides its #! line; save it without one."
        if head.startswith(_ELF) and head[_MACHINE] != _own_machine():
            yield f"{subject} is built for another kind of processor; build it for {platform.machine()}."
        if script := _SHEBANG.match(head, endpos=SHEBANG_BYTES):
            if not script[1]:
                return
            needed, noun, fix = script[1], "interpreter", "install that, or change the #! line"
            if script[0].endswith(b"\r"):
                line = os.fsdecode(script[0])
                yield f"{subject} has Windows (CRLF) line endings, so its first line is {line!r}; save it with LF."
        elif head.startswith(_ELF) and (loader := _LOADER.search(head)):
            needed, noun, fix = (
                loader[1],
                "loader",
                "build it for the image's C library, or link it statically",
            )
        else:
            return
        name = os.fsdecode(needed)
        if (found := _head(root, posixpath.join(cwd, name))) is None:
            yield f"{subject} needs the {noun} {name!r}, which the image lacks; {fix}."
            return
        head, subject = found, f"Its {noun} {name!r}"


def _own_machine() -> bytes:
    with open("/proc/self/exe", "rb") as python:
        return python.read(_MACHINE.stop)[_MACHINE]


def _head(root: int, path: str) -> bytes | None:
    """Read a program's first bytes, or return None if nothing is there. A pipe, device or data file is never read."""
    try:
        pinned = syscalls.open_in_root(root, path)
    except OSError:
        return None
    try:
        status = os.fstat(pinned)
        if not (stat.S_ISREG(status.st_mode) and status.st_mode & 0o111):
            return b""
        with open(f"/proc/self/fd/{pinned}", "rb", buffering=0) as file:
            return file.read(HEAD_BYTES)
    finally:
        os.close(pinned)
