"""One kept sandbox as an object. Its methods are written once, and work in both classes."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Self, TypedDict, TypeVar, Unpack

from pinfold.asks import Ask, Body, Exchange, path
from pinfold.client import AsyncClient, Client
from pinfold.protocols.api import sandboxes as api
from pinfold.protocols.api.code import CodeResult
from pinfold.protocols.api.pages import Event
from pinfold.protocols.api.steps import StepResult
from pinfold.protocols.problems import Problem
from pinfold.resource import Resource, W, endpoint, exchange, stream
from pinfold.wire import CLEAN_UP_SECONDS, AsyncWire, SyncWire

T = TypeVar("T")

#: A sandbox that is still queued after this long is an error.
START_SECONDS = 600

#: A line for `sh`, or a program and its arguments.
Command = str | Sequence[str]


class Options(TypedDict, total=False):
    """The options of `Sandbox`. Each means the same as the field of that name in a `NewSandbox` or its `limits`."""

    image: str
    vcpu: float
    memory_mb: int
    disk_mb: int
    timeout_seconds: float
    exact: bool
    user: str
    env: Mapping[str, str]
    secrets: Mapping[str, str]
    egress: Sequence[str]
    workspace: Body
    labels: Mapping[str, str]
    idle_seconds: float
    on_idle: api.Action
    on_timeout: api.Action
    pool: str


class CallOptions(TypedDict, total=False):
    env: Mapping[str, str]
    cwd: str
    user: str
    timeout_seconds: float


def _argv(command: Command) -> list[str]:
    return ["sh", "-c", command] if isinstance(command, str) else list(command)


def _bytes(data: str | T) -> bytes | T:
    return data.encode() if isinstance(data, str) else data


def _running(view: api.Sandbox) -> api.Sandbox:
    if view.state is api.SandboxState.RUNNING:
        return view
    why = view.reason or view.waiting_for
    raise Problem(
        409, "sandbox_not_ready", f"The sandbox is {view.state}. {why.detail if why else ''}".strip()
    )


class _Sandbox(Resource[W]):
    def __init__(self, wire: W, sandbox_id: str | None, keep: bool, options: Options) -> None:
        self._wire = wire
        if unknown := options.keys() - Options.__annotations__.keys():
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"A sandbox has no option {min(unknown)!r}. It takes {known}.")
        if sandbox_id and options:
            raise TypeError(f"{min(options)!r} is only for a new sandbox. Leave it out, or leave out `id`.")
        self._id, self._options = sandbox_id, options
        self._keep = keep or sandbox_id is not None

    @property
    def id(self) -> str:
        if self._id is None:
            raise RuntimeError("The sandbox has not been made yet. Use it in a `with`, or call `open`.")
        return self._id

    def _at(self, *steps: str) -> str:
        return path("sandboxes", self.id, *steps)

    # Lifecycle

    @exchange
    def open(self) -> Exchange[api.Sandbox]:
        """Create the sandbox, or resume the one that `id` named, and wait until it runs. `with` calls this."""
        wait = {"wait": START_SECONDS}
        if self._id:
            return _running((yield Ask("POST", self._at("resume"), api.Sandbox, query=wait)))
        given: dict[str, Any] = {name: value for name, value in self._options.items() if value is not None}
        limits = {name: given.pop(name) for name in api.SandboxLimits.model_fields if name in given}
        # Get the id before waiting, so that the sandbox can be removed if the wait is interrupted.
        self._id = (yield Ask("POST", path("sandboxes"), api.Sandbox, given | {"limits": limits})).id
        try:
            return _running((yield Ask("GET", self._at(), api.Sandbox, query=wait)))
        except GeneratorExit:
            raise
        except BaseException:
            with suppress(Problem):
                yield Ask("DELETE", self._at(), api.Sandbox)
            self._id = None
            raise

    @endpoint
    def info(self) -> Ask[api.Sandbox]:
        return Ask("GET", self._at(), api.Sandbox)

    @endpoint
    def set_timeout(self, seconds: float | None) -> Ask[api.Sandbox]:
        """Make the sandbox expire this long from now, or with None, never."""
        return Ask("PATCH", self._at(), api.Sandbox, {"timeout_seconds": seconds})

    @endpoint
    def pause(self) -> Ask[api.Sandbox]:
        """Pause the sandbox. Its files are kept, but its processes end and Python's variables are lost."""
        return Ask("POST", self._at("pause"), api.Sandbox)

    @endpoint
    def resume(self) -> Ask[api.Sandbox]:
        return Ask("POST", self._at("resume"), api.Sandbox, query={"wait": START_SECONDS})

    @exchange
    def snapshot(self, name: str) -> Exchange[str]:
        """Make an image of the sandbox's files, and return its pinned reference."""
        made: api.Snapshot = yield Ask("POST", self._at("snapshot"), api.Snapshot, {"name": name})
        return made.image

    @endpoint
    def remove(self) -> Ask[api.Sandbox]:
        return Ask("DELETE", self._at(), api.Sandbox)

    # Code and commands

    @endpoint
    def run_code(
        self, code: str, *, context: str | None = None, **options: Unpack[CallOptions]
    ) -> Ask[CodeResult]:
        """Run Python, keeping its variables between calls. An exception in the code becomes the result's `error`."""
        named = {"context": context} if context else {}
        return Ask("POST", self._at("code"), CodeResult, {"code": code, **named, **options})

    @endpoint
    def exec(
        self, command: Command, *, stdin: str | bytes | None = None, **options: Unpack[CallOptions]
    ) -> Ask[StepResult]:
        """Run a command to its end."""
        given = None if stdin is None else {"base64": base64.b64encode(_bytes(stdin)).decode()}
        return Ask(
            "POST", self._at("exec"), StepResult, {"command": _argv(command), "stdin": given, **options}
        )

    @endpoint
    def start(self, command: Command, **options: Unpack[CallOptions]) -> Ask[api.Process]:
        """Start a command in the background."""
        return Ask("POST", self._at("processes"), api.Process, {"command": _argv(command), **options})

    @stream
    def events(self, process_id: str, *, after: int = 0) -> Ask[Event]:
        """Follow a process: `stdout` and `stderr` events as they come, and finally `exit`."""
        return Ask("GET", self._at("processes", process_id, "events"), Event, query={"after": after})

    @endpoint
    def signal(self, process_id: str, number: int = 15) -> Ask[api.Process]:
        return Ask("POST", self._at("processes", process_id, "signal"), api.Process, {"signal": number})

    # Files

    @endpoint
    def read_file(self, file: str, *, user: str | None = None) -> Ask[bytes]:
        """Read a whole file. To read one in chunks, use `client.sandboxes.read_file`."""
        return Ask("GET", self._at("files"), bytes, query={"path": file, "user": user})

    @endpoint
    def write_file(
        self, file: str, content: str | bytes | IO[bytes], *, user: str | None = None
    ) -> Ask[api.FileEntry]:
        query = {"path": file, "user": user}
        return Ask("PUT", self._at("files"), api.FileEntry, query=query, upload=_bytes(content))

    @endpoint
    def list_files(self, folder: str = ".", *, depth: int = 1, user: str | None = None) -> Ask[api.FileList]:
        query = {"path": folder, "depth": depth, "user": user}
        return Ask("GET", self._at("files", "list"), api.FileList, query=query)

    @endpoint
    def remove_file(self, file: str, *, user: str | None = None) -> Ask[api.FileEntry]:
        return Ask("DELETE", self._at("files"), api.FileEntry, query={"path": file, "user": user})


class Sandbox(_Sandbox[SyncWire]):
    """A kept sandbox. `with` creates it, and removes it afterwards unless `keep` is set.

    With `id`, it uses that existing sandbox and does not remove it.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        id: str | None = None,
        keep: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self.client, self._owns_client = client or Client(), client is None
        super().__init__(self.client._wire, id, keep, options)

    def close(self) -> None:
        try:
            if self._id and not self._keep:
                self.remove()
        finally:
            if self._owns_client:
                self.client.close()

    def __enter__(self) -> Self:
        try:
            self.open()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSandbox(_Sandbox[AsyncWire]):
    """The async version of `Sandbox`, for trio or asyncio."""

    def __init__(
        self,
        client: AsyncClient | None = None,
        *,
        id: str | None = None,
        keep: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self.client, self._owns_client = client or AsyncClient(), client is None
        super().__init__(self.client._wire, id, keep, options)

    async def aclose(self) -> None:
        import anyio

        with anyio.move_on_after(CLEAN_UP_SECONDS, shield=True):
            try:
                if self._id and not self._keep:
                    await self.remove()
            finally:
                if self._owns_client:
                    await self.client.aclose()

    async def __aenter__(self) -> Self:
        try:
            await self.open()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
