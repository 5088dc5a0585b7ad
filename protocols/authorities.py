"""Certificate authorities as text, and how a guest's programs are led to them."""

import re
from collections.abc import Iterable

#: Where a guest with egress finds the operator's bundle.
FOLDER, FILENAME = "/tmp", ".pinfold-authorities.pem"
#: For OpenSSL and Go, Node and npm, pip, Requests, curl, git and Cargo.
VARIABLES = (
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
)

_CERTIFICATE = re.compile(
    r"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([A-Za-z0-9+/=\s]+)-----END \1-----", re.ASCII
)


def certificates(text: str) -> bytes:
    """Only those, in plain PEM. An operator's file may hold a private key too, and guests are given this."""
    lines = (
        line
        for label, body in _CERTIFICATE.findall(text)
        for line in (f"-----BEGIN {label}-----", *body.split(), f"-----END {label}-----")
    )
    return "".join(f"{line}\n" for line in lines).encode()


def environment(path: str, image_env: Iterable[str]) -> dict[str, str]:
    """An image that sets one of the variables has authorities of its own there, and keeps them."""
    taken = {entry.partition("=")[0] for entry in image_env}
    return {name: path for name in VARIABLES if name not in taken}
