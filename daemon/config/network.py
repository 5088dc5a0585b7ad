"""`[network]`: the proxy and the authorities for everything that the daemon and its workers dial."""

import ssl
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from pinfold.isolation.net import trust
from pinfold.protocols.model import Model
from pinfold.protocols.proxies import Proxy, check_exemption, parse_proxy


def _check_proxy(url: str) -> str:
    parse_proxy(url)
    return url


def _check_ca_file(path: Path) -> Path:
    if not path.name:
        raise ValueError("must name a file of PEM certificates; leave the key out to use the host's own")
    return path


CaFile = Annotated[Path, AfterValidator(_check_ca_file)]


class NetworkSettings(Model):
    proxy: Annotated[str, AfterValidator(_check_proxy)] | None = Field(default=None, repr=False)
    no_proxy: tuple[Annotated[str, AfterValidator(check_exemption)], ...] = ()
    #: Authorities to trust besides the host's own.
    ca_file: CaFile | None = None

    @cached_property
    def upstream(self) -> Proxy | None:
        return parse_proxy(self.proxy, self.no_proxy) if self.proxy else None

    @cached_property
    def authorities(self) -> bytes:
        """The certificates in `ca_file`. The first use reads the file, and may raise ValueError."""
        if self.ca_file is None:
            return b""
        try:
            found = trust.read_bundle(self.ca_file)
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=found.decode())
        except (ssl.SSLError, ValueError):
            raise ValueError(
                f"{self.ca_file} holds no PEM certificate, or a damaged one; "
                "`openssl x509 -inform der -in FILE` converts a binary one"
            ) from None
        except OSError as error:
            raise ValueError(f"{self.ca_file} cannot be read: {error.strerror}") from None
        return found

    @cached_property
    def guest_bundle(self) -> bytes:
        """The host's certificates plus `ca_file`'s. Most programs trust only the file that they are given."""
        try:
            return trust.read_bundle(trust.bundle(None)) + self.authorities
        except OSError:
            return trust.read_bundle(trust.public_bundle()) + self.authorities
