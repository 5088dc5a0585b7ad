"""The sockets that the daemon listens on, and their TLS."""

import codecs
import ipaddress
import re
import socket
import ssl
from pathlib import Path
from typing import Any

from pinfold.daemon.config.host import ServerSettings
from pinfold.daemon.state import CannotStart

BACKLOG = 1024


def is_local(address: Any) -> bool:
    """Whether a socket's address is a Unix socket, or on loopback."""
    if not isinstance(address, tuple):
        return True
    host = ipaddress.ip_address(address[0].partition("%")[0])
    return (getattr(host, "ipv4_mapped", None) or host).is_loopback


def url(listener: socket.socket) -> str:
    name = listener.getsockname()
    if not isinstance(name, tuple):
        return f"unix:{name}"
    host = f"[{name[0]}]" if ":" in name[0] else name[0]
    return f"{'http' if is_local(name) else 'https'}://{host}:{name[1]}"


def bind(address: str, setting: str = "--listen") -> socket.socket:
    try:
        if address.startswith("unix:"):
            return _bind_unix(Path(address.removeprefix("unix:")).absolute())
        host, _, port = address.rpartition(":")
        family, *_, name = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(name, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise CannotStart(
            f"Cannot listen on {address}: {cause}. Give another address with {setting}."
        ) from None


def _bind_unix(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise OSError("another program is listening there")
        path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o666)  # Its folder decides who reaches it, and tokens who may use it.
    listener.listen(BACKLOG)
    return listener


def _fault_of(path: Path) -> str | None:
    """Name the faults of a file for which OpenSSL says only "PEM lib", or does not say which file it means."""
    try:
        data = path.read_bytes()
    except OSError as error:
        return f"cannot be read: {error.strerror}. Give a file that the daemon's account can read"
    if b"-----BEGIN" not in data.replace(b"\0", b""):
        return "is not PEM. If it is DER or PKCS #12, convert it with openssl"
    if b"\0" in data:
        return "is in UTF-16 or UTF-32. Save it as ASCII"
    if re.search(rb"-----\r[^\n]", data):
        return "ends its lines with CR alone. Save it with LF line ends"
    if data.startswith(codecs.BOM_UTF8):
        return "begins with a byte order mark. Save it as ASCII"
    return None


def tls_context(settings: ServerSettings, listeners: list[socket.socket]) -> ssl.SSLContext | None:
    if settings.tls_certificate is None:
        if exposed := [url(listener) for listener in listeners if not is_local(listener.getsockname())]:
            raise CannotStart(
                f"{exposed[0].removeprefix('https://')} is not on loopback, so tokens would cross a network "
                "in the clear. Set server.tls_certificate and server.tls_key, or listen on 127.0.0.1."
            )
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        for key, path in (("tls_certificate", settings.tls_certificate), ("tls_key", settings.tls_key)):
            if path and (fault := _fault_of(path)):
                raise CannotStart(f"server.{key}: {path} {fault}.") from None
        raise CannotStart(
            f"server.tls_certificate and server.tls_key cannot be loaded: {error}. "
            "Give PEM files that the daemon's account can read, the key without a password."
        ) from None
    return context
