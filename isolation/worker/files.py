"""A sandbox's files, reached from outside. The guest may be alive, and whatever it wrote is hostile."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, TypeVar

import trio

from pinfold.isolation.files import safe_paths, trees
from pinfold.isolation.files.exports import write_export
from pinfold.isolation.files.faults import file_faults
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.files.trees import Tree, TreeLimits
from pinfold.isolation.linux.disk import BLOCK_BYTES, DiskQuota
from pinfold.isolation.sharing.turns import in_bulk_thread, in_thread
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.streams import Download
from pinfold.protocols.limits import MB
from pinfold.protocols.sharing import HOST
from pinfold.protocols.worker.errors import HostDiskFull, OverQuota, SandboxLost, StartError, WorkerError
from pinfold.protocols.worker.facts import FileInfo, FileKind
from pinfold.protocols.worker.interface import Stream
from pinfold.protocols.worker.specs import CacheMount, Export, File, Scratch, Source, Upload
from pinfold.protocols.workspace.globs import Glob

T = TypeVar("T")

#: Writing this few small files, or reading one this small, is quicker than waking a thread.
FEW_FILES = 8
SMALL_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class Storage:
    """Where a worker's sandboxes get their files, and keep them."""

    blobs: LocalBlobs
    scratch_dir: Path
    floor: DiskFloor


