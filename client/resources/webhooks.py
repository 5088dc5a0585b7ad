"""Routes for webhooks."""

from pinfold.resource import Resource, W


class Webhooks(Resource[W]):
    pass
