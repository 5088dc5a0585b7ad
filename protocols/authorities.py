"""CA certificates as text, and the variables that point a guest's programs at them."""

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
    """Extract only the certificates, as plain PEM. Guests get the result, and the file may also hold a private key."""
    lines = (
        line
        for label, body in _CERTIFICATE.findall(text)
        for line in (f"-----BEGIN {label}-----", *body.split(), f"-----END {label}-----")
    )
    return "".join(f"{line}\n" for line in lines).encode()


def environment(path: str, image_env: Iterable[str]) -> dict[str, str]:
    """Return the variables that point at `path`, except those that the image sets for its own authorities."""
    taken = {entry.partition("=")[0] for entry in image_env}
    return {name: path for name in VARIABLES if name not in taken}
