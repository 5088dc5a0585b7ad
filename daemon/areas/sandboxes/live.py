"""A running sandbox as calls reach it, and the registry of those."""

import posixpath
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager

import trio

from pinfold.daemon.engine.waiting import Waiting
from pinfold.daemon.services.use import Use
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import Shape
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.interface import Sandbox

#: Commands that are waited for, file calls and connections.
MAX_CALLS = 32


def place(path: str) -> tuple[str, str]:
    """Split a path into the folder to start in and the path from there. Only the worker knows a user's home."""
    if path == "~" or path.startswith("~/"):
        return "~", path[2:] or "."
    return "/", path if path.startswith("/") else posixpath.join(WORKSPACE, path).removesuffix("/.")


def folder(path: str) -> str:
    """Convert a path to the form of a process's `cwd`."""
    start, rest = place(path)
    return rest if start == "/" else posixpath.join(start, rest).removesuffix("/.")


class LiveSandbox(Use):
    def __init__(
        self,
        sandbox_id: str,
        tenant: str,
        shape: Shape,
        box: Sandbox,
        environment: Callable[[], Awaitable[Mapping[str, str]]],
    ) -> None:
        super().__init__()
        self.id = sandbox_id
        self.tenant = tenant
        self.shape = shape
        self.box = box
        #: Returns the environment of every process. It reads the secrets anew each time.
        self.environment = environment
        #: Set once it is being stopped. It then takes no new call.
        self.stopping = False
        #: Cancelled when its idle time is to be looked at again.
        self.resting = trio.CancelScope()
        #: By a process's id: one caller at a time writes its input.
        self.inputs = ByKey[str, trio.Lock](trio.Lock)
        #: By a helper's id: one call at a time uses it. Unlike a lock, it may pass from task to task.
        self.turns = ByKey[str, trio.Semaphore](lambda: trio.Semaphore(1))
        self._calls = 0

    @contextmanager
    def call(self) -> Iterator[None]:
        """Count a process that lasts only as long as one call, or refuse it if the sandbox has too many."""
        if self._calls == MAX_CALLS:
            detail = (
                f"The sandbox has {MAX_CALLS} commands, file calls and connections at work. Wait for one."
            )
            raise Problem(429, "too_many_calls", detail, retry_after=1)
        self._calls += 1
        try:
            with self.in_use():
                yield
        finally:
            self._calls -= 1

    def stop_calls(self) -> None:
        self.stopping = True
        self.resting.cancel()


class LiveSandboxes:
    def __init__(self) -> None:
        self.by_id: dict[str, LiveSandbox] = {}
        #: Woken whenever a sandbox's state may have changed.
        self.changes: Waiting[None] = Waiting()
        self.listeners: list[Callable[[LiveSandbox], object]] = []

    @contextmanager
    def serving(self, live: LiveSandbox) -> Iterator[None]:
        self.by_id[live.id] = live
        for listener in self.listeners:
            listener(live)
        self.changes.wake(live.id, None)
        try:
            yield
        finally:
            live.stop_calls()
