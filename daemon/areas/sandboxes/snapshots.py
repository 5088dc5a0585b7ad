"""An image from a sandbox: its own image, and one more layer with what it has changed."""

from contextlib import aclosing

from pinfold.daemon.areas.sandboxes.service import Sandboxes, spec_of
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.workers.streams import download
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.specs import ROOT, Layer
from pinfold.store.sandboxes import State


class Snapshots:
    def __init__(self, sandboxes: Sandboxes, blobs: Blobs, images: Images) -> None:
        self._sandboxes = sandboxes
        self._blobs = blobs
        self._images = images

    async def take(self, tenant: str, sandbox_id: str, name: str) -> str:
        """Make an image of a sandbox, and return its pinned reference."""
        record = await self._sandboxes.record(tenant, sandbox_id)
        base = spec_of(record).runner
        if record.state is State.PAUSED and record.saved:
            saved = self._blobs.chunks(await self._blobs.get(tenant, record.saved))
            async with aclosing(saved):
                return (await self._images.extend(tenant, base, saved, name)).image
        live = await self._sandboxes.reach(tenant, sandbox_id)
        with live.call():
            async with download(live.box, ROOT.path, Layer(), live.shape.disk_mb * MB) as layer:
                return (await self._images.extend(tenant, base, layer, name)).image
