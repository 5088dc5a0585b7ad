"""A worker in memory, on trio's clock alone. tests/isolation/worker/test_contract.py holds it to the real one.

Its guests run `("sh", "-c", script)`, where the script is any of these, joined by `;`:

    echo WORD    echo WORD >&2    echo WORD > PATH    cat    cat PATH    sleep N    exit N    kill -9 $$

It has no network, steps, images, patches or fingerprints, and no limit on memory or disk.
"""

import io
import math
import posixpath
import tarfile
from contextlib import suppress
from dataclasses import replace

import trio

from pinfold.protocols.endings import Ending, Exit, Usage
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import BadFiles, NoSuchFile, SandboxLost, StartError, WorkerError
from pinfold.protocols.worker.facts import (
    Chunk,
    FileInfo,
    FileKind,
    ProcessStatus,
    SandboxStatus,
    Statistics,
    WorkerInfo,
)
from pinfold.protocols.worker.interface import CHUNK_BYTES
from pinfold.protocols.worker.specs import CacheMount, FileContent, Output, Pipe, Settings, Upload
from pinfold.protocols.workspace.globs import Glob

MAX_UNREAD_BYTES = 4 * MB
EXPIRED = "The lease expired: the daemon did not renew it in time."
DIED = "The worker stopped while the run was in progress."


def _join(folder, path):
    if path.startswith("/") or ".." in path.split("/"):
        raise BadFiles(f"The path {path!r} leaves the folder.")
    return posixpath.normpath(f"{folder}/{path}")


def _untar(archive, max_bytes):
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            files = {member.name: tar.extractfile(member).read() for member in tar if member.isreg()}
    except tarfile.TarError as error:
        raise BadFiles(f"This is not a readable tar ({error}).") from None
    return _within(files, max_bytes)


def _within(files, max_bytes):
    if sum(map(len, files.values())) > max_bytes:
        raise BadFiles(f"The files hold more than {max_bytes:,} bytes; leave some out.")
    return files


class _Spool:
    def __init__(self):
        self.data, self.kept_from, self.read_to, self.truncated = bytearray(), 0, 0, False


