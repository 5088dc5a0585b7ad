"""`[gate]`: where a gate's checks run, and where its dependencies come from."""

from typing import Annotated

from pydantic import AfterValidator, Field

from pinfold.daemon.config.network import CaFile
from pinfold.protocols.gate.packages import registry_endpoint
from pinfold.protocols.model import Model


def _check_registry(url: str) -> str:
    registry_endpoint(url)
    return url


class GateSettings(Model):
    image: str = "builtin:node"
    #: The npm registry. None means the one that the host's npm names.
    registry: Annotated[str, AfterValidator(_check_registry)] | None = None
    #: Authorities that installs trust besides Node's own. None means the host's bundle.
    ca_file: CaFile | None = None
    #: How long installed dependencies are kept after their last use.
    cache_days: float = Field(default=14, ge=1)
    #: Beyond this size, the least recently used dependencies are removed sooner.
    cache_mb: int = Field(default=8192, gt=0)
