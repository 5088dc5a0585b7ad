"""An image that is ready to run."""

import os
from dataclasses import dataclass
from pathlib import Path

from pinfold.isolation.linux.accounts import Account

#: Tells a layer's folder from a later one of the same name, and from itself with an entry deleted.
Stamp = tuple[int, int]


def stamp_of(layer: Path) -> Stamp | None:
    try:
        status = os.stat(layer)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns


@dataclass(frozen=True, slots=True)
class Image:
    #: The runtime digest: that of the manifest for this host's platform.
    digest: str
    #: Unpacked layers in overlayfs form (`userxattr`), lowest first, owned by `ids.host_id` ids.
    layers: tuple[Path, ...]
    #: `NAME=value` entries.
    env: tuple[str, ...] = ()
    workdir: str = "/"
    #: The image's `USER`, unless that is root.
    account: Account | None = None
    #: Each layer's stamp when the image was loaded.
    stamps: tuple[Stamp | None, ...] = ()

    def is_whole(self) -> bool:
        """Whether every layer is still there. It is false once someone has deleted one."""
        return all(stamp_of(layer) == stamp for layer, stamp in zip(self.layers, self.stamps, strict=False))
