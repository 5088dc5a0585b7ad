"""Routes for harness releases, profiles and conformance."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.harnesses import Conformance, Profile, Release
from pinfold.protocols.api.host import Signed
from pinfold.protocols.api.pages import Page
from pinfold.resource import Resource, W, endpoint


class Releases(Resource[W]):
    @endpoint
    def create(self, release: Body) -> Ask[Release]:
        """Register a release from a `NewRelease`."""
        return Ask("POST", path("harness-releases"), Release, release)

    @endpoint
    def get(self, release_id: str) -> Ask[Release]:
        return Ask("GET", path("harness-releases", release_id), Release)

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Release]]:
        return Ask("GET", path("harness-releases"), Page[Release], query={"cursor": cursor, "limit": limit})

    @endpoint
    def delete(self, release_id: str) -> Ask[Release]:
        return Ask("DELETE", path("harness-releases", release_id), Release)


class Profiles(Resource[W]):
    @endpoint
    def create(self, profile: Body) -> Ask[Profile]:
        """Create a profile from a `NewProfile`."""
        return Ask("POST", path("harness-profiles"), Profile, profile)

    @endpoint
    def get(self, name: str, *, version: int | None = None) -> Ask[Profile]:
        return Ask("GET", path("harness-profiles", name), Profile, query={"version": version})

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Profile]]:
        return Ask("GET", path("harness-profiles"), Page[Profile], query={"cursor": cursor, "limit": limit})

    @endpoint
    def revisions(
        self, name: str, *, cursor: str | None = None, limit: int | None = None
    ) -> Ask[Page[Profile]]:
        query = {"cursor": cursor, "limit": limit}
        return Ask("GET", path("harness-profiles", name, "revisions"), Page[Profile], query=query)

    @endpoint
    def update(self, name: str, patch: Body) -> Ask[Profile]:
        """Move a profile to a new version with a `ProfilePatch`."""
        return Ask("PATCH", path("harness-profiles", name), Profile, patch)

    @endpoint
    def delete(self, name: str) -> Ask[Profile]:
        return Ask("DELETE", path("harness-profiles", name), Profile)

    @endpoint
    def evidence(self, name: str, *, version: int | None = None) -> Ask[Signed]:
        return Ask("GET", path("harness-profiles", name, "evidence"), Signed, query={"version": version})

    @endpoint
    def verify(self, request: Body, *, wait: float | None = None) -> Ask[Conformance]:
        """Start conformance from a `NewConformance`, which names a profile or an image to try."""
        return Ask("POST", path("harness-conformances"), Conformance, request, {"wait": wait})

    @endpoint
    def conformance(self, conformance_id: str, *, wait: float | None = None) -> Ask[Conformance]:
        return Ask("GET", path("harness-conformances", conformance_id), Conformance, query={"wait": wait})

    @endpoint
    def conformances(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Conformance]]:
        query = {"cursor": cursor, "limit": limit}
        return Ask("GET", path("harness-conformances"), Page[Conformance], query=query)

    @endpoint
    def cancel_conformance(self, conformance_id: str) -> Ask[Conformance]:
        return Ask("POST", path("harness-conformances", conformance_id, "cancel"), Conformance)
