"""Where images lie. Everything here blocks, and nothing knows of tenants.

    data/images/HEX          a manifest, config or packed layer, synced before it has this name
    cache/layers/HEX         that layer unpacked
    cache/layers/HEX.json    its diff id and size, written last: without it the folder is litter

Work in progress has a name that starts with a dot, so an interrupted step leaves nothing usable.
"""

import contextlib
import hashlib
import json
import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from pinfold.isolation.image import Image
from pinfold.isolation.images.layer import OPAQUE, Size, Unpacked, unpack
from pinfold.isolation.images.stream import BadImage
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.manifests import Config, Manifest

ARCHITECTURE = manifests.architecture_of(os.uname().machine)
UNLIMITED = Size(bytes=2**62, files=2**62)


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")


class Draft:
    """A blob being written. It is hashed on the way."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._file = path.open("xb")
        self._hash = hashlib.sha256()

    def write(self, data: bytes) -> int:
        self._hash.update(data)
        self.size += len(data)
        return self._file.write(data)

    def tell(self) -> int:
        return self.size

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def keep(self) -> None:
        if (final := self.path.with_name(_hex(self.digest))).exists():
            return
        self._file.flush()
        os.fsync(self._file.fileno())
        self.path.rename(final)
        folder = os.open(final.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # On a full disk it fails to flush what nobody wants.
            self._file.close()


class Depot:
    def __init__(self, data_dir: Path, cache_dir: Path) -> None:
        self.data_dir = data_dir
        self.cache_dir = cache_dir
        self._blobs = data_dir / "images"
        self._layers = cache_dir / "layers"
        self._blobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._layers.mkdir(mode=0o700, parents=True, exist_ok=True)

    def blob(self, digest: str) -> Path:
        return self._blobs / _hex(digest)

    def draft(self) -> Draft:
        return Draft(self._blobs / f".{secrets.token_hex(8)}")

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

    def layer(self, digest: str) -> Path:
        return self._layers / _hex(digest)

    def unpacked(self, digest: str) -> Unpacked | None:
        try:
            diff_id, size, files = json.loads(self.layer(digest).with_suffix(".json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return Unpacked(diff_id, Size(size, files)) if self.layer(digest).is_dir() else None

    def new_folder(self) -> Path:
        (folder := self._layers / f".{secrets.token_hex(8)}").mkdir(mode=0o700)
        return folder

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        folder = self.new_folder()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def keep_layer(self, digest: str, folder: Path, unpacked: Unpacked) -> None:
        """The caller makes sure that no one else is unpacking this layer."""
        shutil.rmtree(self.layer(digest), ignore_errors=True)
        folder.rename(self.layer(digest))
        record = [unpacked.diff_id, unpacked.size.bytes, unpacked.size.files]
        self.layer(digest).with_suffix(".json").write_text(json.dumps(record))

    def image(self, digest: str) -> Image:
        """Describe an image whose layers are all unpacked."""
        manifest = self.manifest(digest)
        config = self.config(manifest)
        layers: list[Path] = []
        for layer, diff_id in zip(manifest.layers, config.rootfs.diff_ids, strict=True):
            unpacked = self.unpacked(layer.digest)
            if unpacked is None or unpacked.diff_id != diff_id:
                raise BadImage(f"layer {layer.digest} is not the one that the image's config names")
            folder = self.layer(layer.digest)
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

    def load(self, digest: str) -> Image:
        """Unpack a trusted image in this process."""
        for layer in self.manifest(digest).layers:
            if not self.unpacked(layer.digest):
                with self.folder() as folder, self.blob(layer.digest).open("rb") as source:
                    self.keep_layer(layer.digest, folder, unpack(source, folder, UNLIMITED))
        return self.image(digest)
