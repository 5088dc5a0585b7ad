"""What the daemon asks of a worker. Every path and every user id is as the guest sees it."""

import math
from enum import StrEnum

from msgspec import Struct

from pinfold.protocols.limits import Shape
from pinfold.protocols.proxies import Proxy

GUEST_USER = 65532
GUEST_HOME = "/tmp"
#: The image's environment overrides these, and the process's overrides the image's.
DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": GUEST_HOME}


class Settings(Struct, frozen=True):
    """What a reload of the daemon's config may change."""

    #: A sandbox whose lease is not renewed for this long is ended.
    lease_seconds: float = 60
    #: How many sandboxes to make ahead for each spec that is in demand.
    spares: int = 0
    #: The outbound proxy that guests' egress goes through.
    proxy: Proxy | None = None
    #: The certificates that a guest with egress is given.
    authorities: bytes = b""


# Sandboxes


class SecurityProfile(StrEnum):
    #: No capabilities, and no way to make or join a namespace.
    STRICT = "strict"
    #: As strict, but the guest's root may change user, signal anyone and open any of the guest's files.
    GATE = "gate"
    #: What buildah needs to build an image in namespaces of its own.
    BUILD = "build"
    #: As strict, but for a `Plan`: each process has a cgroup of its own, and cannot see those of other users.
    STEPS = "steps"
    #: A root that can be written, in which each process has a user of its choice, root included, and a cgroup of
    #: its own. Give it `DEV_MOUNTS`.
    DEV = "dev"
    #: As strict for its first process, the agent. Later ones run beside that as its user, and otherwise as in DEV.
    SESSION = "session"


class CacheKey(Struct, frozen=True):
    """Names a folder in the worker's cache. Each part is one plain file name."""

    #: What kind of folder it is. Each group is trimmed by rules of its own.
    group: str
    tenant: str
    name: str


class Scratch(Struct, frozen=True, tag=True):
    """A folder that starts empty. The daemon can fill it, whether or not the guest may write there."""

    path: str
    writable: bool = True
    #: None means the sandbox's user.
    owner: int | None = None
    mode: int = 0o755
    #: A hidden folder is not mounted, so only the worker and the daemon can reach it.
    hidden: bool = False


class CacheMount(Struct, frozen=True, tag=True):
    """Mounts a folder of the cache.

    A read-only folder must exist, and is shared. A writable one leaves the cache until `Sandbox.save_cache` puts it
    back, so it starts empty if it is missing or another sandbox has it.
    """

    path: str
    key: CacheKey
    writable: bool = False
    #: Start empty, and refuse to save any copy that another sandbox has checked out now.
    fresh: bool = False


#: What the guest has changed in a writable root, and a folder that overlayfs needs beside that.
ROOT = Scratch("/.root", owner=0, hidden=True)
ROOT_WORK = Scratch("/.work", writable=False, owner=0, hidden=True)
#: Files of Pinfold's that a guest with a writable root can read, and that are not saved with it.
GIVEN = Scratch("/.pinfold", writable=False, owner=0)
DEV_MOUNTS = (ROOT, ROOT_WORK, GIVEN)


class SandboxSpec(Struct, frozen=True):
    """All that is fixed before a sandbox runs anything. Sandboxes of equal specs are interchangeable."""

    tenant: str
    #: The digest of the image's manifest.
    image: str
    shape: Shape
    #: Mounts may nest. Nothing else is writable but `/dev/shm`, so name `/tmp` if you want it.
    mounts: tuple[Scratch | CacheMount, ...]
    profile: SecurityProfile = SecurityProfile.STRICT
    user: int = GUEST_USER
    #: Once it has run something, its files outlast its lease and the worker, until it is destroyed.
    keep_files: bool = False
    #: The image's `USER`, unless that is root, trades places with `user`: in what runs, and as an owner of files.
    as_image_user: bool = False
    #: The sandbox gets only the CPU that other sandboxes leave, up to its shape's limit.
    low_weight: bool = False
    #: With a writable root: the digest of a blob that `Layer` gave, to start from.
    saved_root: str | None = None
    #: With a writable root: who owns `/workspace`, and runs what names no user. It is made if the image lacks it.
    #: By default it is the image's `USER`, or root.
    login: str | None = None


