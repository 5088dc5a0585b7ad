"""The files of a NATS server. It is started in the folder that holds them, with `nats-server -c nats.conf`."""

import json
from collections.abc import Sequence
from typing import Any

from pinfold.protocols.addresses import join_endpoint, split_endpoint
from pinfold.protocols.fleet.authority import MAX_MESSAGE_BYTES, Authority

CONFIG_NAME = "nats.conf"
_IDENTITY_NAME, _AUTHORITY_NAME = "server.pem", "authority.pem"
#: Also for a client's login. The default of 2 drops clients of a busy host.
HANDSHAKE_SECONDS = 10
#: A silent client or server is dropped after three of these.
PING_SECONDS = 5


def route_address(server: str) -> str:
    """Where the other servers of a cluster dial this one: at the port after its clients'."""
    host, port = split_endpoint(server)
    return join_endpoint(host, port + 1)


def node_files(authority: Authority, listen: str, cluster: Sequence[str] = ()) -> dict[str, str]:
    """By name. In a cluster, `listen` is this server's entry in it."""
    tls = {"cert_file": _IDENTITY_NAME, "key_file": _IDENTITY_NAME, "timeout": HANDSHAKE_SECONDS}
    config: dict[str, Any] = {
        "server_name": listen,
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
    files = {_IDENTITY_NAME: authority.server_identity(split_endpoint(listen)[0])}
    if len(cluster) > 1:
        # The servers show each other their certificates, and the authority signs no other kind.
        files[_AUTHORITY_NAME] = authority.certificate
        config["cluster"] = {
            "name": "pinfold",
            "listen": route_address(listen),
            "routes": [f"nats://{route_address(server)}" for server in cluster if server != listen],
            "tls": tls | {"ca_file": _AUTHORITY_NAME},
        }
    # The server's own format takes JSON, but for the outer braces in some versions.
    lines = (f"{key}: {json.dumps(value, indent=2)}\n" for key, value in config.items())
    return files | {CONFIG_NAME: "".join(lines)}
