"""Routes for gates."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.gates import Gate
from pinfold.protocols.api.pages import Event, Page
from pinfold.resource import Resource, W, endpoint, stream


class Gates(Resource[W]):
    @endpoint
    def submit(self, request: Body, *, wait: float | None = None) -> Ask[Gate]:
        """Submit a `GateRequest`. `pinfold.repository.Entry` makes one from a git repository."""
        return Ask("POST", path("gates"), Gate, request, {"wait": wait})

    @endpoint
    def get(self, gate_id: str, *, wait: float | None = None) -> Ask[Gate]:
        return Ask("GET", path("gates", gate_id), Gate, query={"wait": wait})

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Gate]]:
        return Ask("GET", path("gates"), Page[Gate], query={"cursor": cursor, "limit": limit})

    @endpoint
    def transcript(self, gate_id: str) -> Ask[bytes]:
        return Ask("GET", path("gates", gate_id, "transcript"), bytes)

    @endpoint
    def cancel(self, gate_id: str) -> Ask[Gate]:
        return Ask("POST", path("gates", gate_id, "cancel"), Gate)

    @stream
    def events(self, gate_id: str, *, after: int = 0) -> Ask[Event]:
        return Ask("GET", path("gates", gate_id, "events"), Event, query={"after": after})
