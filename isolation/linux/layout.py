"""What a sandbox holds besides its image, and what its guest may do. Values only."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

GUEST_USER = 65532


class SecurityProfile(StrEnum):
    #: No capabilities, and no way to make or join a namespace.
    STRICT = "strict"
    #: As strict, but the guest's root may change user, signal anyone and open any of the guest's files.
    GATE = "gate"
    #: What buildah needs to build an image in namespaces of its own.
    BUILD = "build"


@dataclass(frozen=True, slots=True)
class Folder:
    """An empty scratch folder at `path` in the guest. The daemon may fill it before the start."""

    path: str
    writable: bool = True
    #: A guest id. None is the layout's user.
    owner: int | None = None
    mode: int = 0o755


@dataclass(frozen=True, slots=True)
class Bind:
    """A host folder, such as a cache, at `path` in the guest."""

    source: Path
    path: str
    writable: bool = False


@dataclass(frozen=True, slots=True)
class Layout:
    """Folders and binds may nest. Nothing else is writable but `/dev/shm`, so name `/tmp` if you want it."""

    folders: tuple[Folder, ...]
    profile: SecurityProfile = SecurityProfile.STRICT
    user: int = GUEST_USER
    #: A layout with binds gets no spares.
    binds: tuple[Bind, ...] = ()
    #: Stdin is a pipe and stderr is apart. Otherwise stdin is empty and stderr joins stdout.
    interactive: bool = False
