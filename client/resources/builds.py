"""Routes for builds."""

from pinfold.resource import Resource, W


class Builds(Resource[W]):
    pass
