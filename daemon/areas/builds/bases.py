"""Base images, as buildah is given them. The daemon pulls them; buildah pulls nothing."""

from dataclasses import dataclass
from typing import Any

from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.protocols import authorities
from pinfold.protocols.oci import manifests
from pinfold.protocols.worker.specs import File, ImageBlob, Source

EPOCH = "1970-01-01T00:00:00Z"
#: Where RUN steps find the operator's authorities. They share /dev with the sandbox, and it is in no layer.
AUTHORITIES = "/dev/shm/.pinfold-authorities.pem"


@dataclass(frozen=True, slots=True)
class Base:
    config: bytes
    manifest: bytes
    #: The OCI descriptor of each layer, by its diff id.
    layers: dict[str, dict[str, Any]]
    packed_layers: tuple[manifests.Descriptor, ...]

    @property
    def image_id(self) -> str:
        """The image's id in buildah."""
        return _hex(manifests.digest_of(self.config))


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")


def _whole_history(history: Any, layers: int) -> list[dict[str, Any]]:
    """Complete an image's history. buildah fails without an entry for each layer, and caches only dated entries."""
    entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    if sum(not entry.get("empty_layer") for entry in entries) != layers:
        entries = [{}] * layers
    return [{**entry, "created": entry.get("created") or EPOCH} for entry in entries]


def _trusting(config: dict[str, Any]) -> dict[str, Any]:
    """Add the variables for the operator's authorities to an image's config. The guest removes them afterwards.

    buildah has no other way to give RUN steps a variable without adding a step.
    """
    env = config.get("Env") or []
    return config | {
        "Env": env + [f"{name}={path}" for name, path in authorities.environment(AUTHORITIES, env).items()]
    }


def describe(blob_store: ImageBlobStore, digest: str, has_egress: bool) -> Base:
    """Describe a stored image as a base for buildah. Blocks."""
    parsed = blob_store.manifest(digest)
    document = manifests.read_json(blob_store.blob(parsed.config.digest).read_bytes(), "config")
    if has_egress:
        document["config"] = _trusting(document.get("config") or {})
    config = manifests.encode(
        document | {"history": _whole_history(document.get("history"), len(parsed.layers))}
    )
    manifest = manifests.read_json(blob_store.blob(digest).read_bytes(), "manifest")
    manifest["config"] = manifests.describe(
        parsed.config.media_type, manifests.digest_of(config), len(config)
    )
    layers = {
        diff_id: manifests.as_oci_layer(layer)
        for diff_id, layer in zip(blob_store.config(parsed).rootfs.diff_ids, parsed.layers, strict=True)
    }
    return Base(config, manifests.encode(manifest), layers, tuple(parsed.layers))


def files(base: Base, folder: str) -> list[File]:
    """Lay out a base in a folder named for its id, in buildah's `dir:` form, which takes Docker's manifests too."""
    contents: dict[str, Source] = {
        "version": b"Directory Transport Version: 1.1\n",
        "manifest.json": base.manifest,
        base.image_id: base.config,
        **{_hex(layer.digest): ImageBlob(layer.digest) for layer in base.packed_layers},
    }
    return [File(folder, f"{base.image_id}/{name}", content) for name, content in contents.items()]
