"""Where packed images lie: `data/images/HEX` is a manifest, a config or a layer, synced before it has that name.

Work in progress has a name that starts with a dot. Everything here blocks, and nothing knows of tenants.
"""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Set
from pathlib import Path

from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.oci.manifests import Config, Manifest
from pinfold.protocols.sharing import SyncSteps


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")


def _hidden(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}"


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class PendingBlob:
    """A blob being written, and hashed on the way. It holds no descriptor between writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._steps = SyncSteps()
        self._hash = hashlib.sha256()
        path.touch(0o600, exist_ok=False)

    def write(self, data: bytes | memoryview) -> None:
        with self.path.open("ab") as file:
            file.write(data)
        self._hash.update(data)
        self.size += len(data)
        if self._steps.due_after(len(data)):
            _sync(self.path)

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def keep(self) -> None:
        if not (final := self.path.with_name(_hex(self.digest))).exists():
            _sync(self.path)
            self.path.rename(final)
            _sync(final.parent)

    def close(self) -> None:
        self.path.unlink(missing_ok=True)


class ImageBlobStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def blob(self, digest: str) -> Path:
        return self.folder / _hex(digest)

    def draft(self) -> PendingBlob:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return PendingBlob(_hidden(self.folder))

    def put(self, data: bytes) -> str:
        with contextlib.closing(self.draft()) as draft:
            draft.write(data)
            draft.keep()
        return draft.digest

    def manifest(self, digest: str) -> Manifest:
        manifest = manifests.parse_manifest(self.blob(digest).read_bytes())
        assert isinstance(manifest, Manifest), "an index is never a runtime digest"
        return manifest

    def is_whole(self, digest: str) -> bool:
        """Whether the image's manifest is here, with all that it names."""
        try:
            return all(self.blob(blob).exists() for blob in self.manifest(digest).blobs)
        except FileNotFoundError:
            return False

    def config(self, manifest: Manifest) -> Config:
        return manifests.parse_config(self.blob(manifest.config.digest).read_bytes(), manifest, ARCHITECTURE)

    def orphans(self) -> list[Path]:
        """List the unfinished files. Only at the daemon's start are they all known to be abandoned."""
        return list(self.folder.glob(".*"))

    def move_to_trash(self, wanted: Set[str]) -> list[Path]:
        """Hide all but the `wanted` blobs. Deleting is slow, so the caller does that later."""
        unwanted = [path for path in self.folder.glob("[!.]*") if f"sha256:{path.name}" not in wanted]
        return [path.rename(_hidden(self.folder)) for path in unwanted]
