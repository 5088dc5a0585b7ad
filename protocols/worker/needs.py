"""The blobs that a call names. A worker on another host fetches them before it answers, and may fetch no others."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pinfold.protocols.worker.specs import ImageBlob, Patch, ProcessSpec, StoredBlob
from pinfold.protocols.worker.steps import Plan

Blob = StoredBlob | ImageBlob


class Needs(NamedTuple):
    blobs: frozenset[Blob] = frozenset()
    #: The digest of a manifest. It is needed together with its config and layers.
    image: str | None = None
    #: True if the blobs are read after the call has been answered. They then stay for as long as the sandbox.
    lasting: bool = False


NO_NEEDS = Needs()


def _among(sources: Iterable[object]) -> frozenset[Blob]:
    return frozenset(source for source in sources if isinstance(source, Blob))


def needs_of(method: str, arguments: Sequence[Any]) -> Needs:
    match method, arguments:
        case "create", (_, spec):
            return Needs(_among([spec.saved_root and StoredBlob(spec.saved_root)]), spec.image)
        case "load_image", (digest,):
            return Needs(image=digest)
        case "unpack_layer", (digest, _):
            return Needs(_among([ImageBlob(digest)]))
        case "put", (files,):
            return Needs(_among(file.content for file in files))
        case "unpack", (_, archive, _, _):
            return Needs(_among([archive]))
        case "spawn", (_, ProcessSpec(stdin=stdin)):
            return Needs(_among([stdin]))
        case "spawn", (_, Plan(inputs=inputs)):
            return Needs(_among(inputs.values()), lasting=True)
        case "get", (_, Patch(base=base), _):
            return Needs(_among([base]), lasting=True)
    return NO_NEEDS
