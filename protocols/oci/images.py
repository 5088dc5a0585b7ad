"""What an image's config says about running it."""

import platform
import posixpath
from dataclasses import dataclass
from typing import Self

from pinfold.protocols.oci.manifests import Config, architecture_of

#: The architecture of this host, and so of every image that it runs.
ARCHITECTURE = architecture_of(platform.machine())


@dataclass(frozen=True, slots=True)
class ImageDefaults:
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    #: `NAME=value` entries.
    env: tuple[str, ...] = ()
    workdir: str = "/"

    @classmethod
    def of(cls, config: Config) -> Self:
        process = config.process
        return cls(
            entrypoint=process.entrypoint,
            cmd=process.cmd,
            env=tuple(entry for entry in process.env if entry.find("=") > 0),
            workdir=posixpath.normpath("/" + (process.workdir or "").lstrip("/")),
        )