class SandboxFiles:
    #: Whose work it is. For a dead worker's sandbox, that is not known.
    tenant = HOST

    def __init__(
        self, folders: Mapping[str, str | Path], mounts: Sequence[Scratch | CacheMount], storage: Storage
    ) -> None:
        """`folders` has the host's path of each mount that can be reached."""
        self._folders = folders
        self._mounts = mounts
        self._storage = storage
        self._uploads: dict[str, IO[bytes]] = {}
        #: Uploads that the thread at work may still be using.
        self._discarded = ExitStack()
        self._streams: set[Stream] = set()
        #: Set once a guest may be at work in the folders.
        self._quota: DiskQuota | None = None
        #: Held by the one thread at work in the folders, which their removal waits for.
        self._in_use = trio.Lock()
        self._closed = False
        self._input_bytes = 0

    def _folder(self, folder: str) -> Path:
        if self._closed:
            raise SandboxLost("The sandbox has been removed.")
        if folder not in self._folders:
            raise WorkerError(f"The sandbox has no folder {folder!r} of its own.")
        return Path(self._folders[folder])

    def _owner(self, named: int) -> int:
        return named

    async def _in_thread(self, work: Callable[[], T], *, bulk: bool = False) -> T:
        async with self._in_use:
            try:
                with file_faults():
                    return await (in_bulk_thread(work) if bulk else in_thread(work))
            finally:
                self._discarded.close()

    def refuse_calls(self) -> None:
        self._closed = True
        for stream in list(self._streams):
            stream.close()

    async def close(self) -> None:
        """Wait for work in the folders to end. Afterwards only a download that nobody will read can touch them."""
        self.refuse_calls()
        async with self._in_use:
            self.discard_uploads()
            self._discarded.close()

    @contextmanager
    def _open(self, source: Source) -> Iterator[IO[bytes]]:
        if not isinstance(source, Upload):
            with self._storage.blobs.open(source) as file:
                yield file
        elif upload := self._uploads.get(source.name):
            upload.seek(0)
            yield upload
        else:
            raise WorkerError(f"There is no upload {source.name!r}.")

    # In

    async def put(self, files: Sequence[File]) -> None:
        def write(check: Callable[[], None] | None) -> None:
            if check:
                self._expect(file.content for file in files)
            for file in files:
                with self._open(file.content) as source:
                    content = _Checked(source, check) if check else source
                    Tree(self._folder(file.folder), self._owner(file.owner)).write(
                        file.path, content, file.mode
                    )

        small = (isinstance(file.content, bytes) and len(file.content) <= SMALL_BYTES for file in files)
        if len(files) <= FEW_FILES and all(small):
            with file_faults():
                return write(None)
        await self._in_thread(partial(write, self._check_inputs))

    def _expect(self, sources: Iterable[Source]) -> None:
        """Refuse inputs that the disk has no room for.

        No quota is watched yet, and a run may name one blob many times.
        """
        floor, scratch = self._storage.floor, self._storage.scratch_dir
        size = sum(self._storage.blobs.size(source) for source in sources if not isinstance(source, Upload))
        self._input_bytes += size
        if self._input_bytes > floor.capacity_bytes(scratch):
            raise StartError(
                f"The run's inputs would leave the host less than {floor.mb} MB of disk. Send less."
            )
        self._check_floor(size)

    def _check_floor(self, size: int = 0) -> None:
        if (floor := self._storage.floor).spare_bytes(self._storage.scratch_dir) < size:
            raise HostDiskFull(f"less than sandbox.min_free_mb, {floor.mb} MB, would be free")

    def _check_inputs(self) -> None:
        trio.from_thread.check_cancelled()
        self._check_floor()

    async def upload(self, name: str, offset: int, data: bytes) -> None:
        # The daemon may have given up, and discarded it, before this call began.
        await trio.lowlevel.checkpoint_if_cancelled()
        storage = self._storage
        if self._closed:
            raise SandboxLost("The sandbox has been removed.")
        self._check_floor(len(data))
        with file_faults():
            if name not in self._uploads:
                self._uploads[name] = tempfile.TemporaryFile(dir=storage.scratch_dir)  # noqa: SIM115

        def write() -> None:
            with self._open(Upload(name)) as file:
                file.seek(offset)
                file.write(data)
                file.flush()

        await self._in_thread(write)

    def discard_upload(self, name: str) -> None:
        if file := self._uploads.pop(name, None):
            self._discarded.enter_context(file)
        if not self._in_use.locked():
            self._discarded.close()

    def discard_uploads(self) -> None:
        for name in list(self._uploads):
            self.discard_upload(name)

    async def unpack(self, folder: str, archive: Source, owner: int, max_bytes: int) -> None:
        nested = {
            PurePosixPath(mount.path).relative_to(folder).parts: mount
            for mount in self._mounts
            if mount.path.startswith(f"{folder}/")
        }
        filled = [steps for steps, mount in nested.items() if isinstance(mount, Scratch) and mount.writable]

        def is_covered(names: list[str]) -> bool:
            """Whether a path must be skipped because of a mount.

            Replacing a mount point would take it from the guest.
            """
            return any(
                tuple(names[: len(steps)]) == steps and (len(names) == len(steps) or steps not in filled)
                for steps in nested
            )

        def lay() -> None:
            target = self._folder(folder)
            if not self._quota:
                self._expect([archive])
            with self._open(archive) as tar:
                replaced = _check_room(tar, Tree(target), max_bytes, self._quota) if self._quota else 0
                # A file is whole beside the one that it replaces, for a moment.
                with self._quota.excusing(replaced) if self._quota else nullcontext():
                    trees.unpack(tar, target, owner=self._owner(owner), max_bytes=max_bytes, skip=is_covered)
            for steps in filled:
                _move_content(target, "/".join(steps), self._folder(nested[steps].path))

        await self._in_thread(lay, bulk=True)

    async def remove(self, folder: str, paths: Sequence[str]) -> None:
        await self._in_thread(lambda: list(map(Tree(self._folder(folder)).remove, paths)), bulk=True)

    # Out

    async def read_file(self, folder: str, path: str, max_bytes: int) -> bytes:
        with file_faults(), safe_paths.open_file(self._folder(folder), path, max_bytes) as file:
            if os.fstat(file.fileno()).st_size <= SMALL_BYTES:
                return file.read(min(max_bytes, SMALL_BYTES))
            return await in_thread(file.read, max_bytes)

    async def list_files(self, folder: str, path: str, max_entries: int) -> list[FileInfo]:
        top = self._folder(folder)
        # Most often there is no such folder, and so no need of a thread.
        with file_faults(), safe_paths.open_folder(top, path):
            pass
        return await self._in_thread(lambda: list(map(_info, safe_paths.walk(top, path, max_entries))))

    async def find_files(self, folder: str, patterns: Sequence[str], most: int) -> list[FileInfo]:
        top, globs = self._folder(folder), list(map(Glob, patterns))

        def skip(path: str, is_folder: bool) -> bool:
            trio.from_thread.check_cancelled()
            if is_folder and path.count("/") + 1 >= safe_paths.MAX_DEPTH:
                return True
            return not any(
                glob.may_match_beneath(path) if is_folder else glob.matches(path) for glob in globs
            )

        def find() -> list[FileInfo]:
            entries = (
                entry for _, entry in safe_paths.walk_with_parents(top, skip=skip) if not entry.is_folder
            )
            return list(map(_info, islice(entries, most)))

        return await self._in_thread(find, bulk=True)

    async def get(self, folder: str, export: Export, max_bytes: int) -> Download:
        top, storage = self._folder(folder), self._storage
        with file_faults():
            return Download(
                lambda out: write_export(
                    top, export, out, max_bytes, storage.blobs.open, storage.scratch_dir
                ),
                self._streams,
            )


