"""How a join token logs in to NATS."""

import logging
import ssl
from typing import Any

from pinfold.protocols.fleet.join import SERVER_NAME, JoinToken

# Python 3.11 warns so whenever a server closes a connection that began in the clear, as every one of NATS's does.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))


def connect_options(token: JoinToken) -> dict[str, Any]:
    """Return the options for `nats.connect`. A server that the fleet's authority did not certify is refused."""
    return {
        "servers": [f"tls://{server}" for server in token.servers],
        "tls": ssl.create_default_context(cadata=token.authority),
        "tls_hostname": SERVER_NAME,
        "user_jwt_cb": token.jwt.encode,
        "signature_cb": token.sign,
    }
