"""Where images lie. Everything here blocks, and nothing knows of tenants.

    data/images/HEX          a manifest, config or packed layer, synced before it has this name
    cache/layers/HEX         an unpacked layer, named by its diff id so that every compression shares it
    cache/layers/HEX.json    what the blob HEX was seen to unpack to. Without one, a folder is orphans

Work in progress has a name that starts with a dot, so an interrupted step leaves nothing usable.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import posixpath
import secrets
import time
from collections.abc import Iterator, Set
from pathlib import Path

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.tar_stream import BadImage
from pinfold.isolation.images.layer import OPAQUE, Size, Unpacked
from pinfold.isolation.linux.image import Image
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.manifests import Config, Manifest

ARCHITECTURE = manifests.architecture_of(os.uname().machine)
#: Dirty pages are flushed in steps, so that a large layer does not stall every commit behind one sync.
SYNC_BYTES = 32 * 1024 * 1024
#: By now the kernel has written a layer back by itself, so syncing it costs little.
SETTLED_SECONDS = 60

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")


def _hidden(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def _sync(path: Path) -> None:
    with _opened(path) as fd:
        os.fsync(fd)


def discard(path: Path) -> None:
    if path.is_dir():
        safe_paths.remove(path)
    else:
        path.unlink(missing_ok=True)


class PendingBlob:
    """A blob being written, and hashed on the way. It holds no descriptor between writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._synced = 0
        self._hash = hashlib.sha256()
        path.touch(0o600, exist_ok=False)

    def write(self, data: bytes | memoryview) -> None:
        with self.path.open("ab") as file:
            file.write(data)
        self._hash.update(data)
        self.size += len(data)
        if self.size - self._synced >= SYNC_BYTES:
            _sync(self.path)
            self._synced = self.size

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


class Depot:
    def __init__(self, data_dir: Path, cache_dir: Path) -> None:
        self.blobs = data_dir / "images"
        self.layers = cache_dir / "layers"
        self.blobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.layers.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._boot = _BOOT_ID.read_text().strip()

    def blob(self, digest: str) -> Path:
        return self.blobs / _hex(digest)

    def draft(self) -> PendingBlob:
        return PendingBlob(_hidden(self.blobs))

    def put(self, data: bytes) -> str:
        with contextlib.closing(self.draft()) as draft:
            draft.write(data)
            draft.keep()
        return draft.digest

    def manifest(self, digest: str) -> Manifest:
        manifest = manifests.parse_manifest(self.blob(digest).read_bytes())
        assert isinstance(manifest, Manifest), "an index is never a runtime digest"
        return manifest

    def config(self, manifest: Manifest) -> Config:
        return manifests.parse_config(self.blob(manifest.config.digest).read_bytes(), manifest, ARCHITECTURE)

    def layer(self, diff_id: str) -> Path:
        return self.layers / _hex(diff_id)

    def _record(self, digest: str) -> tuple[Unpacked, str | None] | None:
        try:
            diff_id, size, files, boot = json.loads(self.layer(digest).with_suffix(".json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return Unpacked(diff_id, Size(size, files)), boot

    def _write_record(self, digest: str, unpacked: Unpacked, boot: str | None) -> None:
        record = [unpacked.diff_id, unpacked.size.bytes, unpacked.size.files, boot]
        (draft := _hidden(self.layers)).write_text(json.dumps(record))
        draft.rename(self.layer(digest).with_suffix(".json"))

    def unpacked(self, digest: str) -> Unpacked | None:
        """What the blob unpacks to, if that folder is here and whole."""
        if not (found := self._record(digest)) or not (own := self._record(found[0].diff_id)):
            return None
        unpacked, boot = own
        # A power cut may have emptied the files of a folder that an earlier boot never synced.
        return unpacked if boot in (None, self._boot) and self.layer(unpacked.diff_id).is_dir() else None

    def new_folder(self) -> Path:
        (folder := _hidden(self.layers)).mkdir(mode=0o700)
        return folder

    def keep_layer(self, digest: str, folder: Path, unpacked: Unpacked) -> None:
        """One call at a time. `folder` stays where it is if the depot has that layer already."""
        if not self.unpacked(unpacked.diff_id):
            safe_paths.remove(self.layer(unpacked.diff_id))
            folder.rename(self.layer(unpacked.diff_id))
            self._write_record(unpacked.diff_id, unpacked, self._boot)
        if digest != unpacked.diff_id:
            self._write_record(digest, unpacked, None)

    def image(self, digest: str) -> Image:
        """Describe an image whose layers are all unpacked."""
        manifest = self.manifest(digest)
        config = self.config(manifest)
        layers: list[Path] = []
        for layer, diff_id in zip(manifest.layers, config.rootfs.diff_ids, strict=True):
            unpacked = self.unpacked(layer.digest)
            if unpacked is None or unpacked.diff_id != diff_id:
                raise BadImage(f"layer {layer.digest} is not the one that the image's config names")
            folder = self.layer(diff_id)
            # overlayfs ignores the mark on a layer's root, and refuses to stack one folder twice.
            below = [] if OPAQUE in os.listxattr(folder) else layers
            layers = [*(lower for lower in below if lower != folder), folder]
        process = config.process
        return Image(
            digest=digest,
            layers=tuple(layers),
            entrypoint=process.entrypoint,
            cmd=process.cmd,
            env=tuple(entry for entry in process.env if entry.find("=") > 0),
            workdir=posixpath.normpath("/" + (process.workdir or "").lstrip("/")),
        )

    def settle(self, age: float = SETTLED_SECONDS) -> None:
        """Sync the layers that this boot unpacked, so that the next may trust them."""
        fresh = [
            found[0]
            for record in self.layers.glob("*.json")
            if (found := self._record(record.stem))
            and found[1] == self._boot
            and record.stat().st_mtime <= time.time() - age
        ]
        if fresh:
            with _opened(self.layers) as fd:
                if ctypes.CDLL(None).syncfs(fd) != 0:
                    return
        for unpacked in fresh:
            self._write_record(unpacked.diff_id, unpacked, None)

    def orphans(self) -> list[Path]:
        """Unfinished work. Only at the start is all of it abandoned."""
        return [*self.blobs.glob(".*"), *self.layers.glob(".*")]

    def move_to_trash(self, wanted: Set[str]) -> list[Path]:
        """Hide all that the `wanted` blobs do not need. Deleting is slow, so the caller does that later."""
        diff_ids = {found[0].diff_id for digest in wanted if (found := self._record(digest))}
        hidden = []
        for folder, digests in ((self.blobs, wanted), (self.layers, {*wanted, *diff_ids})):
            for path in list(folder.iterdir()):
                if not path.name.startswith(".") and f"sha256:{path.stem}" not in digests:
                    hidden.append(path.rename(_hidden(folder)))
        return hidden