class FakeProcess:
    def __init__(self, box, spec):
        self.spec, self.exit = spec, None
        self._box, self._started = box, trio.current_time()
        self._spools = {output: _Spool() for output in Output}
        self._stdin_open = isinstance(spec.stdin, Pipe)
        self._stdin = bytearray(b"" if self._stdin_open else box.content(spec.stdin or b""))
        self._stdin_read = 0
        self._scope = trio.CancelScope(deadline=self._started + spec.wall_seconds)
        self._changed = trio.Event()

    def wake(self):
        self._changed.set()
        self._changed = trio.Event()

    async def _until(self, condition):
        while not condition():
            await self._changed.wait()

    async def _answer_when(self, condition):
        """A call in flight gets its answer even if the sandbox goes, but not if the worker does."""
        await self._box.reach()
        await self._until(lambda: self._box.crashed or condition())
        if self._box.crashed:
            raise SandboxLost(DIED)

    # The guest

    def end(self, exit):
        if self.exit is None:
            self.exit = replace(exit, usage=Usage(round((trio.current_time() - self._started) * 1000)))
            self._scope.cancel()
        self.wake()

    async def run(self):
        spec = self.spec
        with self._scope:
            self.end(await self._interpret())
        self.end(Exit(Ending.TIMEOUT, detail=f"It was still running after {spec.wall_seconds:g} seconds."))
        for other in self._box.processes.values() if spec.kill_others_on_exit else ():
            other.end(Exit(Ending.SIGNALED, signal=9))

    async def _interpret(self):
        spec, box, status = self.spec, self._box, 0
        if not box.is_folder(spec.cwd):
            return Exit(
                Ending.FAILED_TO_START, detail=f"Could not enter {spec.cwd!r}: No such file or directory."
            )
        if spec.argv[:2] != ("sh", "-c"):
            return Exit(
                Ending.FAILED_TO_START, detail=f"Could not run {spec.argv[0]!r}: No such file or directory."
            )
        for command in spec.argv[2].split(";"):
            await trio.lowlevel.checkpoint()
            status = 0
            match command.split():
                case ["echo", word]:
                    await self._print(Output.STDOUT, f"{word}\n".encode())
                case ["echo", word, ">&2"]:
                    await self._print(Output.STDERR, f"{word}\n".encode())
                case ["echo", word, ">", path] if box.is_writable(path := posixpath.join(spec.cwd, path)):
                    box.files[path] = f"{word}\n".encode()
                case ["cat", path] if (path := posixpath.join(spec.cwd, path)) in box.files:
                    await self._print(Output.STDOUT, box.files[path])
                case ["echo", _, ">", path] | ["cat", path]:
                    await self._print(Output.STDERR, f"sh: can't open {path}\n".encode())
                    status = 1
                case ["cat"]:
                    while data := await self._read_stdin():
                        await self._print(Output.STDOUT, data)
                case ["sleep", seconds]:
                    await trio.sleep(float(seconds))
                case ["exit", code]:
                    return Exit(Ending.EXITED, exit_code=int(code))
                case ["kill", "-9", "$$"]:
                    return Exit(Ending.SIGNALED, signal=9)
                case _:
                    raise NotImplementedError(f"The fake worker's sh has no {command!r}.")
        return Exit(Ending.EXITED, exit_code=status)

    async def _read_stdin(self):
        await self._until(lambda: len(self._stdin) > self._stdin_read or not self._stdin_open)
        data, self._stdin_read = bytes(self._stdin[self._stdin_read :]), len(self._stdin)
        return data

    async def _print(self, output, data):
        spool = self._spools[output if self.spec.separate_stderr else Output.STDOUT]
        cap = self.spec.output_bytes
        for start in range(0, len(data), CHUNK_BYTES):
            await self._until(lambda: cap is not None or len(spool.data) - spool.read_to < MAX_UNREAD_BYTES)
            spool.data += data[start : start + CHUNK_BYTES]
            if cap is not None and len(spool.data) > cap:
                spool.data, spool.truncated = spool.data[:cap], True
            self.wake()

    # The interface

    async def read(self, output, offset, max_bytes, keep_from, gather_seconds):
        await self._box.reach()
        spool, wanted = self._spools[output], offset + min(max_bytes, CHUNK_BYTES)
        if not spool.kept_from <= offset <= len(spool.data):
            raise WorkerError(f"The output is held from {spool.kept_from}, and not at {offset}.")
        spool.kept_from = max(spool.kept_from, min(keep_from, offset))
        await self._answer_when(lambda: len(spool.data) > offset or self.exit)
        with trio.move_on_after(gather_seconds):
            await self._until(lambda: len(spool.data) >= wanted or self.exit)
        if self._box.crashed:
            raise SandboxLost(DIED)
        data = bytes(spool.data[offset:wanted])
        spool.read_to = max(spool.read_to, offset + len(data))
        self.wake()
        return Chunk(data, self.exit if wanted >= len(spool.data) else None, spool.truncated)

    async def write(self, offset, data):
        await self._box.reach()
        if self.exit or not self._stdin_open:
            return offset + len(data) <= len(self._stdin)
        if offset > len(self._stdin):
            raise WorkerError(f"The input has {len(self._stdin)} bytes, so none can follow at {offset}.")
        self._stdin += data[len(self._stdin) - offset :]
        self.wake()
        return True

    async def close_stdin(self):
        await self._box.reach()
        self._stdin_open = False
        self.wake()

    async def signal(self, number):
        """Every signal kills."""
        await self._box.reach()
        self.end(Exit(Ending.SIGNALED, signal=number))

    async def status(self):
        await self._box.reach()
        spent = trio.current_time() - self._started
        left = max(0, self.spec.wall_seconds - spent)
        return ProcessStatus(spent, left, len(self._stdin), len(self._spools[Output.STDOUT].data))

    async def wait(self):
        await self._answer_when(lambda: self.exit)
        return self.exit


class _Download:
    def __init__(self, produce):
        self._produce, self._file = produce, None

    async def receive(self):
        await trio.lowlevel.checkpoint()
        self._file = self._file or io.BytesIO(self._produce())
        return self._file.read(CHUNK_BYTES)

    def close(self):
        pass


