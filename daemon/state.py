"""The state directory: its lock, its layout and its secrets.

`data/` is the whole backup. `cache/` and `scratch/` are the worker's: they hold files of subordinate ids, and
are disposable.
"""

import errno
import fcntl
import hashlib
import os
import secrets
import stat
from dataclasses import dataclass
from pathlib import Path

from pinfold.protocols.places import ADMIN_TOKEN_NAME, SOCKET_NAME
from pinfold.protocols.signatures import Signer
from pinfold.store.blobs import sync_folder

DATABASE_NAME = "pinfold.db"
KEY_BYTES = 32


class CannotStart(Exception):
    """The daemon cannot start. The message gives the cause and the fix."""


@dataclass(frozen=True, slots=True)
class StateDir:
    root: Path
    #: Another filesystem for scratch, which several daemons may share.
    scratch_parent: Path | None = None

    @property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def scratch(self) -> Path:
        # Scratch is cleared at each start, so it is never a folder that the operator named.
        if self.scratch_parent is None:
            return self.root / "scratch"
        return self.scratch_parent / f"pinfold-{hashlib.sha256(bytes(self.root)).hexdigest()[:12]}"

    @property
    def temporary(self) -> Path:
        """The daemon's own temporary folder, on the scratch disk. What one daemon leaves there, the next deletes."""
        return self.scratch.with_name(f"{self.scratch.name}-daemon")

    @property
    def blobs(self) -> Path:
        return self.data / "blobs"

    @property
    def images(self) -> Path:
        return self.data / "images"

    @property
    def database(self) -> Path:
        return self.data / DATABASE_NAME

    @property
    def socket(self) -> Path:
        return self.root / SOCKET_NAME

    @property
    def admin_token(self) -> Path:
        return self.root / ADMIN_TOKEN_NAME

    @property
    def nats(self) -> Path:
        """The folder of the daemon's own NATS server. All of it can be made again."""
        return self.root / "nats"

    @property
    def secrets_key_file(self) -> Path:
        """The key for secrets. It is outside `data/`, so that a backup gives away no tenant's secrets."""
        return self.root / "secrets.key"

    def lock(self) -> int:
        """Make the directory and take it for the life of this process."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.data.mkdir(mode=0o700, exist_ok=True)
            fd = os.open(self.root / "lock", os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        except OSError as error:
            raise CannotStart(
                f"The state directory {self.root} cannot be used: {error.strerror}. Give another with --state-dir."
            ) from None
        try:
            # A record lock, unlike flock, is not inherited, even between a fork and its exec.
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(fd)
            raise CannotStart(
                f"Another daemon is using {self.root}. Stop it, or give this one its own --state-dir."
            ) from None
        return fd

    def make_temporary(self) -> None:
        try:
            self.temporary.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The folder above may be shared with other accounts.
            status = self.temporary.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                raise PermissionError(errno.EACCES, "it is not a folder of the daemon's own")
        except OSError as error:
            raise CannotStart(
                f"The folder {self.temporary} cannot be used: {error.strerror}. Check that the daemon's account "
                "owns the folder above it."
            ) from None

    def signer(self) -> Signer:
        return Signer(_own_key(self.data / "signing.key"))

    def fleet_key(self) -> bytes:
        return _own_key(self.data / "fleet.key")

    def secrets_key(self) -> bytes:
        return _own_key(self.secrets_key_file)


def read_key(path: Path) -> bytes:
    try:
        if len(key := bytes.fromhex(path.read_text())) == KEY_BYTES:
            return key
    except OSError as error:
        raise CannotStart(
            f"{path} cannot be read: {error.strerror}. Give it to the daemon's account."
        ) from None
    except ValueError:
        pass
    raise CannotStart(f"{path} is damaged. Restore it from a backup, or delete it to get a new key.")


def _own_key(path: Path) -> bytes:
    if not path.exists():
        write_secret(path, secrets.token_hex(KEY_BYTES))
    return read_key(path)


def write_secret(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
    sync_folder(path.parent)
