"""Manifests, indexes and configs, in OCI's and Docker's spellings. All of them are hostile input."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, ValidationError

from pinfold.protocols.model import Argument, Digest, Reply
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, field_errors, parse_json

OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_CONFIG = "application/vnd.oci.image.config.v1+json"
OCI_LAYER = "application/vnd.oci.image.layer.v1.tar"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_CONFIG = "application/vnd.docker.container.image.v1+json"
MANIFEST_TYPES = (OCI_INDEX, OCI_MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST)
NAME_ANNOTATION = "org.opencontainers.image.ref.name"

#: What the distribution specification asks registries to accept for a manifest. Configs get the same.
MAX_DOCUMENT_BYTES = 4 * 1024 * 1024
#: Docker builds nothing deeper.
MAX_LAYERS = 128
MAX_INDEX_DEPTH = 4

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}
#: Variants that every processor of the architecture runs.
_BASELINES = (None, "", "v1", "v8")

T = TypeVar("T", bound=Reply)
# Go writes an empty list or object as null.
Words = Annotated[tuple[Argument, ...], BeforeValidator(lambda value: value or ())]


class Platform(Reply):
    os: str = ""
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return "/".join(part[:32] for part in (self.os, self.architecture, self.variant) if part)


class Descriptor(Reply):
    media_type: str = Field(default="", alias="mediaType")
    digest: Digest
    size: int = Field(ge=0, lt=2**53)
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Index(Reply):
    manifests: tuple[Descriptor, ...]


class Manifest(Reply):
    media_type: str = Field(default=OCI_MANIFEST, alias="mediaType")
    config: Descriptor
    layers: Annotated[tuple[Descriptor, ...], BeforeValidator(lambda value: value or ())] = ()

    @property
    def blobs(self) -> dict[str, int]:
        """The size of each distinct blob."""
        return {blob.digest: blob.size for blob in (self.config, *self.layers)}


class Process(Reply):
    entrypoint: Words = Field(default=(), alias="Entrypoint")
    cmd: Words = Field(default=(), alias="Cmd")
    env: Words = Field(default=(), alias="Env")
    workdir: Argument | None = Field(default=None, alias="WorkingDir")
    user: Argument | None = Field(default=None, alias="User")


class RootFilesystem(Reply):
    diff_ids: Annotated[tuple[Digest, ...], BeforeValidator(lambda value: value or ())] = ()


class Config(Platform):
    process: Annotated[Process, BeforeValidator(lambda value: value or {})] = Field(
        default_factory=Process, alias="config"
    )
    rootfs: RootFilesystem


def bad_image(detail: str) -> Problem:
    return Problem(422, "invalid_image", detail)


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def architecture_of(machine: str) -> str:
    """OCI's name for what `uname -m` prints."""
    return _ARCHITECTURES.get(machine, machine)


def read_json(data: bytes, noun: str) -> Any:
    try:
        return parse_json(data)
    except Unreadable as error:
        raise bad_image(f"The image's {noun} {error}.") from None


def read_model(model: type[T], document: Any, noun: str) -> T:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = field_errors(error)[0]
        raise bad_image(f"The image's {noun} is malformed: {first.field[:100]} {first.message}.") from None


