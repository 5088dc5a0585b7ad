"""A backup is a tar of the data folder at one moment. Every file in there but the database is immutable."""

import os
import shutil
import sqlite3
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from pinfold.daemon.services.secrets import decrypt
from pinfold.daemon.state import DATABASE_NAME, CannotStart, StateDir, read_key
from pinfold.daemon.workers.process import WorkerProcess
from pinfold.isolation.sharing.turns import in_thread
from pinfold.store import secrets
from pinfold.store.blobs import CHUNK_BYTES
from pinfold.store.store import StorageUnavailable

_PREFIX = ".backup-"
#: Files that are still being written, and that no row names.
_UNFINISHED = ("incoming", ".", DATABASE_NAME)


def _link(data: Path, snapshot: Path) -> None:
    for folder, folders, files in os.walk(data):
        folders[:] = [name for name in folders if not name.startswith(_UNFINISHED)]
        target = snapshot / Path(folder).relative_to(data)
        target.mkdir(exist_ok=True)
        for name in files:
            if not name.startswith(_UNFINISHED):
                with suppress(FileExistsError, FileNotFoundError):
                    os.link(Path(folder, name), target / name)


def take_snapshot(state: StateDir) -> Path:
    """Make a snapshot of the data, in a folder that nothing changes or collects. The caller removes it. Blocks."""
    snapshot = None
    try:
        snapshot = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=state.data))
        # Link the files both before and after copying the database, to catch those deleted or added meanwhile.
        _link(state.data, snapshot)
        with closing(sqlite3.connect(state.database)) as db:
            db.execute("VACUUM INTO ?", (str(snapshot / DATABASE_NAME),))
        _link(state.data, snapshot)
    except (OSError, sqlite3.OperationalError) as error:
        if snapshot is not None:
            shutil.rmtree(snapshot)
        raise StorageUnavailable(error) from error
    return snapshot


async def discard(snapshot: Path) -> None:
    await in_thread(shutil.rmtree, snapshot)


def snapshots(state: StateDir) -> list[Path]:
    return list(state.data.glob(f"{_PREFIX}*"))


def _pieces(snapshot: Path) -> Iterator[bytes]:
    # The database goes last, so a tar that was cut short cannot pass for a backup.
    database = snapshot / DATABASE_NAME
    for path in [*(p for p in sorted(snapshot.rglob("*")) if p.is_file() and p != database), database]:
        member, status = tarfile.TarInfo(f"data/{path.relative_to(snapshot)}"), path.stat()
        member.size, member.mtime, member.mode = status.st_size, int(status.st_mtime), 0o600
        yield member.tobuf()
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


async def as_tar(snapshot: Path) -> AsyncIterator[bytes]:
    pieces = _pieces(snapshot)
    while (piece := await in_thread(next, pieces, None)) is not None:
        yield piece


def restore(archive: Path, state: StateDir) -> list[tuple[str, str]]:
    """Restore a backup into a state directory that holds no data. If it raises CannotStart, nothing is changed.

    Return the tenant and name of each secret that the directory has no key for.
    """
    state.lock()
    if any(state.data.iterdir()):
        raise CannotStart(f"{state.data} is not empty. Move it away, or restore into a new --state-dir.")
    key = read_key(state.secrets_key_file) if state.secrets_key_file.exists() else None
    # A worker left by a killed daemon still has guests that belong to the old data.
    WorkerProcess(state.root).stop()
    with tempfile.TemporaryDirectory(dir=state.root) as work:
        data = Path(work, "data")
        try:
            with tarfile.open(archive) as tar:
                for member in tar:
                    _extract(tar, member, Path(work))
            with closing(sqlite3.connect(f"{(data / DATABASE_NAME).as_uri()}?mode=ro", uri=True)) as db:
                if (found := db.execute("PRAGMA integrity_check").fetchone()[0]) != "ok":
                    raise sqlite3.DatabaseError(found)
                stored = secrets.in_backup(db)
        except (tarfile.TarError, sqlite3.Error, EOFError) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise CannotStart(f"{archive} is not a whole Pinfold backup ({cause}). Use another.") from None
        data.chmod(0o700)
        os.sync()
        data.rename(state.data)
    return [(each.tenant, each.name) for each in stored if key is None or decrypt(key, each) is None]


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, work: Path) -> None:
    steps = PurePosixPath(member.name).parts
    if member.isdir():
        return
    if not member.isfile() or steps[:1] != ("data",) or ".." in steps:
        raise tarfile.TarError(f"it holds {member.name!r}")
    target = work.joinpath(*steps)
    target.parent.mkdir(parents=True, exist_ok=True)
    source = tar.extractfile(member)
    assert source is not None
    with target.open("wb") as file:
        os.fchmod(file.fileno(), 0o600)
        shutil.copyfileobj(source, file, CHUNK_BYTES)
