"""The images that tenants may run."""

from typing import TYPE_CHECKING

import trio

from pinfold.isolation.image import Image
from pinfold.isolation.images import builtin
from pinfold.protocols.problems import invalid

if TYPE_CHECKING:
    from pinfold.daemon.core import Core


class Images:
    def __init__(self, core: "Core") -> None:
        self._core = core
        self._by_name: dict[str, Image] = {}
        self._lock = trio.Lock()

    async def admit(self, tenant: str, reference: str) -> str:
        """The runtime digest of a reference that the tenant may use. Raises Problem."""
        if reference not in builtin.RECIPES:
            raise invalid("image", f"is not one of {', '.join(builtin.RECIPES)}")
        async with self._lock:
            if reference not in self._by_name:
                folders = (self._core.state.data / "images", self._core.ground.cache_dir / "images")
                self._by_name[reference] = await trio.to_thread.run_sync(
                    builtin.assemble, reference, *folders
                )
        return self._by_name[reference].digest

    def get(self, digest: str) -> Image | None:
        """The image, if it can run at once."""
        return next((image for image in self._by_name.values() if image.digest == digest), None)

    async def ready(self, digest: str) -> Image:
        """Wait for the image. Raises Problem if it cannot be provisioned."""
        for name in builtin.RECIPES:
            if await self.admit("", name) == digest:
                return self._by_name[name]
        raise invalid("image", "is no longer on this host")
