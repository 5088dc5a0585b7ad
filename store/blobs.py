"""Content-addressed blobs, and the (tenant, digest) references through which they are reached.

Content is first *staged*: synced to a file or, if small, just held. It exists for its tenant once `refer`
commits. A file is deleted once no row names it and nobody has a claim on it.
"""

import hashlib
import io
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO

from pinfold.protocols.problems import Problem
from pinfold.protocols.sharing import SyncSteps
from pinfold.store import people, seals
from pinfold.store.claims import Claims, Grace
from pinfold.store.db import Db
from pinfold.store.store import StorageUnavailable

#: Up to this size a blob lives in its row, and so shares its commit's one sync.
INLINE_BYTES = 64 * 1024
CHUNK_BYTES = 1024 * 1024
#: The owner of what `POST /v1/blobs` stored. For a limited token, a colon and its person follow.
UPLOAD = "upload"
#: An SQL condition that matches any of those owners.
ANY_UPLOAD = f"owner >= '{UPLOAD}' AND owner < '{UPLOAD};'"


@dataclass(frozen=True, slots=True)
class Blob:
    digest: str
    size: int
    #: None if the content is in a file.
    content: bytes | None = field(default=None, repr=False)
    #: The timed claim that keeps a file which was staged without a holder.
    grace: Grace | None = field(default=None, repr=False, compare=False)


@contextmanager
def _disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageUnavailable(error.strerror) from error


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fdatasync(file.fileno())


class BlobWriter:
    """Takes content piece by piece. `write` and `finish` block once the content passes `INLINE_BYTES`."""

    def __init__(self, folder: "BlobFolder", max_bytes: int | None, holder: set[str] | None) -> None:
        self.size = 0
        self._folder = folder
        self._max_bytes = max_bytes
        self._holder = holder
        self._hash = hashlib.sha256()
        self._head = b""
        self._steps = SyncSteps()
        self._file: BinaryIO | None = None

    def write(self, data: bytes) -> int:
        self.size += len(data)
        if self._max_bytes is not None and self.size > self._max_bytes:
            raise Problem(
                413, "too_large", f"The content is over the limit of {self._max_bytes} bytes. Send less."
            )
        self._hash.update(data)
        if self.size <= INLINE_BYTES:
            self._head += data
            return len(data)
        with _disk():
            if self._file is None:
                self._file = open(self._folder.incoming / secrets.token_hex(16), "xb")  # noqa: SIM115
                self._file.write(self._head)
            self._file.write(data)
            if self._steps.due_after(len(data)):
                _sync(self._file)
        return len(data)

    def finish(self) -> Blob:
        digest = f"sha256:{self._hash.hexdigest()}"
        if self._file is None:
            return Blob(digest, self.size, self._head)
        with _disk():
            _sync(self._file)
            grace = self._folder.claims.claim(digest, self._holder)
            os.rename(self._file.name, self._folder.path(digest))
            sync_folder(self._folder.root)
        return Blob(digest, self.size, grace=grace)

    def __enter__(self) -> "BlobWriter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            Path(self._file.name).unlink(missing_ok=True)
            with suppress(OSError):  # Closing flushes, and a full disk has been reported already.
                self._file.close()


class BlobFolder:
    """The folder of blob files. Its methods block."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.incoming = root / "incoming"
        self.claims = Claims()
        self.incoming.mkdir(parents=True, exist_ok=True)
        for leftover in self.incoming.iterdir():
            leftover.unlink()

    def path(self, digest: str) -> Path:
        return self.root / digest.removeprefix("sha256:")

    def writer(self, max_bytes: int | None = None, holder: set[str] | None = None) -> BlobWriter:
        return BlobWriter(self, max_bytes, holder)

    def stage(self, source: IO[bytes], max_bytes: int | None = None, holder: set[str] | None = None) -> Blob:
        with self.writer(max_bytes, holder) as writer:
            while chunk := source.read(CHUNK_BYTES):
                writer.write(chunk)
            return writer.finish()

    def open(self, blob: Blob) -> BinaryIO:
        return self.path(blob.digest).open("rb") if blob.content is None else io.BytesIO(blob.content)

    def digests(self) -> list[str]:
        return [f"sha256:{path.name}" for path in self.root.iterdir() if path != self.incoming]

    def delete(self, digests: Iterable[str]) -> None:
        """Delete the files of those digests that are still condemned."""
        for digest in digests:
            # Unlinking a large file takes a while, and the event loop takes the lock too.
            aside = self.incoming / secrets.token_hex(16)
            with self.claims.lock, suppress(FileNotFoundError):
                if self.claims.is_condemned(digest):
                    self.path(digest).rename(aside)
            aside.unlink(missing_ok=True)


def _owner(db: Db, owner: str) -> str:
    person = people.limited_to(db)
    return f"{UPLOAD}:{person}" if person and owner == UPLOAD else owner


def refer(db: Db, tenant: str, blob: Blob, owner: str, seal: str | None = None) -> None:
    """Keep `blob` for as long as `owner`, which is the id of a run, a job or anything else."""
    db.run("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", blob.digest, blob.size, blob.content)
    db.run(
        "INSERT INTO blob_refs VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
        "SET created_at = excluded.created_at, seal = coalesce(excluded.seal, seal)",
        *(blob.digest, tenant, _owner(db, owner), seal, db.now),
    )


def find(db: Db, tenant: str, digest: str, *, sealed_too: bool = False) -> Blob | None:
    """Find a blob that the tenant may read. Set `sealed_too` only to fill a sandbox, never for a user's digest."""
    own = f"owner = ?4 OR {people.own_id(db, 'owner', 'runs', 'jobs', 'sandboxes')}"
    row = db.one(
        "SELECT digest, size, content FROM blobs WHERE digest = ?1 AND EXISTS (SELECT 1 FROM blob_refs "
        f"WHERE digest = ?1 AND tenant = ?2 AND (?3 OR NOT {seals.withheld()}) AND ({own}))",
        *(digest, tenant, sealed_too, _owner(db, UPLOAD)),
    )
    return None if row is None else Blob(*row)


def drop(db: Db, tenant: str, owner: str, digest: str | None = None) -> None:
    """Drop an owner's reference to one blob, or to all. A token that is not limited drops everyone's upload of it."""
    if (owner := _owner(db, owner)) == UPLOAD:
        db.run(f"DELETE FROM blob_refs WHERE digest = ? AND tenant = ? AND {ANY_UPLOAD}", digest, tenant)
        return
    sql = "DELETE FROM blob_refs WHERE owner = ?1 AND tenant = ?2 AND (?3 IS NULL OR digest = ?3)"
    db.run(sql, owner, tenant, digest)


def without_rows(db: Db, digests: Iterable[str]) -> list[str]:
    return [digest for digest in digests if not db.one("SELECT 1 FROM blobs WHERE digest = ?", digest)]
