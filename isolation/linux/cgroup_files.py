"""A cgroup's files, as typed attributes."""

import os
from collections.abc import Callable

from cgroupspy.controllers import Controller, CpuAcctController, CpuController, MemoryController
from cgroupspy.interfaces import BaseFileInterface, DictFile, IntegerFile

_MAX_FILE_BYTES = 8192


class Descriptors:
    """Opens one cgroup's files. To open one costs more than to read it, so they can be kept."""

    def __init__(self) -> None:
        self.keeping = False
        self._kept: dict[bytes, int] = {}

    def keep(self, path: bytes, flags: int) -> int:
        if path not in self._kept:
            self._kept[path] = os.open(path, flags)
        return self._kept[path]

    def read(self, path: bytes) -> bytes:
        if self.keeping:
            return os.pread(self.keep(path, os.O_RDONLY), _MAX_FILE_BYTES, 0)
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, _MAX_FILE_BYTES)
        finally:
            os.close(fd)

    def close(self) -> None:
        self.keeping = False
        while self._kept:
            os.close(self._kept.popitem()[1])


class _Files(Controller):  # type: ignore[misc]
    """Gives cgroupspy's typed files a plain folder. Its own nodes scan the whole tree, and know only v1."""

    def __init__(self, folder: str, descriptors: Descriptors) -> None:
        self._prefix = os.fsencode(folder) + b"/"
        self._descriptors = descriptors

    def get_property(self, filename: bytes) -> str:
        return self._descriptors.read(self._prefix + filename).decode().strip()

    def set_property(self, filename: bytes, value: object) -> None:
        fd = os.open(self._prefix + filename, os.O_WRONLY)
        try:
            os.write(fd, str(value).encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fsdecode(self._prefix + filename)) from None
        finally:
            os.close(fd)


class _Counts(BaseFileInterface):  # type: ignore[misc]
    """A long file of names and numbers, of which few are wanted. `DictFile` would convert them all."""

    readonly = True

    def sanitize_get(self, value: str) -> Callable[[str], int]:
        words = value.split()
        return lambda name: int(words[words.index(name) + 1])


class Memory(_Files, MemoryController):  # type: ignore[misc]
    stat = _Counts("memory.stat")
    event_control = BaseFileInterface("cgroup.event_control", writeonly=True)
    kernel_bytes = IntegerFile("memory.kmem.usage_in_bytes", readonly=True)


class Cpu(_Files, CpuController): ...  # type: ignore[misc]


class CpuAcct(_Files, CpuAcctController): ...  # type: ignore[misc]


class Pids(_Files):
    max = IntegerFile("pids.max")
    current = IntegerFile("pids.current", readonly=True)


class Unified(_Files):
    memory_max = IntegerFile("memory.max")
    memory_swap_max = IntegerFile("memory.swap.max")
    memory_peak = IntegerFile("memory.peak", readonly=True)
    memory_events = DictFile("memory.events", readonly=True)
    memory_stat = _Counts("memory.stat")
    cpu_max = BaseFileInterface("cpu.max")
    cpu_weight = IntegerFile("cpu.weight")
    cpu_stat = DictFile("cpu.stat", readonly=True)
    pids_max = IntegerFile("pids.max")
