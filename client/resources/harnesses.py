"""Routes for harnesses."""

from pinfold.resource import Resource, W


class Releases(Resource[W]):
    pass


class Profiles(Resource[W]):
    pass