def parse_manifest(data: bytes) -> Manifest | Index:
    document = read_json(data, "manifest")
    if not isinstance(document, dict) or document.get("schemaVersion") != 2:
        raise bad_image("The image's manifest is not of schema version 2. Push it again with a current tool.")
    if "manifests" in document:
        # One digest must not mean one image here and another to the tool that reviewed it.
        if "layers" in document or "config" in document:
            raise bad_image("The image's manifest is both an index and an image.")
        return read_model(Index, document, "index")
    manifest = read_model(Manifest, document, "manifest")
    if manifest.media_type not in (OCI_MANIFEST, DOCKER_MANIFEST):
        raise bad_image(f"The image's manifest has the unknown type {manifest.media_type[:100]!r}.")
    if (kind := manifest.config.media_type) not in (OCI_CONFIG, DOCKER_CONFIG):
        raise bad_image(f"This is an artifact of type {kind[:100]!r}, not a container image.")
    if manifest.config.size > MAX_DOCUMENT_BYTES:
        raise bad_image(f"The image's config is larger than {MAX_DOCUMENT_BYTES} bytes.")
    if len(manifest.layers) > MAX_LAYERS:
        raise bad_image(f"The image has {len(manifest.layers)} layers; merge them to {MAX_LAYERS} or fewer.")
    sizes = manifest.blobs
    if any(sizes[blob.digest] != blob.size for blob in (manifest.config, *manifest.layers)):
        raise bad_image("The image's manifest gives one blob two sizes.")
    return manifest


def _wrong_platform(offered: Sequence[Platform], architecture: str) -> Problem:
    names = ", ".join(sorted({str(platform) for platform in offered})[:20]) or "no platform"
    return Problem(
        422,
        "wrong_platform",
        f"The image is for {names}, not linux/{architecture}. Build it with --platform linux/{architecture}.",
    )


def runnable(index: Index) -> list[Descriptor]:
    """An index's entries without the attestations that BuildKit lists beside them."""
    return [
        entry
        for entry in index.manifests
        if "vnd.docker.reference.type" not in (entry.annotations or {})
        and (entry.platform is None or entry.platform.os != "unknown")
    ]


def choose(index: Index, architecture: str) -> Descriptor:
    entries = runnable(index)
    platforms = [(entry, entry.platform) for entry in entries if entry.platform]
    native = [pair for pair in platforms if (pair[1].os, pair[1].architecture) == ("linux", architecture)]
    if native:
        return min(native, key=lambda pair: pair[1].variant not in _BASELINES)[0]
    if unlabelled := [entry for entry in entries if entry.platform is None]:
        return unlabelled[0]  # Its config says what it is for.
    raise _wrong_platform([platform for _, platform in platforms], architecture)


def parse_config(data: bytes, manifest: Manifest, architecture: str) -> Config:
    config = read_model(Config, read_json(data, "config"), "config")
    if (config.os, config.architecture) != ("linux", architecture):
        raise _wrong_platform([config], architecture)
    if len(config.rootfs.diff_ids) != len(manifest.layers):
        raise bad_image("The image's config and manifest disagree on the number of layers.")
    return config


def encode(document: Mapping[str, Any]) -> bytes:
    """The same document always gives the same bytes, and so the same digest."""
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def describe(media_type: str, digest: str, size: int) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest, "size": size}


def write_manifest(config: bytes, layers: Sequence[Mapping[str, Any]]) -> bytes:
    return encode(
        {
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": describe(OCI_CONFIG, digest_of(config), len(config)),
            "layers": layers,
        }
    )


def as_oci_layer(layer: Descriptor) -> dict[str, Any]:
    compression = next((f"+{name}" for name in ("gzip", "zstd") if layer.media_type.endswith(name)), "")
    return describe(OCI_LAYER + compression, layer.digest, layer.size)


def extended(manifest: Manifest, config: bytes, layer: str, size: int) -> tuple[bytes, bytes]:
    """The config and the manifest of an image with one more layer, which is not compressed."""
    document = read_json(config, "config")
    document["rootfs"]["diff_ids"] = [*(document["rootfs"].get("diff_ids") or ()), layer]
    if isinstance(document.get("history"), list):
        document["history"].append({"created_by": "pinfold sandbox snapshot"})
    config = encode(document)
    return config, write_manifest(
        config, [*map(as_oci_layer, manifest.layers), describe(OCI_LAYER, layer, size)]
    )


def blob_path(digest: str) -> str:
    """Where a layout keeps a blob."""
    return f"blobs/{digest.replace(':', '/')}"
