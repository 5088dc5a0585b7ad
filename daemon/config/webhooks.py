"""`[webhooks]`: where tenants may have news of finished work sent."""

from typing import Annotated

from pydantic import Field

from pinfold.protocols.addresses import Endpoint
from pinfold.protocols.model import Model


class WebhookSettings(Model):
    #: The endpoints that webhooks may be sent to. An empty list allows none.
    allow: tuple[Endpoint, ...] = ()
    #: The pause before each new try. After the last, the delivery has failed.
    retry_seconds: tuple[Annotated[float, Field(ge=0, le=86400 * 30)], ...] = (
        5,
        30,
        300,
        1800,
        7200,
        21600,
        43200,
    )
    timeout_seconds: float = Field(default=15, gt=0)
