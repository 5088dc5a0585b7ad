"""Read one image from an OCI archive or a `docker save` file, both hostile.

Every file is first copied to a draft under a name of ours, so the archive's own names are only keys.
Each blob that the image needs must be among them, or be the importer's already: naming a digest that the
blob store has proves nothing.
"""

import contextlib
import io
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from pydantic import Field

from pinfold.daemon.services.images.blob_store import ImageBlobStore, PendingBlob
from pinfold.isolation.files.tar_stream import TarStream, compression_of
from pinfold.protocols.model import Reply
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.oci.manifests import Descriptor, Index, Manifest, Words, bad_image
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadImage

#: `docker save` writes four entries for each layer of each platform.
MAX_ENTRIES = 10_000
MAX_NAME_LENGTH = 512

_CONTAINERD_NAME = "io.containerd.image.name"
_FORMATS = "Give an OCI layout folder, an OCI archive, or a file from `docker save`."


class _Saved(Reply):
    config: str = Field(alias="Config")
    names: Words = Field(default=(), alias="RepoTags")
    layers: Words = Field(default=(), alias="Layers")


@dataclass(frozen=True, slots=True)
class ArchivedImage:
    #: What the archive calls it, if anything.
    name: str | None
    #: The digest that it is known by: its index's if it has one.
    digest: str
    runtime_digest: str
    manifest: Manifest
    drafts: tuple[PendingBlob, ...]


def _pick(images: Mapping[str, list[str]], wanted: str | None) -> str:
    """The key of the only image, or of the one that is called `wanted`."""
    if not images:
        raise bad_image("The archive holds no image.")
    keys = [key for key, names in images.items() if len(images) == 1 or wanted in names]
    if len(keys) != 1:
        names = ", ".join(repr(name[:100]) for names in list(images.values())[:20] for name in names[:1])
        raise bad_image(f"The archive holds {len(images)} images. Save only one, or name one of: {names}.")
    return keys[0]


