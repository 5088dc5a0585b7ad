"""`[webhooks]`."""

from pinfold.protocols.model import Model


class WebhookSettings(Model):
    pass
