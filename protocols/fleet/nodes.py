"""The files of a NATS server. It is started in the folder that holds them, with `nats-server -c nats.conf`."""

import json
from collections.abc import Sequence
from ipaddress import ip_address
from typing import Any

from pinfold.protocols.addresses import join_endpoint, split_endpoint
from pinfold.protocols.fleet.authority import MAX_MESSAGE_BYTES, Authority

CONFIG_NAME = "nats.conf"
_IDENTITY_NAME, _AUTHORITY_NAME = "server.pem", "authority.pem"
#: The timeout for TLS, and also for a client's login. The default of 2 drops clients of a busy host.
HANDSHAKE_SECONDS = 10
#: A silent client or server is dropped after three of these intervals.
PING_SECONDS = 5


def route_address(server: str) -> str:
    """Return the address that the cluster's other servers dial: the client port plus one."""
    host, port = split_endpoint(server)
    return join_endpoint(host, port + 1)


def _default_listen(server: str) -> str:
    host, port = split_endpoint(server)
    try:
        ip_address(host)
    except ValueError:
        # On the host itself, its name often stands for loopback.
        return server if host == "localhost" else f"0.0.0.0:{port}"
    return server


def node_files(
    authority: Authority, server: str, cluster: Sequence[str], listen: str | None = None
) -> dict[str, str]:
    """Return a server's files by name. `server` is its entry in `cluster`, which other servers and workers dial."""
    listen = listen or _default_listen(server)
    tls = {"cert_file": _IDENTITY_NAME, "key_file": _IDENTITY_NAME, "timeout": HANDSHAKE_SECONDS}
    config: dict[str, Any] = {
        "server_name": server,
        "listen": listen,
        "tls": tls,
        "authorization": {"timeout": HANDSHAKE_SECONDS},
        "max_payload": MAX_MESSAGE_BYTES,
        "ping_interval": f"{PING_SECONDS}s",
        "logtime": False,
        "operator": authority.operator_jwt(),
        "system_account": authority.system_account,
        "resolver": {"type": "full", "dir": "accounts", "interval": "10s"},
        "resolver_preload": {authority.system_account: authority.system_jwt()},
    }
    files = {_IDENTITY_NAME: authority.server_identity(split_endpoint(server)[0])}
    if len(cluster) > 1:
        # The servers show each other their certificates, and the authority signs no other kind.
        files[_AUTHORITY_NAME] = authority.certificate
        config["cluster"] = {
            "name": "pinfold",
            "listen": route_address(listen),
            "advertise": route_address(server),
            # A client dials only the servers in its token.
            "no_advertise": True,
            "routes": [f"nats://{route_address(other)}" for other in cluster if other != server],
            "tls": tls | {"ca_file": _AUTHORITY_NAME},
        }
    # In the server's own format, a value may be written as JSON.
    lines = (f"{key}: {json.dumps(value, indent=2)}\n" for key, value in config.items())
    return files | {CONFIG_NAME: "".join(lines)}
