"""Routes for contracts."""

from pinfold.resource import Resource, W


class Contracts(Resource[W]):
    pass


class Verifications(Resource[W]):
    pass
