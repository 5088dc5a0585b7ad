"""A request for a sandbox, checked against the operator's settings and the tenant's things."""

from collections.abc import Callable, Sequence

from pinfold.daemon.areas.sandboxes.service import Draft
from pinfold.daemon.areas.sandboxes.specs import KeptSpec
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.config.host import SchedulerSettings
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.secrets import Secrets
from pinfold.daemon.services.workspaces import check_tar
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.api.sandboxes import NewSandbox
from pinfold.protocols.api.steps import MAX_LAUNCH_BYTES, launch_bytes
from pinfold.protocols.limits import CommandLimits, Shape
from pinfold.protocols.problems import invalid
from pinfold.scheduler.shapes import for_command


class Drafts:
    def __init__(
        self,
        blobs: Blobs,
        images: Images,
        secrets: Secrets,
        shape_table: Callable[[], Sequence[Shape]],
        scheduler: Callable[[], SchedulerSettings],
        egress: Callable[[], EgressSettings],
    ) -> None:
        self._blobs = blobs
        self._images = images
        self._secrets = secrets
        self._shape_table = shape_table
        self._scheduler = scheduler
        self._egress = egress

    async def of(self, tenant: str, request: NewSandbox) -> Draft:
        asked = request.limits
        exact = self._scheduler().exact_limits if asked.exact is None else asked.exact
        size = CommandLimits(vcpu=asked.vcpu, memory_mb=asked.memory_mb, disk_mb=asked.disk_mb, exact=exact)
        shape = for_command(self._shape_table(), size)
        if launch_bytes((), request.env) > MAX_LAUNCH_BYTES:
            raise invalid("env", f"is over {MAX_LAUNCH_BYTES} bytes; pass the data in files")
        allowed = AllowList(self._egress().sandbox_for(tenant))
        for index, endpoint in enumerate(request.egress or ()):
            if not allowed.includes(endpoint):
                raise invalid(f"egress[{index}]", "is not on the operator's list, which is egress.sandbox")
        await self._secrets.variables(tenant, request.secrets)
        inputs = await self._blobs.take(tenant, {"workspace": request.workspace} if request.workspace else {})
        for tar in inputs:
            await check_tar(self._blobs, tar, shape)
        changed = {
            "image": await self._images.pin(tenant, request.image),
            "shape": shape,
            "workspace": inputs[0].digest if inputs else None,
        }
        spec = KeptSpec.model_validate(dict(request) | changed)
        return Draft(spec, request.labels, request.idle_seconds, asked.timeout_seconds, inputs)
