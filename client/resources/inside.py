"""Routes into a running sandbox or session: its processes, its files and its ports."""

from typing import IO

from pinfold.asks import Ask, Body, Chunks, path
from pinfold.protocols.api.pages import Event, Page
from pinfold.protocols.api.sandboxes import Connection, Done, FileEntry, FileList, Process
from pinfold.protocols.api.steps import StepResult
from pinfold.resource import Resource, W, download, endpoint, stream


class Inside(Resource[W]):
    #: The first segment of each route's path.
    _nouns: str

    def _at(self, sandbox_id: str, *steps: str) -> str:
        return path(self._nouns, sandbox_id, *steps)

    # Processes

    @endpoint
    def exec(self, sandbox_id: str, request: Body) -> Ask[StepResult]:
        """Run a command to its end. `request` is an `Exec`: a step's fields, and `user`."""
        return Ask("POST", self._at(sandbox_id, "exec"), StepResult, request)

    @endpoint
    def start(self, sandbox_id: str, request: Body) -> Ask[Process]:
        """Start a background process from a `NewProcess`."""
        return Ask("POST", self._at(sandbox_id, "processes"), Process, request)

    @endpoint
    def processes(self, sandbox_id: str) -> Ask[Page[Process]]:
        return Ask("GET", self._at(sandbox_id, "processes"), Page[Process])

    @endpoint
    def process(self, sandbox_id: str, process_id: str) -> Ask[Process]:
        return Ask("GET", self._at(sandbox_id, "processes", process_id), Process)

    @stream
    def events(self, sandbox_id: str, process_id: str, *, after: int = 0) -> Ask[Event]:
        return Ask(
            "GET", self._at(sandbox_id, "processes", process_id, "events"), Event, query={"after": after}
        )

    @endpoint
    def input(
        self, sandbox_id: str, process_id: str, data: bytes | IO[bytes], *, close: bool = False
    ) -> Ask[Done]:
        at = self._at(sandbox_id, "processes", process_id, "input")
        return Ask("POST", at, Done, query={"close": close}, upload=data)

    @endpoint
    def signal(self, sandbox_id: str, process_id: str, number: int = 15) -> Ask[Process]:
        return Ask(
            "POST", self._at(sandbox_id, "processes", process_id, "signal"), Process, {"signal": number}
        )

    @endpoint
    def resize(self, sandbox_id: str, process_id: str, columns: int, rows: int) -> Ask[Process]:
        size = {"columns": columns, "rows": rows}
        return Ask("POST", self._at(sandbox_id, "processes", process_id, "resize"), Process, size)

    # Files

    @download
    def read_file(self, sandbox_id: str, file: str, *, user: str | None = None) -> Chunks:
        return Chunks("GET", self._at(sandbox_id, "files"), bytes, query={"path": file, "user": user})

    @endpoint
    def write_file(
        self, sandbox_id: str, file: str, content: bytes | IO[bytes], *, user: str | None = None
    ) -> Ask[FileEntry]:
        return Ask(
            "PUT",
            self._at(sandbox_id, "files"),
            FileEntry,
            query={"path": file, "user": user},
            upload=content,
        )

    @endpoint
    def remove_file(self, sandbox_id: str, file: str, *, user: str | None = None) -> Ask[FileEntry]:
        """Delete a file, or a folder with everything in it."""
        return Ask("DELETE", self._at(sandbox_id, "files"), FileEntry, query={"path": file, "user": user})

    @endpoint
    def stat(self, sandbox_id: str, file: str, *, user: str | None = None) -> Ask[FileEntry]:
        return Ask(
            "GET", self._at(sandbox_id, "files", "stat"), FileEntry, query={"path": file, "user": user}
        )

    @endpoint
    def list_files(
        self, sandbox_id: str, folder: str = ".", *, depth: int = 1, user: str | None = None
    ) -> Ask[FileList]:
        query = {"path": folder, "depth": depth, "user": user}
        return Ask("GET", self._at(sandbox_id, "files", "list"), FileList, query=query)

    @endpoint
    def mkdir(self, sandbox_id: str, folder: str, *, user: str | None = None) -> Ask[FileEntry]:
        return Ask("POST", self._at(sandbox_id, "files", "mkdir"), FileEntry, {"path": folder, "user": user})

    @endpoint
    def move(self, sandbox_id: str, file: str, to: str, *, user: str | None = None) -> Ask[FileEntry]:
        return Ask(
            "POST", self._at(sandbox_id, "files", "move"), FileEntry, {"path": file, "to": to, "user": user}
        )

    @download
    def read_tar(self, sandbox_id: str, folder: str = ".", *, user: str | None = None) -> Chunks:
        return Chunks(
            "GET", self._at(sandbox_id, "files", "tar"), bytes, query={"path": folder, "user": user}
        )

    @endpoint
    def write_tar(
        self, sandbox_id: str, folder: str, tar: bytes | IO[bytes], *, user: str | None = None
    ) -> Ask[FileEntry]:
        query = {"path": folder, "user": user}
        return Ask("PUT", self._at(sandbox_id, "files", "tar"), FileEntry, query=query, upload=tar)

    @stream
    def watch(
        self, sandbox_id: str, folder: str = ".", *, depth: int = 1, user: str | None = None
    ) -> Ask[Event]:
        query = {"path": folder, "depth": depth, "user": user}
        return Ask("GET", self._at(sandbox_id, "files", "events"), Event, query=query)

    # Ports

    @endpoint
    def connect(self, sandbox_id: str, port: int) -> Ask[Connection]:
        return Ask("POST", self._at(sandbox_id, "connections"), Connection, {"port": port})

    @download
    def receive(self, sandbox_id: str, connection_id: str) -> Chunks:
        return Chunks("GET", self._at(sandbox_id, "connections", connection_id), bytes)

    @endpoint
    def send(
        self, sandbox_id: str, connection_id: str, data: bytes | IO[bytes], *, close: bool = False
    ) -> Ask[Done]:
        at = self._at(sandbox_id, "connections", connection_id, "input")
        return Ask("POST", at, Done, query={"close": close}, upload=data)