# Files


class StoredBlob(Struct, frozen=True, tag=True):
    """Content that the worker fetches from the daemon's blobs."""

    digest: str


class ImageBlob(Struct, frozen=True, tag=True):
    """A manifest, config or packed layer that the worker fetches from the daemon's images."""

    digest: str


class Upload(Struct, frozen=True, tag=True):
    """What `Sandbox.upload` has received under this name."""

    name: str


Source = bytes | StoredBlob | ImageBlob | Upload


class File(Struct, frozen=True):
    #: The path of a mount, and the file's path beneath it.
    folder: str
    path: str
    content: Source
    mode: int = 0o444
    #: The owner of the file, and of the folders that are made for it.
    owner: int = 0


class FileContent(Struct, frozen=True, tag=True):
    """The bytes of one regular file."""

    path: str


class Tar(Struct, frozen=True, tag=True):
    """A tar of the folder at `path`, or of those of `only` that exist in it."""

    path: str = ""
    only: tuple[str, ...] | None = None


class Fingerprints(Struct, frozen=True, tag=True):
    """A JSON object with a fingerprint for each file that git would see, and for each of `include`."""

    include: tuple[str, ...] = ()
    #: Also include each `.gitignore` that is itself ignored, unless its folder is.
    ignore_files: bool = False


class Patch(Struct, frozen=True, tag=True):
    """What has changed since the folder was filled from this tar, for `git apply`."""

    base: bytes | StoredBlob | None


class Layer(Struct, frozen=True, tag=True):
    """Exports what has changed in `ROOT` since the image, as an uncompressed OCI layer. The limit applies to holes."""


Export = FileContent | Tar | Fingerprints | Patch | Layer


class CacheLimits(Struct, frozen=True):
    max_idle_seconds: float
    max_bytes: int | None = None
    #: These stay whatever the limits, and so does what is mounted or was used within the grace period.
    keep: tuple[CacheKey, ...] = ()
    grace_seconds: float = 0


# Processes


class Output(StrEnum):
    STDOUT = "stdout"
    STDERR = "stderr"


class Pipe(Struct, frozen=True, tag=True):
    """Standard input comes from `Process.write`."""


class TerminalSize(Struct, frozen=True):
    columns: int
    rows: int


class ProcessSpec(Struct, frozen=True, tag=True):
    argv: tuple[str, ...]
    #: Adds to or overrides the image's environment.
    env: dict[str, str]
    cwd: str
    wall_seconds: float
    #: None means /dev/null.
    stdin: bytes | StoredBlob | Pipe | None = None
    #: If false, stdout and stderr share one pipe, which keeps their order, and are read as stdout.
    separate_stderr: bool = False
    #: The limit on each stream, beyond which output is dropped. With None, nothing is dropped, and the process waits
    #: for a slow reader.
    output_bytes: int | None = None
    #: When it ends, so does every other process of the sandbox.
    kill_others_on_exit: bool = True
    #: It ends `out_of_memory` only if it was itself killed. Otherwise a kill of any process counts.
    survives_oom_kills: bool = False
    # The rest is for the profiles DEV and SESSION, where `cwd` may begin with `~`, the user's home.
    #: A name or a number, with `:group` or without.
    user: str | None = None
    #: Its three streams are one terminal of this size.
    terminal: TerminalSize | None = None
    #: Its output is kept for `Process.follow`, and not for `read`.
    journal: bool = False
    #: `argv` is an operation of `file_tool.py`, and names no program.
    file_tool: bool = False
    #: The daemon's own data about the process, which `list_processes` returns.
    note: bytes = b""


class Hold(Struct, frozen=True, tag=True):
    """A placeholder that is spawned like a process, runs nothing, and ends when the sandbox does."""

    wall_seconds: float = math.inf