class ArchiveReader:
    """An archive's files, as drafts. `close` deletes those that were not kept."""

    def __init__(
        self,
        blob_store: ImageBlobStore,
        owned: Mapping[str, int],
        max_bytes: int,
        check: Callable[[int], None],
    ) -> None:
        """`owned` has the size of each blob that the archive may omit.

        `check` is given the total size, and may raise.
        """
        self._owned = owned
        self._blob_store = blob_store
        self._max_bytes = max_bytes
        self._check = check
        self._size = 0
        self._drafts: list[PendingBlob] = []
        self._files: dict[str, PendingBlob] = {}
        self._links: dict[str, str] = {}

    def close(self) -> None:
        for draft in self._drafts:
            draft.close()

    def _add(self, name: str, chunks: Iterable[bytes | memoryview]) -> PendingBlob:
        self._drafts.append(draft := self._blob_store.draft())
        self._files[name] = draft
        for chunk in chunks:
            self._size += len(chunk)
            self._check(self._size)
            if self._size > self._max_bytes:
                raise Problem(413, "image_too_large", "The image is larger than images.max_size_mb allows.")
            draft.write(chunk)
        return draft

    def _read_tar(self, source: io.BufferedReader) -> None:
        with source:
            # Allow twice the limit, so that a large image meets the clearer message in `_add` first.
            stream = TarStream(source, 2 * self._max_bytes)
            for count, entry in enumerate(stream.entries()):
                if count >= MAX_ENTRIES or max(len(entry.name), len(entry.linkname)) > MAX_NAME_LENGTH:
                    raise BadImage("it has more entries, or longer names, than any image archive")
                name = posixpath.normpath(entry.name)
                if entry.isreg():
                    if self._add(name, stream.pieces(entry.size)).size != entry.size:
                        raise BadImage("it is cut short")
                elif entry.issym() or entry.islnk():  # How `docker save` writes a repeated layer.
                    folder = posixpath.dirname(name) if entry.issym() else ""
                    self._links[name] = posixpath.normpath(posixpath.join(folder, entry.linkname))

    def _file(self, name: str) -> PendingBlob:
        name = posixpath.normpath(name)
        if (draft := self._files.get(self._links.get(name, name))) is None:
            raise bad_image(f"The archive lacks {name[:200]!r}. Save it again, for linux/{ARCHITECTURE}.")
        return draft

    def _blob(self, blob: Descriptor) -> PendingBlob:
        draft = self._file(manifests.blob_path(blob.digest))
        if (draft.digest, draft.size) != (blob.digest, blob.size):
            raise bad_image(
                f"The blob {blob.digest} does not match its digest or size. Save the image again."
            )
        return draft

    @staticmethod
    def _document(draft: PendingBlob) -> bytes:
        if draft.size > manifests.MAX_DOCUMENT_BYTES:
            raise bad_image(f"The archive has a manifest of more than {manifests.MAX_DOCUMENT_BYTES} bytes.")
        return draft.path.read_bytes()

    def _from_layout(self, wanted: str | None) -> ArchivedImage:
        document = manifests.read_json(self._document(self._file("index.json")), "index.json")
        index = manifests.read_model(Index, document, "index.json")
        entries = manifests.runnable(index)
        if len({str(entry.platform) for entry in entries if entry.platform}) > 1:
            entries = [manifests.choose(index, ARCHITECTURE)]
        names: dict[str, list[str]] = {}
        for entry in entries:
            notes = entry.annotations or {}
            keys = (_CONTAINERD_NAME, manifests.NAME_ANNOTATION)
            names.setdefault(entry.digest, []).extend(notes[key] for key in keys if key in notes)
        digest = _pick(names, wanted)
        entry = next(entry for entry in entries if entry.digest == digest)
        for _ in range(manifests.MAX_INDEX_DEPTH):
            manifest = manifests.parse_manifest(self._document(draft := self._blob(entry)))
            if isinstance(manifest, Manifest):
                new = [layer for layer in manifest.layers if self._owned.get(layer.digest) != layer.size]
                drafts = (*map(self._blob, (manifest.config, *new)), draft)
                return ArchivedImage(next(iter(names[digest]), None), digest, entry.digest, manifest, drafts)
            entry = manifests.choose(manifest, ARCHITECTURE)
        raise bad_image(f"The image's indexes are nested more than {manifests.MAX_INDEX_DEPTH} deep.")

    def _from_docker(self, wanted: str | None) -> ArchivedImage:
        """Read a `docker save` archive from before Docker 25. It has no OCI manifest, so one is written."""
        listing = manifests.read_json(self._document(self._file("manifest.json")), "manifest.json")
        entries = listing if isinstance(listing, list) else ()
        images = {i.config: i for i in (manifests.read_model(_Saved, e, "manifest.json") for e in entries)}
        saved = images[_pick({key: list(image.names) for key, image in images.items()}, wanted)]
        config, layers = self._file(saved.config), [self._file(name) for name in saved.layers]
        described = []
        for layer in layers[: manifests.MAX_LAYERS + 1]:
            with layer.path.open("rb") as file:
                media_type = manifests.OCI_LAYER + compression_of(file)
            described.append(manifests.describe(media_type, layer.digest, layer.size))
        text = manifests.write_manifest(self._document(config), described)
        manifest = manifests.parse_manifest(text)
        assert isinstance(manifest, Manifest)
        draft = self._add("", [text])
        name = next(iter(saved.names), None)
        return ArchivedImage(name, draft.digest, draft.digest, manifest, (config, *layers, draft))

    def read(self, source: io.BufferedReader, wanted: str | None) -> ArchivedImage:
        with _refusing():
            self._read_tar(source)
        if "index.json" in self._files:
            return self._from_layout(wanted)
        if "manifest.json" in self._files:
            return self._from_docker(wanted)
        raise bad_image(f"This is not an image: it has no index.json or manifest.json. {_FORMATS}")


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise bad_image(f"This is not a usable image: {error}. {_FORMATS}") from None
