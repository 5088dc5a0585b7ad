"""Routes for images. An `image` is a pinned reference, NAME[:TAG], a built-in name, or (but for `pull`) a digest."""

from typing import IO

from pinfold.asks import Ask, Chunks, path
from pinfold.protocols.api.images import ImageView, Pushed, RegistryLogin, Retried
from pinfold.protocols.api.pages import Page
from pinfold.resource import Resource, W, download, endpoint


class Images(Resource[W]):
    @endpoint
    def pull(self, image: str, *, wait: float | None = None) -> Ask[ImageView]:
        """Pull an image by digest or tag, and wait up to `wait` seconds for it to become available or to fail."""
        return Ask("POST", path("images"), ImageView, {"image": image}, {"wait": wait})

    @endpoint
    def upload(self, archive: bytes | IO[bytes], *, name: str | None = None) -> Ask[ImageView]:
        """Import an OCI archive or a `docker save` file. An open file is streamed."""
        return Ask("POST", path("images", "import"), ImageView, query={"name": name}, upload=archive)

    @endpoint
    def get(self, image: str, *, wait: float | None = None) -> Ask[ImageView]:
        return Ask("GET", path("images", image), ImageView, query={"wait": wait})

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[ImageView]]:
        return Ask("GET", path("images"), Page[ImageView], query={"cursor": cursor, "limit": limit})

    @endpoint
    def remove(self, image: str) -> Ask[ImageView]:
        return Ask("DELETE", path("images", image), ImageView)

    @download
    def export(self, image: str) -> Chunks:
        """Download an image as an OCI archive."""
        return Chunks("GET", path("images", image, "archive"), bytes)

    @endpoint
    def push(
        self, image: str, destination: str, *, username: str | None = None, password: str | None = None
    ) -> Ask[Pushed]:
        body = {"destination": destination, "username": username, "password": password}
        return Ask("POST", path("images", image, "push"), Pushed, body)

    @endpoint
    def retry(self, image: str) -> Ask[Retried]:
        """Provision a failed image again. This needs an operator's token."""
        return Ask("POST", path("images", image, "retry"), Retried)

    @endpoint
    def login(self, registry: str, username: str, password: str) -> Ask[RegistryLogin]:
        """Try the login, and keep it for this tenant's pulls and pushes."""
        body = {"username": username, "password": password}
        return Ask("PUT", path("registry-logins", registry), RegistryLogin, body)

    @endpoint
    def logout(self, registry: str) -> Ask[RegistryLogin]:
        return Ask("DELETE", path("registry-logins", registry), RegistryLogin)
