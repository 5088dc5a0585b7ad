"""An image that is ready to run."""

from dataclasses import dataclass
from pathlib import Path

from pinfold.isolation.linux.accounts import Account


@dataclass(frozen=True, slots=True)
class Image:
    #: The runtime digest: that of the manifest for this host's platform.
    digest: str
    #: Unpacked layers in overlayfs form (`userxattr`), lowest first, owned by `ids.host_id` ids.
    layers: tuple[Path, ...]
    #: `NAME=value` entries.
    env: tuple[str, ...] = ()
    workdir: str = "/"
    #: Its `USER`, unless that is root.
    account: Account | None = None
