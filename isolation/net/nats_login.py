"""How a join token logs in to NATS."""

import ssl
from typing import Any

from pinfold.protocols.fleet.join import SERVER_NAME, JoinToken


def connect_options(token: JoinToken) -> dict[str, Any]:
    """For `nats.connect`. A server that the fleet's authority did not certify is refused."""
    return {
        "servers": [f"tls://{server}" for server in token.servers],
        "tls": ssl.create_default_context(cadata=token.authority),
        "tls_hostname": SERVER_NAME,
        "user_jwt_cb": token.jwt.encode,
        "signature_cb": token.sign,
    }