class _Checked:
    def __init__(self, source: IO[bytes], check: Callable[[], None]) -> None:
        self._source, self._check = source, check

    def read(self, size: int = -1, /) -> bytes:
        self._check()
        return self._source.read(size)


def _info(entry: safe_paths.Entry) -> FileInfo:
    kind = FileKind.FILE if entry.is_file else FileKind.FOLDER if entry.is_folder else FileKind.OTHER
    return FileInfo(os.fsencode(entry.path), kind, entry.status.st_size)


def _move_content(top: Path, path: str, target: Path) -> None:
    with (
        suppress(FileNotFoundError),  # The mount lies in one that the tar does not reach.
        safe_paths.open_folder(top, path) as source,
        safe_paths.open_folder(target) as destination,
    ):
        _merge(source, destination)


def _merge(source: int, destination: int) -> None:
    for name in os.listdir(source):
        try:
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=destination)
        except OSError as error:
            if error.errno in (errno.EISDIR, errno.ENOTDIR):
                raise trees.BadTree(f"Cannot write {name[:200]!r}: {error.strerror}.") from error
            if error.errno != errno.ENOTEMPTY:
                raise
            with (
                safe_paths.open_folder(source, name) as old,
                safe_paths.open_folder(destination, name) as new,
            ):
                _merge(old, new)
            os.rmdir(name, dir_fd=source)


def _on_disk(size: int) -> int:
    return max(1, -(-size // BLOCK_BYTES)) * BLOCK_BYTES


def _check_room(tar: IO[bytes], tree: Tree, max_bytes: int, quota: DiskQuota) -> int:
    """Refuse a tar that the quota has no room for. Return the size of the files that it replaces."""
    sizes: dict[str, int] = {}
    for member, _ in trees.members(tar, TreeLimits(max_bytes)):
        names = trees.parts(member.name)
        for depth in range(1, len(names)):
            sizes.setdefault("/".join(names[:depth]), 0)
        size = member.size
        if member.islnk():  # It becomes a copy, of a file of the tar or of the folder.
            with tree.look(member.linkname) as original:
                size = sizes.get(
                    "/".join(trees.parts(member.linkname)), original.status.st_size if original else 0
                )
        sizes["/".join(names)] = size
        if len(sizes) > trees.MAX_ENTRIES:
            raise trees.BadTree(
                f"There are more than {trees.MAX_ENTRIES:,} files and folders; leave some out."
            )
    tar.seek(0)
    replaced = sum(max(BLOCK_BYTES, entry.status.st_blocks * 512) for entry in tree.pick(sizes))
    growth = sum(map(_on_disk, sizes.values())) - replaced
    if growth > 0 and growth >= (room := quota.room()):
        raise OverQuota(
            f"The files need {growth / MB:.1f} MB more, and the disk has {room / MB:.1f} MB left. "
            "Remove some files first, or use a larger shape."
        )
    return replaced
