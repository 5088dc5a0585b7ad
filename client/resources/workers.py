"""Routes for workers on other hosts. They need an operator's token."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.pages import Page
from pinfold.protocols.api.workers import Fleet, NewWorker, ServerFiles, Worker
from pinfold.resource import Resource, W, endpoint


class Workers(Resource[W]):
    @endpoint
    def add(self, request: Body) -> Ask[NewWorker]:
        return Ask("POST", path("workers"), NewWorker, request)

    @endpoint
    def get(self, name: str) -> Ask[Worker]:
        return Ask("GET", path("workers", name), Worker)

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[Worker]]:
        return Ask("GET", path("workers"), Page[Worker], query={"cursor": cursor, "limit": limit})

    @endpoint
    def drain(self, name: str) -> Ask[Worker]:
        return Ask("POST", path("workers", name, "drain"), Worker)

    @endpoint
    def undrain(self, name: str) -> Ask[Worker]:
        return Ask("POST", path("workers", name, "undrain"), Worker)

    @endpoint
    def remove(self, name: str) -> Ask[Worker]:
        return Ask("DELETE", path("workers", name), Worker)

    @endpoint
    def fleet(self) -> Ask[Fleet]:
        return Ask("GET", path("fleet"), Fleet)

    @endpoint
    def server_files(self) -> Ask[ServerFiles]:
        return Ask("POST", path("fleet", "config"), ServerFiles)
