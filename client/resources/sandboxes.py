"""Routes for kept sandboxes. `pinfold.Sandbox` wraps them for one sandbox."""

from collections.abc import Mapping

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.code import CodeResult
from pinfold.protocols.api.pages import Page
from pinfold.protocols.api.sandboxes import Done, Sandbox, Snapshot
from pinfold.resource import W, endpoint
from pinfold.resources.inside import Inside


class Sandboxes(Inside[W]):
    _nouns = "sandboxes"

    @endpoint
    def create(self, request: Body | None = None, *, wait: float | None = None) -> Ask[Sandbox]:
        """Create a sandbox from a `NewSandbox`, and wait up to `wait` seconds for it to run."""
        return Ask("POST", path("sandboxes"), Sandbox, request or {}, {"wait": wait})

    @endpoint
    def get(self, sandbox_id: str, *, wait: float | None = None) -> Ask[Sandbox]:
        return Ask("GET", self._at(sandbox_id), Sandbox, query={"wait": wait})

    @endpoint
    def list(
        self,
        *,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
        person: str | None = None,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> Ask[Page[Sandbox]]:
        label = [f"{key}={value}" for key, value in (labels or {}).items()]
        query = {"state": state, "label": label, "person": person, "cursor": cursor, "limit": limit}
        return Ask("GET", path("sandboxes"), Page[Sandbox], query=query)

    @endpoint
    def change(self, sandbox_id: str, request: Body) -> Ask[Sandbox]:
        """Change a sandbox's `timeout_seconds`, `idle_seconds` or both."""
        return Ask("PATCH", self._at(sandbox_id), Sandbox, request)

    @endpoint
    def pause(self, sandbox_id: str, *, wait: float | None = None) -> Ask[Sandbox]:
        """Save a sandbox's files and end its processes. By default, this waits until the files are saved."""
        return Ask("POST", self._at(sandbox_id, "pause"), Sandbox, query={"wait": wait})

    @endpoint
    def resume(self, sandbox_id: str, *, wait: float | None = None) -> Ask[Sandbox]:
        return Ask("POST", self._at(sandbox_id, "resume"), Sandbox, query={"wait": wait})

    @endpoint
    def snapshot(self, sandbox_id: str, name: str) -> Ask[Snapshot]:
        return Ask("POST", self._at(sandbox_id, "snapshot"), Snapshot, {"name": name})

    @endpoint
    def remove(self, sandbox_id: str) -> Ask[Sandbox]:
        return Ask("DELETE", self._at(sandbox_id), Sandbox)

    # Code

    @endpoint
    def code(self, sandbox_id: str, request: Body) -> Ask[CodeResult]:
        """Run Python in a sandbox. `request` is a `Code`."""
        return Ask("POST", self._at(sandbox_id, "code"), CodeResult, request)

    @endpoint
    def remove_context(self, sandbox_id: str, context: str | None = None) -> Ask[Done]:
        return Ask("DELETE", self._at(sandbox_id, "code"), Done, query={"context": context})
