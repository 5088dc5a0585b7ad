"""How an image is named.

[REGISTRY/]REPOSITORY@sha256:HEX    in a registry; docker.io unless another is named
localhost/NAME@sha256:HEX           imported or built here; no registry is ever asked
builtin:NAME                        assembled from the host; may be pinned too
NAME[:TAG]                          whichever of these the tenant last pulled, imported or built under that name
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from pinfold.protocols.problems import Problem, invalid

DOCKER_HUB = "docker.io"
LOCAL = "localhost"
BUILTIN = "builtin"
DEFAULT_TAG = "latest"
MAX_NAME_LENGTH = 255
MAX_REFERENCE_LENGTH = 512

_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:]+\])(?::([0-9]{{1,5}}))?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


@dataclass(frozen=True, slots=True)
class Reference:
    registry: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @property
    def name(self) -> str:
        return f"{self.registry}{':' if self.registry == BUILTIN else '/'}{self.repository}"

    @property
    def version(self) -> str:
        """The digest or tag to ask a registry for."""
        return self.digest or self.tag or DEFAULT_TAG

    @property
    def movable(self) -> bool:
        """Whether it is a name with a tag, written or not."""
        return not self.digest and self.registry != BUILTIN

    def pinned(self, digest: str) -> "Reference":
        return replace(self, tag=None, digest=digest)

    def __str__(self) -> str:
        return self.name + (f"@{self.digest}" if self.digest else f":{self.tag}" if self.tag else "")


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def _invalid(text: str, reason: str) -> Problem:
    return Problem(422, "invalid_reference", f"{text[:MAX_REFERENCE_LENGTH]!r} is not an image: {reason}.")


def _has_registry(name: str) -> bool:
    first, slash, _ = name.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == LOCAL)


def _split_registry(text: str, name: str) -> tuple[str, str]:
    if not _has_registry(name):
        return DOCKER_HUB, name
    first, _, rest = name.partition("/")
    match = _REGISTRY.fullmatch(first.lower()) if first.isascii() else None
    if not match or not 0 < int(match[1] or 443) < 65536:
        raise _invalid(text, "the registry must be a host or host:port, with no scheme")
    return DOCKER_HUB if match[0] in _HUB_ALIASES else match[0], rest


@lru_cache(maxsize=256)  # Every run names its image, and most name one of a few.
def parse_name(text: str) -> Reference:
    """Parse any name that Docker accepts, pinned or not, as in a `FROM` line or the target of a push."""
    if len(text) > MAX_REFERENCE_LENGTH:
        raise _invalid(text, f"it is longer than {MAX_REFERENCE_LENGTH} characters")
    if text.startswith("sha256:"):
        raise _invalid(text, "a digest needs its repository in front, as in docker.io/me/checker@sha256:…")
    name, at, digest = text.partition("@")
    if at and not is_digest(digest):
        raise _invalid(text, "a digest is sha256: and 64 lowercase hexadecimal digits")
    tag = None
    if name.startswith(f"{BUILTIN}:") and "/" not in name:
        registry, repository = name.split(":", 1)
    else:
        if ":" in name.rpartition("/")[2]:
            name, _, tag = name.rpartition(":")
            if not _TAG.fullmatch(tag):
                raise _invalid(text, "a tag is up to 128 letters, digits, dots, dashes and underscores")
        registry, repository = _split_registry(text, name)
    if not all(_COMPONENT.fullmatch(part) for part in repository.split("/")):
        raise _invalid(text, "a repository is lowercase letters and digits, joined by . _ - or /")
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    # As in Docker, a tag beside a digest is only a note for the reader.
    reference = Reference(registry, repository, None if at else tag, digest or None)
    if len(reference.name) > MAX_NAME_LENGTH:
        raise _invalid(text, f"its name is longer than {MAX_NAME_LENGTH} characters")
    return reference


def parse_reference(text: str) -> Reference:
    """Parse the name of an image that work may run on: one that is built in, or pinned by its digest."""
    reference = parse_name(text)
    if not reference.movable:
        return reference
    finder = f"docker buildx imagetools inspect {reference}"
    raise Problem(
        422,
        "image_not_pinned",
        f"{text!r} names a tag, which can move. Pin the image by its digest, as {reference.name}@sha256:…; "
        f"`{'pinfold image list' if reference.registry == LOCAL else finder}` prints it.",
    )


def local_name(text: str) -> Reference:
    """What an image called `text` is called once it is imported."""
    reference = parse_name(text)
    repository = reference.repository
    if reference.registry == DOCKER_HUB:
        repository = repository.removeprefix("library/")
    return Reference(LOCAL, repository)


def names_given(text: str) -> list[Reference]:
    """Return the names of an image imported or built as `text`. It keeps a registry's name only if `text` has one."""
    written = parse_name(text)
    names = [local_name(text), *([written] if _has_registry(text) and written.registry != LOCAL else [])]
    return [replace(name, tag=written.tag or DEFAULT_TAG, digest=None) for name in names]


def names_meant(text: str) -> list[Reference]:
    """What a name may stand for. With no registry, it is either Docker Hub's or the tenant's own."""
    written = parse_name(text)
    names = [written, *([] if _has_registry(text) else [local_name(text)])]
    return [replace(name, tag=written.tag or DEFAULT_TAG) for name in names]


def parse_registry(text: str) -> str:
    """A registry's host, in the spelling that references have."""
    with suppress(Problem):
        if (reference := parse_name(f"{text}/a/b")).repository == "a/b" and reference.registry != LOCAL:
            return reference.registry
    raise invalid(
        "registry", "must be a host or host:port, such as ghcr.io or docker.io, with no scheme or path"
    )
