"""Base images, as buildah is given them. The daemon pulls them; buildah pulls nothing. All of this blocks."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.isolation.files.ids import host_id
from pinfold.isolation.images.depot import Depot
from pinfold.protocols.oci import manifests

EPOCH = "1970-01-01T00:00:00Z"


@dataclass(frozen=True, slots=True)
class Base:
    config: bytes
    manifest: bytes
    #: The OCI descriptor of each layer, by its diff id.
    layers: dict[str, dict[str, Any]]

    @property
    def image_id(self) -> str:
        """What buildah calls it."""
        return _hex(manifests.digest_of(self.config))


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")


def _whole_history(history: Any, layers: int) -> list[dict[str, Any]]:
    """History is optional, but buildah fails without an entry for each layer and caches only dated ones."""
    entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    if sum(not entry.get("empty_layer") for entry in entries) != layers:
        entries = [{}] * layers
    return [{**entry, "created": entry.get("created") or EPOCH} for entry in entries]


def describe(depot: Depot, digest: str) -> Base:
    parsed = depot.manifest(digest)
    document = manifests.read_json(depot.blob(parsed.config.digest).read_bytes(), "config")
    config = manifests.encode(
        document | {"history": _whole_history(document.get("history"), len(parsed.layers))}
    )
    manifest = manifests.read_json(depot.blob(digest).read_bytes(), "manifest")
    manifest["config"] = manifests.describe(
        parsed.config.media_type, manifests.digest_of(config), len(config)
    )
    layers = {
        diff_id: manifests.as_oci_layer(layer)
        for diff_id, layer in zip(depot.config(parsed).rootfs.diff_ids, parsed.layers, strict=True)
    }
    return Base(config, manifests.encode(manifest), layers)


def copy(depot: Depot, digest: str, base: Base, folder: Path, check: Callable[[], None]) -> None:
    """Write it in buildah's `dir:` form, which takes Docker's manifests too. `check` may raise, between layers."""
    folder.mkdir()
    os.chown(folder, host_id(0), host_id(0))  # The guest deletes it once it is loaded.
    (folder / "version").write_text("Directory Transport Version: 1.1\n")
    (folder / "manifest.json").write_bytes(base.manifest)
    (folder / base.image_id).write_bytes(base.config)
    for layer in depot.manifest(digest).layers:
        check()
        shutil.copyfile(depot.blob(layer.digest), folder / _hex(layer.digest))
