"""Routes for kept sandboxes. `pinfold.Sandbox` wraps them for one sandbox."""

from collections.abc import Mapping
from typing import IO

from pinfold.asks import Ask, Body, Chunks, path
from pinfold.protocols.api.code import CodeResult
from pinfold.protocols.api.pages import Event, Page
from pinfold.protocols.api.sandboxes import Connection, Done, FileEntry, FileList, Process, Sandbox, Snapshot
from pinfold.protocols.api.steps import StepResult
from pinfold.resource import Resource, W, download, endpoint, stream


def _at(sandbox_id: str, *steps: str) -> str:
    return path("sandboxes", sandbox_id, *steps)


class Sandboxes(Resource[W]):
    @endpoint
    def create(self, request: Body | None = None, *, wait: float | None = None) -> Ask[Sandbox]:
        """Takes a `NewSandbox`, and waits up to `wait` seconds for it to run."""
        return Ask("POST", path("sandboxes"), Sandbox, request or {}, {"wait": wait})

    @endpoint
    def get(self, sandbox_id: str, *, wait: float | None = None) -> Ask[Sandbox]:
        return Ask("GET", _at(sandbox_id), Sandbox, query={"wait": wait})

    @endpoint
    def list(
        self,
        *,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> Ask[Page[Sandbox]]:
        label = [f"{key}={value}" for key, value in (labels or {}).items()]
        query = {"state": state, "label": label, "cursor": cursor, "limit": limit}
        return Ask("GET", path("sandboxes"), Page[Sandbox], query=query)

    @endpoint
    def change(self, sandbox_id: str, request: Body) -> Ask[Sandbox]:
        """Takes `timeout_seconds`, `idle_seconds` or both."""
        return Ask("PATCH", _at(sandbox_id), Sandbox, request)

    @endpoint
    def pause(self, sandbox_id: str, *, wait: float | None = None) -> Ask[Sandbox]:
        """By default it waits until the files are saved."""
        return Ask("POST", _at(sandbox_id, "pause"), Sandbox, query={"wait": wait})

    @endpoint
    def resume(self, sandbox_id: str, *, wait: float | None = None) -> Ask[Sandbox]:
        return Ask("POST", _at(sandbox_id, "resume"), Sandbox, query={"wait": wait})

    @endpoint
    def snapshot(self, sandbox_id: str, name: str) -> Ask[Snapshot]:
        return Ask("POST", _at(sandbox_id, "snapshot"), Snapshot, {"name": name})

    @endpoint
    def remove(self, sandbox_id: str) -> Ask[Sandbox]:
        return Ask("DELETE", _at(sandbox_id), Sandbox)

    # Code

    @endpoint
    def code(self, sandbox_id: str, request: Body) -> Ask[CodeResult]:
        """Takes a `Code`."""
        return Ask("POST", _at(sandbox_id, "code"), CodeResult, request)

    @endpoint
    def remove_context(self, sandbox_id: str, context: str | None = None) -> Ask[Done]:
        return Ask("DELETE", _at(sandbox_id, "code"), Done, query={"context": context})

    # Processes

    @endpoint
    def exec(self, sandbox_id: str, request: Body) -> Ask[StepResult]:
        """Takes a step, and `user`."""
        return Ask("POST", _at(sandbox_id, "exec"), StepResult, request)

    @endpoint
    def start(self, sandbox_id: str, request: Body) -> Ask[Process]:
        """Takes a `NewProcess`."""
        return Ask("POST", _at(sandbox_id, "processes"), Process, request)

    @endpoint
    def processes(self, sandbox_id: str) -> Ask[Page[Process]]:
        return Ask("GET", _at(sandbox_id, "processes"), Page[Process])

    @endpoint
    def process(self, sandbox_id: str, process_id: str) -> Ask[Process]:
        return Ask("GET", _at(sandbox_id, "processes", process_id), Process)

    @stream
    def events(self, sandbox_id: str, process_id: str, *, after: int = 0) -> Ask[Event]:
        return Ask("GET", _at(sandbox_id, "processes", process_id, "events"), Event, query={"after": after})

    @endpoint
    def input(
        self, sandbox_id: str, process_id: str, data: bytes | IO[bytes], *, close: bool = False
    ) -> Ask[Done]:
        at = _at(sandbox_id, "processes", process_id, "input")
        return Ask("POST", at, Done, query={"close": close}, upload=data)

    @endpoint
    def signal(self, sandbox_id: str, process_id: str, number: int = 15) -> Ask[Process]:
        return Ask("POST", _at(sandbox_id, "processes", process_id, "signal"), Process, {"signal": number})

    @endpoint
    def resize(self, sandbox_id: str, process_id: str, columns: int, rows: int) -> Ask[Process]:
        size = {"columns": columns, "rows": rows}
        return Ask("POST", _at(sandbox_id, "processes", process_id, "resize"), Process, size)

    # Files

    @download
    def read_file(self, sandbox_id: str, file: str, *, user: str | None = None) -> Chunks:
        return Chunks("GET", _at(sandbox_id, "files"), bytes, query={"path": file, "user": user})

    @endpoint
    def write_file(
        self, sandbox_id: str, file: str, content: bytes | IO[bytes], *, user: str | None = None
    ) -> Ask[FileEntry]:
        return Ask(
            "PUT", _at(sandbox_id, "files"), FileEntry, query={"path": file, "user": user}, upload=content
        )

    @endpoint
    def remove_file(self, sandbox_id: str, file: str, *, user: str | None = None) -> Ask[FileEntry]:
        """A folder goes with all that it holds."""
        return Ask("DELETE", _at(sandbox_id, "files"), FileEntry, query={"path": file, "user": user})

    @endpoint
    def stat(self, sandbox_id: str, file: str, *, user: str | None = None) -> Ask[FileEntry]:
        return Ask("GET", _at(sandbox_id, "files", "stat"), FileEntry, query={"path": file, "user": user})

    @endpoint
    def list_files(
        self, sandbox_id: str, folder: str = ".", *, depth: int = 1, user: str | None = None
    ) -> Ask[FileList]:
        query = {"path": folder, "depth": depth, "user": user}
        return Ask("GET", _at(sandbox_id, "files", "list"), FileList, query=query)

    @endpoint
    def mkdir(self, sandbox_id: str, folder: str, *, user: str | None = None) -> Ask[FileEntry]:
        return Ask("POST", _at(sandbox_id, "files", "mkdir"), FileEntry, {"path": folder, "user": user})

    @endpoint
    def move(self, sandbox_id: str, file: str, to: str, *, user: str | None = None) -> Ask[FileEntry]:
        return Ask(
            "POST", _at(sandbox_id, "files", "move"), FileEntry, {"path": file, "to": to, "user": user}
        )

    @download
    def read_tar(self, sandbox_id: str, folder: str = ".", *, user: str | None = None) -> Chunks:
        return Chunks("GET", _at(sandbox_id, "files", "tar"), bytes, query={"path": folder, "user": user})

    @endpoint
    def write_tar(
        self, sandbox_id: str, folder: str, tar: bytes | IO[bytes], *, user: str | None = None
    ) -> Ask[FileEntry]:
        query = {"path": folder, "user": user}
        return Ask("PUT", _at(sandbox_id, "files", "tar"), FileEntry, query=query, upload=tar)

    @stream
    def watch(
        self, sandbox_id: str, folder: str = ".", *, depth: int = 1, user: str | None = None
    ) -> Ask[Event]:
        query = {"path": folder, "depth": depth, "user": user}
        return Ask("GET", _at(sandbox_id, "files", "events"), Event, query=query)

    # Ports

    @endpoint
    def connect(self, sandbox_id: str, port: int) -> Ask[Connection]:
        return Ask("POST", _at(sandbox_id, "connections"), Connection, {"port": port})

    @download
    def receive(self, sandbox_id: str, connection_id: str) -> Chunks:
        return Chunks("GET", _at(sandbox_id, "connections", connection_id), bytes)

    @endpoint
    def send(
        self, sandbox_id: str, connection_id: str, data: bytes | IO[bytes], *, close: bool = False
    ) -> Ask[Done]:
        at = _at(sandbox_id, "connections", connection_id, "input")
        return Ask("POST", at, Done, query={"close": close}, upload=data)
