"""The one limit that is watched rather than enforced: an account without privileges can set no disk quota."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import FIRST_GUEST_ID
from pinfold.isolation.files.safe_paths import MAX_DEPTH, TooDeep
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.limits import MB

POLL_SECONDS = 0.1
#: After a long walk the watch rests this many times as long, so that a large tree cannot occupy a core.
REST_FACTOR = 4
#: It rests up to this many times as long while the whole filesystem loses little of what the guest has left.
LONG_REST_FACTOR = 25
LITTLE_FRACTION = 0.25
#: Writing takes CPU. A guest that has used less than this since the last walk has written some tens of MB at
#: most, so it is walked only now and then, and one that has used none is not walked at all.
BUSY_NS = 20_000_000
QUIET_SECONDS = 5
#: A guest that has used no CPU for this long is looked at less often, so that many idle guests cost nothing.
IDLE_SECONDS, IDLE_POLL_SECONDS = 10, 0.5
#: Room for the largest node_modules. Each also costs a block of the quota, so small shapes run out sooner.
MAX_FILES = 1_000_000
BLOCK_BYTES = 4096
#: Counting this few entries is quicker than waking a thread.
FEW_FILES = 64
#: Below the floor, a guest that has written this much more is a writer. A log line or a result is not.
WRITER_BYTES = MB
#: More than any disk takes. The floor is not looked at again until this rate could have reached it.
FASTEST_BYTES_PER_SECOND = 16_384 * MB


#: The beats that someone is waiting for, by their times.
_beats = trio.lowlevel.RunVar[dict[float, trio.Event]]("beats")


async def _next_poll(seconds: float = POLL_SECONDS) -> None:
    """Sleep until the next beat that all sandboxes share, so that many of them need only one timer."""

    async def beat() -> None:
        await trio.sleep_until(due)
        beats.pop(due).set()

    due, beats = (trio.current_time() // seconds + 1) * seconds, _beats.get({})
    if due not in beats:
        beats[due] = trio.Event()
        _beats.set(beats)
        trio.lowlevel.spawn_system_task(beat)
    await beats[due].wait()


def _sizes(folders: Sequence[str], pids: Iterable[int], other_devices: Iterable[int] = ()) -> Iterator[int]:
    seen: set[tuple[int, int]] = set()
    devices = set(other_devices)

    def size(status: os.stat_result) -> int:
        if status.st_nlink != 1 and not stat.S_ISDIR(status.st_mode):
            if (status.st_dev, status.st_ino) in seen:
                return 0
            seen.add((status.st_dev, status.st_ino))
        return max(BLOCK_BYTES, status.st_blocks * 512)

    for folder in folders:
        with suppress(FileNotFoundError):
            devices.add(os.stat(folder).st_dev)
            if not _is_empty(folder):
                yield from (
                    size(entry.status) for entry in safe_paths.walk(folder, "", sys.maxsize, ordered=False)
                )
    yield from map(size, _deleted_files(pids, devices))


def _is_empty(folder: str) -> bool:
    """Whether a folder is empty, as most are. This is several times quicker than a walk."""
    with os.scandir(folder) as listing:
        return next(listing, None) is None


def _deleted_files(pids: Iterable[int], devices: set[int]) -> Iterator[os.stat_result]:
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as listing:
            for item in listing:
                with suppress(OSError):
                    status = item.stat()
                    # A file that no guest owns is one that the worker gave as an input.
                    if status.st_nlink == 0 and status.st_dev in devices and status.st_uid >= FIRST_GUEST_ID:
                        yield status


def _bytes_written(pids: Iterable[int]) -> int:
    """Count the bytes that these processes and their reaped children have written to any file, however hidden."""
    total = 0
    for pid in pids:
        with suppress(OSError):
            total += int(Path(f"/proc/{pid}/io").read_text().split("\nwrite_bytes:")[1].split()[0])
    return total


class DiskQuota:
    """One quota over all of a sandbox's writable folders. A check gives the reason to stop it, or None."""

    def __init__(
        self,
        folders: Sequence[str],
        limit_mb: int,
        pids: Callable[[], list[int]],
        devices: Sequence[int] = (),
    ) -> None:
        """`devices` are those under which the guest sees these folders' files, where that is not their own."""
        self._devices = devices
        self._folders = list(folders)
        self._limit_mb = limit_mb
        self._pids = pids
        self._excused_bytes = 0
        self._excused_files = 0
        self._used = 0

    def add_filled(self, folders: Sequence[str]) -> None:
        """Count only what these folders gain from now on. Blocks."""
        self._folders += folders
        with suppress(TooDeep):
            for size in _sizes(folders, ()):
                self._excused_bytes += size
                self._excused_files += 1

    def _measure(self, *, alive: bool, give_up_after: int | None = None) -> str | None:
        used = -self._excused_bytes
        try:
            for count, size in enumerate(
                _sizes(self._folders, self._pids() if alive else (), self._devices), 1
            ):
                used += size
                if used >= self._limit_mb * MB:
                    return f"It used all of its {self._limit_mb} MB of disk."
                if count - self._excused_files > MAX_FILES:
                    return f"It made more than {MAX_FILES} files and folders."
                if count == give_up_after:
                    raise trio.WouldBlock
        except TooDeep:
            return f"It nested folders more than {MAX_DEPTH} deep."
        self._used = used
        return None

    def room(self) -> int:
        """How many more bytes it may hold. Blocks."""
        return 0 if self._measure(alive=True) else self._limit_mb * MB - self._used

    @contextmanager
    def excusing(self, size: int) -> Iterator[None]:
        """Leave `size` bytes out of the count while the worker itself holds them in the guest's folders."""
        self._excused_bytes += size
        try:
            yield
        finally:
            self._excused_bytes -= size

    async def check_remains(self) -> str | None:
        """Measure the files once a process has ended. Return the reason if they are over the quota."""
        try:
            return self._measure(alive=False, give_up_after=FEW_FILES)
        except trio.WouldBlock:
            return await in_thread(lambda: self._measure(alive=False))

    async def watch(self, scratch: Path, floor: DiskFloor, cpu_ns: Callable[[], int]) -> str:
        while True:
            began, cpu_before, free_before = time.monotonic(), cpu_ns(), floor.spare_bytes(scratch)
            reason = await in_thread(lambda: self._measure(alive=True), abandon_on_cancel=True)
            if reason:
                return reason
            taken, little = time.monotonic() - began, LITTLE_FRACTION * (self._limit_mb * MB - self._used)
            await trio.sleep(max(POLL_SECONDS, REST_FACTOR * taken))
            rested = began + min(QUIET_SECONDS, LONG_REST_FACTOR * taken)
            while time.monotonic() < rested and free_before - floor.spare_bytes(scratch) < little:
                await _next_poll()
            while cpu_ns() - cpu_before < (BUSY_NS if time.monotonic() - began < QUIET_SECONDS else 1):
                await _next_poll(
                    POLL_SECONDS if time.monotonic() - began < IDLE_SECONDS else IDLE_POLL_SECONDS
                )

    async def watch_floor(self, scratch: Path, floor: DiskFloor) -> str:
        """Watch the host's floor of free disk. This is separate from `watch`, which a guest can slow down or blind."""
        before: tuple[int, int] | None = None
        while True:
            if (spare := floor.spare_bytes(scratch)) >= 0:
                before = None
                if spare > FASTEST_BYTES_PER_SECOND:
                    await trio.sleep(min(QUIET_SECONDS, spare / FASTEST_BYTES_PER_SECOND))
                    continue
            else:
                now = self._used, await in_thread(lambda: _bytes_written(self._pids()))
                before = before or now
                if max(now[0] - before[0], now[1] - before[1]) >= WRITER_BYTES:
                    return f"It kept writing while the host had less than {floor.mb} MB of disk free."
            await _next_poll()
