"""The operator's outbound proxy: where it is, and which destinations go through it."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from pinfold.protocols.addresses import canonical, join_endpoint, split_endpoint

_NAME = re.compile(r"(?:\*?\.)?([A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]+)*\.?|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")
#: A proxy answers some other methods itself, and TRACE with the whole request.
_PLAIN_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"))


def check_exemption(entry: str) -> str:
    with suppress(ValueError):
        ip_network(entry, strict=False)
        return entry
    if entry != "*" and not _NAME.fullmatch(entry):
        raise ValueError("must be one domain, address or range, such as corp.example.org or 10.0.0.0/8")
    return entry


def _exempts(entry: str, host: str, port: int) -> bool:
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    if not (name := _NAME.fullmatch(entry)):
        return entry == "*"
    return f".{host}".endswith(f".{canonical(name[1])}") and int(name[2] or port) == port


def _is_loopback(host: str) -> bool:
    return any(_exempts(entry, host, 0) for entry in ("localhost", "127.0.0.0/8", "::1"))


class Proxy(Struct, frozen=True):
    host: str
    port: int
    #: The value of Proxy-Authorization.
    login: str | None = None
    no_proxy: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Proxy({join_endpoint(self.host, self.port)})"

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", self.login.encode())] if self.login else []

    def carries(self, host: str, port: int) -> bool:
        host = canonical(host)
        # To a proxy on another machine, loopback is that machine, which the operator did not list.
        if _is_loopback(host) and not _is_loopback(self.host):
            return False
        return not any(_exempts(entry, host, port) for entry in self.no_proxy)

    def forwards(self, method: str, host: str, port: int) -> bool:
        """Whether to forward a plain HTTP request instead of tunnelling it. Most proxies tunnel only to port 443."""
        return method in _PLAIN_METHODS and self.carries(host, port)

    def may_quote_login(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        """Whether to drop the body of a forwarded request's reply. Squid's error pages quote the request."""
        is_json = any(name.lower() == b"content-type" and b"json" in value for name, value in headers)
        return bool(self.login) and status >= 400 and not is_json


def parse_proxy(url: str, no_proxy: tuple[str, ...] = ()) -> Proxy:
    """Parse a proxy's URL. An error never quotes the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        if parts.scheme != "http" or parts.path.strip("/") or parts.query or parts.fragment:
            raise ValueError
        port = 80 if parts.port is None else parts.port
        host, port = split_endpoint(join_endpoint(parts.hostname or "", port))
    except ValueError:
        raise ValueError(
            "must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, also for HTTPS traffic; "
            "percent-encode any / ? # [ ] or % in the password"
        ) from None
    pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return Proxy(host, port, f"Basic {base64.b64encode(pair).decode()}" if parts.username else None, no_proxy)
