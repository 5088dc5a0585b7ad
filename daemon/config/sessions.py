"""`[sessions]`."""

from pinfold.protocols.model import Model


class SessionSettings(Model):
    pass
