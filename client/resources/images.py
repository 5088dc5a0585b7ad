"""Routes for images."""

from pinfold.resource import Resource, W


class Images(Resource[W]):
    pass
