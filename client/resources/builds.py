"""Routes for builds."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.builds import Build
from pinfold.protocols.api.pages import Event, Page
from pinfold.resource import Resource, W, endpoint, stream


class Builds(Resource[W]):
    @endpoint
    def submit(self, request: Body, *, wait: float | None = None) -> Ask[Build]:
        """Build a `NewBuild` into an image, and wait up to `wait` seconds for it to finish."""
        return Ask("POST", path("builds"), Build, request, {"wait": wait})

    @endpoint
    def submit_harness(self, tenant: str, request: Body, *, wait: float | None = None) -> Ask[Build]:
        """Build a `NewHarnessBuild` into a release. `tenant` must be the name of the token's own tenant."""
        return Ask("POST", path("organizations", tenant, "harness-builds"), Build, request, {"wait": wait})

    @endpoint
    def get(self, build_id: str, *, wait: float | None = None) -> Ask[Build]:
        return Ask("GET", path("builds", build_id), Build, query={"wait": wait})

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Build]]:
        return Ask("GET", path("builds"), Page[Build], query={"cursor": cursor, "limit": limit})

    @endpoint
    def cancel(self, build_id: str) -> Ask[Build]:
        return Ask("POST", path("builds", build_id, "cancel"), Build)

    @endpoint
    def log(self, build_id: str) -> Ask[bytes]:
        return Ask("GET", path("builds", build_id, "log"), bytes)

    @stream
    def events(self, build_id: str, *, after: int = 0) -> Ask[Event]:
        return Ask("GET", path("builds", build_id, "events"), Event, query={"after": after})
