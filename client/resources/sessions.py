"""Routes for sessions."""

from pinfold.resource import Resource, W


class Sessions(Resource[W]):
    pass