class FakeSandbox:
    def __init__(self, worker, sandbox_id, spec, files):
        self.id, self.spec = sandbox_id, spec
        #: Each file's bytes, by the guest's path.
        self.files = files
        self.processes = {}
        self.lease = trio.CancelScope()
        self.lost = None
        #: Why no call reaches it any more.
        self.gone = None
        self.crashed = self.recovered = False
        self._worker, self._uploads, self._stopped = worker, {}, None

    @property
    def keeps_files(self):
        return self.spec.keep_files and bool(self.processes or self.recovered)

    async def reach(self, folder=None):
        await trio.lowlevel.checkpoint()
        if self.gone:
            raise SandboxLost(self.gone)
        if folder is not None and all(mount.path != folder for mount in self.spec.mounts):
            raise WorkerError(f"The sandbox has no folder {folder!r} of its own.")

    async def expire(self):
        with self.lease:
            await trio.sleep_forever()
        if not self.gone:
            self.lost = EXPIRED
            self.stop(Ending.LOST, EXPIRED)
            self.gone = None if self.keeps_files else EXPIRED

    def content(self, source):
        if isinstance(source, Upload):
            if source.name not in self._uploads:
                raise WorkerError(f"There is no upload {source.name!r}.")
            return bytes(self._uploads[source.name])
        return source if isinstance(source, bytes) else self._worker.read_blob(source.digest)

    def is_folder(self, path):
        known = [*self.files, *(f"{mount.path}/" for mount in self.spec.mounts)]
        return path == "/" or any(name.startswith(f"{path}/") for name in known)

    def is_writable(self, path):
        around = [mount for mount in self.spec.mounts if path.startswith(f"{mount.path}/")]
        return bool(around) and max(around, key=lambda mount: mount.path).writable

    def _beneath(self, top):
        if not self.is_folder(top):
            raise (
                BadFiles("It is not a folder.")
                if top in self.files
                else NoSuchFile("There is no such folder.")
            )
        return {name[len(top) + 1 :]: data for name, data in self.files.items() if name.startswith(f"{top}/")}

    def _file(self, path, max_bytes):
        if path not in self.files:
            raise (
                BadFiles("It is a folder.") if self.is_folder(path) else NoSuchFile("There is no such file.")
            )
        return _within({path: self.files[path]}, max_bytes)[path]

    # The interface

    async def put(self, files):
        for file in files:
            await self.reach(file.folder)
            self.files[_join(file.folder, file.path)] = self.content(file.content)

    async def upload(self, name, offset, data):
        await self.reach()
        self._uploads.setdefault(name, bytearray())[offset : offset + len(data)] = data

    def discard_upload(self, name):
        self._uploads.pop(name, None)

    async def unpack(self, folder, archive, owner, max_bytes):
        await self.reach(folder)
        for name, data in _untar(self.content(archive), max_bytes).items():
            if self.is_writable(path := _join(folder, name)) or not self.is_writable(f"{folder}/"):
                self.files[path] = data

    async def remove(self, folder, paths):
        await self.reach(folder)
        for path in paths:
            self.files.pop(_join(folder, path), None)

    async def read_file(self, folder, path, max_bytes):
        await self.reach(folder)
        return self._file(_join(folder, path), max_bytes)

    async def list_files(self, folder, path, max_entries):
        await self.reach(folder)
        found = {}
        for name, data in self._beneath(_join(folder, path)).items():
            found[name] = (FileKind.FILE, len(data))
            while name := posixpath.dirname(name):
                found[name] = (FileKind.FOLDER, 0)
        if len(found) > max_entries:
            raise BadFiles(f"There are more than {max_entries} entries.")
        names = sorted(found, key=lambda name: name.split("/"))
        return [FileInfo(posixpath.join(path, name).encode(), *found[name]) for name in names]

    async def find_files(self, folder, patterns, most):
        listed = await self.list_files(folder, "", math.inf)
        files = (entry for entry in listed if entry.kind is FileKind.FILE)
        return [file for file in files if any(Glob(each).matches(file.path.decode()) for each in patterns)][
            :most
        ]

    async def get(self, folder, export, max_bytes):
        def produce():
            if isinstance(export, FileContent):
                return self._file(_join(folder, export.path), max_bytes)
            files = self._beneath(_join(folder, export.path))
            chosen = {
                name: files[name] for name in sorted(files) if export.only is None or name in export.only
            }
            with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
                for name, data in _within(chosen, max_bytes).items():
                    (member := tarfile.TarInfo(name)).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
            return packed.getvalue()

        await self.reach(folder)
        return _Download(produce)

    async def save_cache(self, folder, path, key, limit):
        await self.reach(folder)
        self.stop(Ending.CANCELLED, None)
        files, worker = {}, self._worker
        with suppress(NoSuchFile):
            files = self._beneath(_join(folder, path))
        too_large = limit and (len(files) > limit.files or sum(map(len, files.values())) > limit.bytes)
        if too_large or key in worker.cache or (self.id, key) in worker.outdated:
            return False
        worker.cache[key], worker.used[key] = files, trio.current_time()
        return True

    async def spawn(self, process_id, spec):
        await self.reach()
        if self.recovered:
            raise SandboxLost("Only the sandbox's files are left.")
        if process_id not in self.processes:
            process = self.processes[process_id] = FakeProcess(self, spec)
            self._worker.spawned.append((self.id, spec))
            if self._stopped:
                process.end(self._stopped)
            self._worker.nursery.start_soon(process.run)
        return self.processes[process_id]

    async def process(self, process_id):
        await self.reach()
        return self.processes.get(process_id)

    def stop(self, ending, detail):
        self._stopped = self._stopped or Exit(ending, detail=detail)
        for process in self.processes.values():
            process.end(self._stopped)


