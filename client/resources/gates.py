"""Routes for gates."""

from pinfold.resource import Resource, W


class Gates(Resource[W]):
    pass
