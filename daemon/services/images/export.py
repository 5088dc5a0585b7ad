"""An image written out as an OCI archive."""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.isolation.files.tar_stream import CHUNK_BYTES
from pinfold.protocols.oci import manifests

END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def member(header: tarfile.TarInfo, content: Path | bytes) -> Iterator[bytes]:
    """One entry of a tar archive, in pieces. tarfile itself can only push into a file."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        header.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        yield header.tobuf(tarfile.GNU_FORMAT, "utf-8")
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
    yield bytes(-header.size % tarfile.BLOCKSIZE)


def _files(blob_store: ImageBlobStore, digest: str, name: str) -> dict[str, Path | bytes]:
    manifest = blob_store.manifest(digest)
    if manifest.media_type == manifests.OCI_MANIFEST:
        text = blob_store.blob(digest).read_bytes()
    else:
        # Podman and buildah read only OCI's own media types from a layout. The blobs stay as they are.
        layers = [manifests.as_oci_layer(layer) for layer in manifest.layers]
        text = manifests.write_manifest(blob_store.blob(manifest.config.digest).read_bytes(), layers)
    entry = manifests.describe(manifests.OCI_MANIFEST, manifests.digest_of(text), len(text))
    entry["annotations"] = {manifests.NAME_ANNOTATION: name}
    return {
        "oci-layout": manifests.encode({"imageLayoutVersion": "1.0.0"}),
        "index.json": manifests.encode({"schemaVersion": 2, "manifests": [entry]}),
        manifests.blob_path(entry["digest"]): text,
        **{manifests.blob_path(blob): blob_store.blob(blob) for blob in manifest.blobs},
    }


def archive(blob_store: ImageBlobStore, digest: str, name: str) -> Iterator[bytes]:
    for path, content in _files(blob_store, digest, name).items():
        yield from member(tarfile.TarInfo(path), content)
    yield END_OF_ARCHIVE
