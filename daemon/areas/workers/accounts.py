"""Sends accounts to the fleet's NATS servers. A server that is down learns of them from the others later."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress

import nats.errors
from nats.aio.client import Client

from pinfold.isolation.net.nats_login import connect_options
from pinfold.protocols.fleet.join import JoinToken

UPDATE_SUBJECT = "$SYS.REQ.CLAIMS.UPDATE"
#: The timeout for connecting to one server, and for each answer.
WAIT_SECONDS = 5


class NotPushed(Exception):
    """No server stored the accounts. The message gives the cause."""


def push_accounts(system: JoinToken, jwts: Sequence[str]) -> None:
    """Send the accounts, and block until a server has stored each. A repeat is harmless."""
    asyncio.run(_push(system, jwts))


async def _push(system: JoinToken, jwts: Sequence[str]) -> None:
    client, causes = Client(), []

    async def note(error: Exception) -> None:
        causes.append(error)

    try:
        await client.connect(
            **connect_options(system),
            error_cb=note,
            connect_timeout=WAIT_SECONDS,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
        )
        for jwt in jwts:
            answer = json.loads((await client.request(UPDATE_SUBJECT, jwt.encode(), WAIT_SECONDS)).data)
            if "error" in answer:
                raise NotPushed(answer["error"]["description"])
    except (OSError, nats.errors.Error) as error:
        cause = causes[-1] if causes else error
        raise NotPushed(str(cause) or "no answer came") from None
    finally:
        with suppress(OSError):  # A timeout is an OSError too.
            await asyncio.wait_for(client.close(), WAIT_SECONDS)
