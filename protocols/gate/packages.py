"""What a tree's package files ask to have installed, and when that is refused."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.addresses import split_endpoint
from pinfold.protocols.gate import javascript
from pinfold.protocols.text import Unreadable

MANIFEST = "package.json"
#: In the order that npm prefers them.
LOCKFILES = ("npm-shrinkwrap.json", "package-lock.json")
PACKAGE_FILES = (MANIFEST, *LOCKFILES)
MAX_NAMES_IN_REASON = 5
MAX_SHOWN_NAME = 214

_SECTIONS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
_ELSEWHERE = re.compile(r"git\+|(bitbucket|file|gist|git|github|gitlab|link):")
_REGISTRY = re.compile(r"(https?)://([^/@*\s]+?)(?::([0-9]+))?(/[^?#\s\0]*)?")
#: A package's name and its tarball's, after whatever path some registry puts before them.
_TARBALL = re.compile(r"/((?:@[^/]+/)?[^/]+)/-/(?:@[^/]+/)?([^/?#]+\.tgz)")
_MAX_URL_CHARACTERS = 2048


class Uninstallable(Exception):
    """The message says why, and what to change."""


@dataclass(frozen=True, slots=True)
class Package:
    """The files that an install is given: a manifest and a lockfile."""

    manifest: bytes
    lockfile_name: str
    lockfile: bytes

    @property
    def digest(self) -> str:
        # JSON holds no NUL, so the parts cannot run into each other.
        parts = (self.manifest, self.lockfile_name.encode(), self.lockfile)
        return hashlib.sha256(b"\0".join(parts)).hexdigest()


def _members(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _parse(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return _members(javascript.parse(files[name]))
    except Unreadable as error:
        raise Uninstallable(f"{name} {error}") from None


def _resolved_elsewhere(record: dict[str, Any]) -> bool:
    return not javascript.string(record.get("resolved", "https://")).startswith(("http://", "https://"))


def _foreign_packages(lock: dict[str, Any]) -> Iterator[str]:
    if lock.get("packages") is not None:
        for path, record in _members(lock["packages"]).items():
            if path and (_members(record).get("link") or _resolved_elsewhere(_members(record))):
                yield path.rpartition("node_modules/")[2]
        return
    # Version 1 nests its records, and may give a source in place of a version.
    pending = [lock]
    while pending:
        for name, value in _members(pending.pop().get("dependencies")).items():
            pending.append(record := _members(value))
            if _resolved_elsewhere(record) or _ELSEWHERE.match(javascript.string(record.get("version", ""))):
                yield name


def package_to_install(files: Mapping[str, bytes]) -> Package | None:
    """Pick the package from a tree's `PACKAGE_FILES`, given by name. Return None if it has no dependency."""
    if MANIFEST not in files:
        return None
    manifest = _parse(files, MANIFEST)
    if not any(isinstance(value := manifest.get(key), dict | list | str) and value for key in _SECTIONS):
        return None
    lockfile = next((name for name in LOCKFILES if name in files), None)
    if lockfile is None:
        raise Uninstallable(
            "package.json has dependencies but there is no package-lock.json or npm-shrinkwrap.json "
            "(pnpm and yarn lockfiles are not read); run `npm install` and commit the lockfile"
        )
    if foreign := list(dict.fromkeys(_foreign_packages(_parse(files, lockfile)))):
        names = ", ".join(repr(name[:MAX_SHOWN_NAME]) for name in foreign[:MAX_NAMES_IN_REASON])
        raise Uninstallable(
            f"{lockfile} has git, file, link or workspace packages ({names}); only registry packages "
            "are installed, so depend on a published version or commit the code"
        )
    return Package(files[MANIFEST], lockfile, files[lockfile])


def relocated(lockfile: bytes, registry: str) -> bytes:
    """Point each of the lockfile's tarballs at `registry`. npm itself would change the host, but keep the path."""

    def move(record: dict[str, Any]) -> dict[str, Any]:
        url = record.get("resolved")
        if isinstance(url, str) and (found := _TARBALL.search(url[:_MAX_URL_CHARACTERS].partition("://")[2])):
            record["resolved"] = f"{registry.rstrip('/')}/{found[1]}/-/{found[2]}"
        return record

    return json.dumps(
        json.loads(lockfile.decode(errors="replace"), object_hook=move, parse_int=float)
    ).encode()


def registry_endpoint(url: str) -> str:
    """The `host:port` that an install must reach."""
    if not (found := _REGISTRY.fullmatch(url)):
        raise ValueError("must be an http:// or https:// URL with no credentials, which an install would see")
    scheme, host, port, _ = found.groups()
    endpoint = f"{host}:{port or (443 if scheme == 'https' else 80)}"
    split_endpoint(endpoint)
    return endpoint
