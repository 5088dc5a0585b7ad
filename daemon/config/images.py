"""`[images]`."""

from pinfold.protocols.model import Model


class ImagesConfig(Model):
    pass
