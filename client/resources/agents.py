"""Routes for agents."""

from pinfold.resource import Resource, W


class Agents(Resource[W]):
    pass
