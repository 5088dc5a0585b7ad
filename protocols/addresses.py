"""Which addresses are private, and which the operator listed.

A name that a tenant chose may lead only to a public address. The operator opens a private one by
listing that exact `host:port`. A wildcard never does, since a tenant may own a name beneath it.
"""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Annotated

from pydantic import AfterValidator

Address = IPv4Address | IPv6Address

_ENTRY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|(?:\*\.)?[A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]+)*\.?):([0-9]{1,5})")
_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
#: Ranges that some supported Python calls global, and Azure's host agent, which has a public number.
_ALSO_PRIVATE = tuple(map(ip_network, ("192.0.0.0/24", "168.63.129.16/32", "2002::/16", "3fff::/20")))


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _UNICAST:
            return False
    if any(address in network for network in _ALSO_PRIVATE):
        return False
    return address.is_global and not address.is_multicast


def canonical(host: str) -> str:
    host = host.removeprefix("[").removesuffix("]").removesuffix(".").lower()
    try:
        return str(ip_address(host))
    except ValueError:
        return host


def split_endpoint(text: str) -> tuple[str, int]:
    """Parse `host:port`, `[v6]:port` or `*.domain:port` into a canonical host and a port."""
    match = _ENTRY.fullmatch(text)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("must be host:port with no scheme or path, such as git.example.org:443")
    return canonical(match[1]), int(match[2])


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_endpoint(text: str) -> str:
    split_endpoint(text)
    return text


#: One entry of a list in the configuration.
Endpoint = Annotated[str, AfterValidator(_check_endpoint)]


class AllowList:
    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._entries = frozenset(map(split_endpoint, entries))

    def names(self, host: str, port: int) -> bool:
        """Whether this exact endpoint is listed, without the help of a wildcard."""
        return "*" not in host and (canonical(host), port) in self._entries

    def covers(self, host: str, port: int) -> bool:
        """Whether it is listed, or lies beneath a listed wildcard."""
        return self.names(host, port) or any(
            port == listed_port and listed.startswith("*.") and canonical(host).endswith(listed[1:])
            for listed, listed_port in self._entries
        )

    def includes(self, entry: str) -> bool:
        """Whether `entry` is itself listed.

        A name under a wildcard does not count, as it would open private addresses.
        """
        return split_endpoint(entry) in self._entries

    def permits(self, host: str, port: int, address: Address) -> bool:
        """Whether to connect to `address`, which `host` resolved to."""
        return is_public(address) or self.names(host, port) or self.names(str(address), port)


class AnyEndpoint(AllowList):
    """Allows every endpoint. It is for URLs that the operator wrote, which need no separate listing."""

    def names(self, host: str, port: int) -> bool:
        return True
