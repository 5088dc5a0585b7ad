"""The worker's two kinds of `Sandbox`: one with a guest, and one of which a dead worker left only the files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.faults import HOST_ERRORS, file_faults, host_fault
from pinfold.isolation.linux.bootstrap import SANDBOXES
from pinfold.isolation.linux.disk import DiskQuota
from pinfold.isolation.linux.posture import read_posture
from pinfold.isolation.net.pairs import PairEnd
from pinfold.isolation.worker.cache import FolderCache
from pinfold.isolation.worker.container import Container
from pinfold.isolation.worker.dev_guest import DevGuest
from pinfold.isolation.worker.files import SandboxFiles, Storage
from pinfold.isolation.worker.guest import Guest
from pinfold.isolation.worker.network import Network
from pinfold.isolation.worker.process import Process
from pinfold.isolation.worker.records import Record, write_record
from pinfold.isolation.worker.shared_guest import SessionGuest, SharedGuest
from pinfold.isolation.worker.steps import PlanProcess, Steps
from pinfold.isolation.worker.streams import Connection
from pinfold.isolation.worker.tool_process import ToolProcess
from pinfold.protocols import authorities
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.worker.errors import BadFiles, SandboxLost, StartError, WorkerError
from pinfold.protocols.worker.facts import Posture, ProcessInfo, TreeSize
from pinfold.protocols.worker.specs import (
    GIVEN,
    CacheKey,
    File,
    Hold,
    Pipe,
    ProcessSpec,
    Scratch,
    SecurityProfile,
    Settings,
)
from pinfold.protocols.worker.steps import Plan

_GUESTS: dict[SecurityProfile, type[Guest]] = {
    SecurityProfile.DEV: DevGuest,
    SecurityProfile.SESSION: SessionGuest,
}


class LiveSandbox(SandboxFiles):
    def __init__(
        self,
        container: Container,
        storage: Storage,
        cache: FolderCache,
        nursery: trio.Nursery,
        on_lasting: Callable[[], None],
        settings: Callable[[], Settings],
    ) -> None:
        """The container's init is waiting. `nursery` is cancelled after `refuse_calls`."""
        spec = container.spec
        super().__init__({**container.folders, **container.checkouts}, spec.mounts, storage)
        writable = [container.folders[m.path] for m in spec.mounts if isinstance(m, Scratch) and m.writable]
        devices = [container.writable_root.device] if container.writable_root else []
        self._disk = DiskQuota(writable, spec.shape.disk_mb, container.cgroup.pids, devices)
        self._container = container
        self._cache = cache
        self._sandboxes = storage.scratch_dir / SANDBOXES
        self._network = Network(container, nursery, lambda: settings().proxy)
        self._settings = settings
        self._trusting: dict[str, str] | None = None
        kind = _GUESTS.get(spec.profile, Guest)
        self.guest = kind(container, self._disk, storage.scratch_dir, storage.floor, nursery, on_lasting)
        self.processes: dict[str, Process] = {}
        self._nursery = nursery
        self.name, self.tenant = container.name, spec.tenant
        #: The daemon's id for it, once it has been handed out.
        self.id = ""
        #: While this file exists, the sandbox's folders outlast the worker.
        self.record: Path | None = None

    def _owner(self, named: int) -> int:
        return self._container.account_for(named).user

    async def count_files(self) -> None:
        """Count the files before handing it out.

        A saved root counts against the guest, and a cache's content does not.
        """
        if checkouts := [str(folder) for folder in self._container.checkouts.values()]:
            await self._in_thread(lambda: self._disk.add_filled(checkouts))
        if isinstance(self.guest, DevGuest) and self._container.spec.saved_root:
            await self.guest.measure()

    async def spawn(self, process_id: str, spec: ProcessSpec | Plan | Hold) -> Process:
        container = self._container
        if self._closed:
            raise SandboxLost("The sandbox has been removed.")
        if process_id in self.processes:
            return self.processes[process_id]
        self._quota = self._disk
        with file_faults():
            if container.spec.keep_files and not self.record:
                self.record = write_record(self._sandboxes, container.name, self.id, container.folders)
            process = self.processes[process_id] = self._start(process_id, spec)
        if isinstance(process, PlanProcess):
            await process.begun.wait()  # So that the first step need not wait behind the reply.
        return process

    def _start(self, process_id: str, spec: ProcessSpec | Plan | Hold) -> Process:
        if isinstance(spec, Hold):
            if not isinstance(self.guest, DevGuest):
                raise WorkerError("Only a sandbox with the profile DEV can be held.")
            return self.guest.hold()
        if isinstance(spec, Plan):
            prefix = f"{process_id}." if isinstance(self.guest, SharedGuest) else ""
            steps = Steps(spec, self._container, self.guest, self._storage, prefix)
            self._nursery.start_soon(steps.run)
            return steps.process
        source = None if isinstance(spec.stdin, Pipe | None) else self._storage.blobs.open(spec.stdin)
        process = self.guest.spawn(spec, source)
        if isinstance(process, ToolProcess):
            process.list_in(self._streams)
        return process

    async def stdio(self, process_id: str) -> PairEnd:
        if not isinstance(process := self.processes.get(process_id), ToolProcess):
            raise SandboxLost("The sandbox has no such run of the file tool.")
        return process.stdio

    async def process(self, process_id: str) -> Process | None:
        return self.processes.get(process_id)

    async def list_processes(self) -> list[ProcessInfo]:
        return [await process.describe(name) for name, process in list(self.processes.items())]

    def forget(self, process_id: str) -> None:
        if process := self.processes.pop(process_id, None):
            process.forget()

    async def listen(self, port: int) -> None:
        await self._network.listen(port)

    async def accept(self, port: int) -> Connection:
        return Connection(await self._network.accept(port), self._streams)

    async def allow_egress(self, endpoints: Sequence[str], port: int) -> dict[str, str]:
        if self._trusting is None:
            self._trusting = await self._give_authorities() if endpoints else {}
        return await self._network.allow_egress(endpoints, port) | self._trusting

    async def _give_authorities(self) -> dict[str, str]:
        bundle = self._settings().authorities
        folder = GIVEN.path if self._container.writable_root else authorities.FOLDER
        if not bundle or folder not in self._container.folders:
            return {}
        await self.put([File(folder, authorities.FILENAME, bundle)])
        return authorities.environment(f"{folder}/{authorities.FILENAME}", self._container.image.env)

    async def refused(self, known: int, wait: bool) -> list[str]:
        return await self._network.refused(known, wait)

    async def inspect(self) -> Posture:
        try:
            return read_posture(self._container.init_pid)
        except OSError as error:
            if error.errno in HOST_ERRORS:
                raise host_fault(error) from error
            raise StartError("The sandbox had gone before it could be inspected.") from error

    async def save_cache(self, folder: str, path: str, key: CacheKey, limit: TreeSize | None) -> bool:
        def save() -> bool:
            top = self._folder(folder)
            if folder in self._container.checkouts and not path:
                return self._cache.give_back(top, limit)
            try:
                with safe_paths.open_folder(top, path, lambda parent, name: os.mkdir(name, dir_fd=parent)):
                    pass
            except safe_paths.UnsafePath:
                raise BadFiles(f"It left a {path} that is not a folder.") from None
            return self._cache.save(top / path, key, self._container.account.user, limit)

        self.stop(Ending.CANCELLED, None)
        await self.guest.dead.wait()
        return await self._in_thread(save)

    def stop(self, ending: Ending, detail: str | None) -> None:
        self.guest.stop(Exit(ending, detail=detail))

    def refuse_calls(self) -> None:
        super().refuse_calls()
        self._network.close()


class RecoveredSandbox(SandboxFiles):
    def __init__(self, record: Record, storage: Storage) -> None:
        super().__init__(record.folders, (), storage)
        self.name = record.path.stem
        self.record = record.path
        self.processes: dict[str, Process] = {}

    async def process(self, process_id: str) -> None:
        return None

    def forget(self, process_id: str) -> None:
        """Do nothing, since a recovered sandbox has no process."""

    def stop(self, ending: Ending, detail: str | None) -> None:
        """Do nothing, since the guest died with the worker that had it."""

    async def _needs_guest(self, *arguments: object) -> NoReturn:
        raise SandboxLost("Only the sandbox's files are left.")

    spawn = stdio = list_processes = listen = accept = allow_egress = refused = inspect = save_cache = (
        _needs_guest
    )