class FakeWorker:
    def __init__(self, nursery, *, vcpu=64, memory_mb=1 << 20, read_blob=None):
        """`read_blob` gives the bytes of a digest. By default they are those in `blobs`."""
        self.nursery = nursery
        self.blobs = {}
        self.read_blob = read_blob or self.blobs.__getitem__
        #: Each process that was spawned, as its sandbox's id and its spec.
        self.spawned = []
        #: Those that were not destroyed, by id.
        self.sandboxes = {}
        #: While it is set, `create` raises this error, or waits for this `trio.Event`.
        self.create_fault = None
        self.cache, self.used, self.outdated = {}, {}, set()
        self.settings = Settings()
        self._capacity = vcpu, memory_mb
        self._id = new_id("wrk")
        self._destroyed = []

    @property
    def described(self):
        return WorkerInfo(self._id, "fake", *self._capacity, rootless=True, cgroup_version=2)

    def crash(self):
        """The worker dies, and another takes its place."""
        self._id, boxes = new_id("wrk"), list(self.sandboxes.values())
        for box in boxes:
            box.crashed = True
            self._remove(box, DIED)
            if box.keeps_files:
                kept = self.sandboxes[box.id] = FakeSandbox(self, box.id, box.spec, box.files)
                kept.lost, kept.recovered = DIED, True

    def _remove(self, box, why):
        del self.sandboxes[box.id]
        box.gone = why
        box.stop(Ending.CANCELLED, None)
        box.lease.cancel()

    def _mount(self, mount):
        if not mount.writable:
            if mount.key not in self.cache:
                raise StartError(f"The worker's cache of {mount.key.group} no longer has what the run needs.")
            return self.cache[mount.key]
        files = self.cache.pop(mount.key, {})
        if mount.fresh:
            self.outdated |= {(sandbox_id, mount.key) for sandbox_id in self.sandboxes}
        return {} if mount.fresh else files

    # The interface

    async def info(self):
        await trio.lowlevel.checkpoint()
        return self.described

    async def statistics(self):
        await trio.lowlevel.checkpoint()
        return Statistics(in_use=sum(not (box.gone or box.recovered) for box in self.sandboxes.values()))

    async def configure(self, settings):
        await trio.lowlevel.checkpoint()
        self.settings = settings

    async def logs(self):
        await trio.sleep_forever()

    async def create(self, sandbox_id, spec):
        await trio.lowlevel.checkpoint()
        destroyed_before = self._destroyed.count(sandbox_id)
        if isinstance(self.create_fault, Exception):
            raise self.create_fault
        if self.create_fault is not None:
            await self.create_fault.wait()
        if self._destroyed.count(sandbox_id) > destroyed_before:
            raise SandboxLost("The sandbox was destroyed.")
        if sandbox_id not in self.sandboxes:
            cached = [mount for mount in spec.mounts if isinstance(mount, CacheMount)]
            files = {_join(m.path, name): data for m in cached for name, data in self._mount(m).items()}
            box = self.sandboxes[sandbox_id] = FakeSandbox(self, sandbox_id, spec, files)
            box.lease.deadline = trio.current_time() + self.settings.lease_seconds
            self.nursery.start_soon(box.expire)
        if (box := self.sandboxes[sandbox_id]).gone:
            raise SandboxLost(box.gone)
        return box

    async def attach(self, sandbox_id):
        await trio.lowlevel.checkpoint()
        box = self.sandboxes.get(sandbox_id)
        return box if box and not box.gone else None

    async def renew(self, sandbox_ids):
        await trio.lowlevel.checkpoint()
        for box in self.sandboxes.values():
            if box.id in sandbox_ids:
                box.lease.deadline = trio.current_time() + self.settings.lease_seconds
        return [SandboxStatus(box.id, box.lost) for box in self.sandboxes.values()]

    def destroy(self, sandbox_id):
        self._destroyed.append(sandbox_id)
        if box := self.sandboxes.get(sandbox_id):
            self._remove(box, "The sandbox has been removed.")

    async def has_cache(self, key):
        await trio.lowlevel.checkpoint()
        self.used[key] = trio.current_time()
        return key in self.cache

    async def fill_cache(self, key, archive):
        if not await self.has_cache(key):
            self.cache[key] = _untar(archive, len(archive))

    async def trim_cache(self, group, limits):
        await trio.lowlevel.checkpoint()
        mounts = [mount for box in self.sandboxes.values() if not box.gone for mount in box.spec.mounts]
        keep = {*limits.keep, *(mount.key for mount in mounts if isinstance(mount, CacheMount))}
        room = math.inf if limits.max_bytes is None else limits.max_bytes
        for key in sorted((key for key in self.cache if key.group == group), key=self.used.get, reverse=True):
            age, size = trio.current_time() - self.used[key], sum(map(len, self.cache[key].values()))
            if (
                key in keep
                or age <= limits.grace_seconds
                or (age <= limits.max_idle_seconds and size <= room)
            ):
                room -= size
            else:
                del self.cache[key]
