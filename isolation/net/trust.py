"""Whose certificates outgoing TLS connections accept. Loading a context takes tens of milliseconds, and blocks."""

import functools
import ssl
from pathlib import Path

import certifi

from pinfold.protocols.authorities import certificates
from pinfold.protocols.text import Unreadable, decode_text


def public_bundle() -> Path:
    """The web's public authorities, the same on every host."""
    return Path(certifi.where())


def host_bundle() -> Path | None:
    """`SSL_CERT_FILE`, or the system's own file. None if that does not exist."""
    found = ssl.get_default_verify_paths().cafile
    return Path(found) if found else None


def bundle(ca_file: Path | None) -> Path:
    """Choose a CA file for a program that needs one: the operator's, else the host's, else the public one."""
    return ca_file or host_bundle() or public_bundle()


@functools.cache
def host_context() -> ssl.SSLContext:
    """The host's own store, so that an operator's private authority works. It is read once, on first use."""
    return ssl.create_default_context()


def bundle_context(path: Path | None, added: bytes = b"") -> ssl.SSLContext:
    """The authorities in this file, which is read again when it changes, or else the host's. Raises OSError."""
    if path is None and not added:
        return host_context()
    return _load(path, path.stat().st_mtime_ns if path else 0, added)


@functools.lru_cache(maxsize=4)
def _load(path: Path | None, modified: int, added: bytes) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        # OpenSSL reads neither UTF-16 nor CR line ends.
        if path is None or not (found := read_bundle(path)):
            raise
        context = ssl.create_default_context(cadata=found.decode())
    if added:
        context.load_verify_locations(cadata=added.decode())
    return context


def read_bundle(path: Path) -> bytes:
    """Read a file's certificates, of which there may be none. Raises OSError."""
    data = path.read_bytes()
    try:
        return certificates(decode_text(data))
    except Unreadable:
        return certificates(data.decode("latin-1"))  # Text between certificates may be in any encoding.


def tls_failure_reason(error: BaseException | None) -> str | None:
    """Why a certificate was refused, if that is what caused `error`."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error.verify_message if isinstance(error, ssl.SSLCertVerificationError) else None
